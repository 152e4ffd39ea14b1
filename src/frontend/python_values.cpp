#include "frontend/python_values.h"

#include "frontend/attributes.h"
#include "frontend/host.h"

namespace deuteron::frontend {
namespace {

using Text = std::optional<std::string>;

constexpr const char* kTorch = "__import__('torch')";

/// "a, b, ", or "key: a, key: b, " if there are keys.
Text spell_all(const Values& values, Values& leaves, const Values* keys = nullptr) {
  std::string text;
  for (size_t i = 0; i < values.size(); ++i) {
    const Text key = keys != nullptr ? spell((*keys)[i], leaves) : "";
    const Text item = spell(values[i], leaves);
    if (!key || !item) return std::nullopt;
    text += fmt("{}{}{}, ", *key, keys != nullptr ? ": " : "", *item);
  }
  return text;
}

Text enclose(const std::string& before, const Text& text, const std::string& after) {
  return text ? Text(before + *text + after) : std::nullopt;
}

/// The names that start with `__` come from deuteron/_host_code.py.
Text spell_sequence(const Sequence& sequence, Values& leaves) {
  const Values& items = *sequence.items;
  if (sequence.type != nullptr) {
    const std::string type = *spell(Foreign{sequence.type}, leaves);
    if (sequence.kind == Sequence::Kind::Instance) {
      return enclose("__instance(" + type + ", {", spell_all(items, leaves, sequence.keys.get()),
                     "})");
    }
    if (sequence.type->sample != nullptr)
      return enclose("__rebuilt(" + type + ", [", spell_all(items, leaves), "])");
    return enclose(type + "(**{", spell_all(items, leaves, sequence.keys.get()), "})");
  }
  switch (sequence.kind) {
    case Sequence::Kind::Size:
      return enclose("__shape([", spell_all(items, leaves), "])");
    case Sequence::Kind::List:
      return enclose("__watched([", spell_all(items, leaves), "])");
    case Sequence::Kind::Dict:
      return enclose("__watched({", spell_all(items, leaves, sequence.keys.get()), "})");
    default:
      return enclose("(", spell_all(items, leaves), ")");
  }
}

Text spell_message(const Message& message, Values& leaves) {
  std::string text = "''";
  for (const auto& piece : message.pieces) {
    const auto* field = std::get_if<plan::Field>(&piece);
    const Values parts =
        field != nullptr ? Values{field->value, field->spec} : Values{std::get<std::string>(piece)};
    text += fmt(" + __import__('builtins').format({})", *spell_all(parts, leaves));
  }
  return "(" + text + ")";
}

Text spell_builtin(const Builtin& builtin, Values& leaves) {
  if (builtin.name == kBoundCall) {
    return enclose("(lambda f, a, k: __import__('functools').partial(f, *a, **k))(",
                   spell_all(builtin.self, leaves), ")");
  }
  const size_t dot = builtin.name.find('.');
  const std::string rest = builtin.name.substr(dot);
  if (!builtin.self.empty()) return enclose("", spell(builtin.self[0], leaves), rest);
  if (builtin.name.starts_with("Tensor.")) return fmt("{}.{}", kTorch, builtin.name);
  return fmt("__import__('{}'){}", builtin.name.substr(0, dot), rest);
}

}  // namespace

const Object* python_object(const Value& value) {
  if (const auto* foreign = value.as<Foreign>()) return foreign->object;
  const auto* function = value.as<Function>();
  return function != nullptr && function->parent == nullptr ? function->origin : nullptr;
}

std::optional<std::string> spell(const Value& value, Values& leaves) {
  if (value.is<None>()) return "None";
  if (value.is<Ellipsis>()) return "(...)";
  if (value.is<Expr>() || value.is<HostTensor>() || value.is<std::string>() || value.is<DType>() ||
      python_object(value) != nullptr) {
    leaves.push_back(value);
    return plan::operand_name(leaves.size() - 1);
  }
  if (const auto* device = value.as<DeviceName>())
    return enclose(fmt("{}.device(", kTorch), spell(device->text, leaves), ")");
  if (const auto* limits = value.as<Limits>()) {
    return enclose(fmt("{}.{}info(", kTorch, ir::is_float(limits->dtype) ? "f" : "i"),
                   spell(limits->dtype, leaves), ")");
  }
  if (const auto* sequence = value.as<Sequence>()) return spell_sequence(*sequence, leaves);
  if (const auto* message = value.as<Message>()) return spell_message(*message, leaves);
  if (const auto* builtin = value.as<Builtin>()) return spell_builtin(*builtin, leaves);
  if (const auto* slice = value.as<Slice>())
    return enclose("__import__('builtins').slice(", spell_all(slice->bounds, leaves), ")");
  const auto* range = value.as<Iteration>();
  if (range == nullptr || range->kind != Iteration::Kind::Range) return std::nullopt;
  return enclose("__import__('builtins').range(",
                 spell_all({range->begins[0], range->ends[0], range->steps[0]}, leaves), ")");
}

plan::Result Host::result_of(const Value& value) {
  using Kind = plan::Result::Kind;
  if (value.is<None>()) return {};
  if (const auto* scalar = value.as<Expr>()) return {.kind = Kind::Scalar, .scalar = *scalar};
  if (const auto* x = value.as<HostTensor>()) {
    const bool is_detached =
        x->tracking == HostTensor::Tracking::Detached && !written_while_detached.contains(x->base);
    return {.kind = Kind::Tensor, .tensor = slot_of(*x, is_detached)};
  }
  if (const auto* text = value.as<std::string>()) return {.kind = Kind::Text, .text = *text};
  if (const auto* dtype = value.as<DType>()) return {.kind = Kind::DType, .dtype = *dtype};
  if (const Object* object = python_object(value)) {
    if (object->sample != nullptr) return {.kind = Kind::Object, .tensor = object->input};
    return {.kind = Kind::Handle, .handle = object->handle};
  }
  const auto* sequence = value.as<Sequence>();
  if (sequence == nullptr || sequence->type != nullptr || sequence->kind == Sequence::Kind::Size) {
    Values leaves;
    const std::optional<std::string> expression = spell(value, leaves);
    if (!expression) {
      throw error(Code::HostCode, fmt("a kernel cannot return {}", describe(value)))
          .help("return tensors, numbers, strings, other Python objects, or containers of them");
    }
    plan::Result result{.kind = Kind::Python, .text = *expression};
    for (const Value& leaf : leaves) result.items.push_back(result_of(leaf));
    return result;
  }
  plan::Result result{sequence->kind == Sequence::Kind::List   ? Kind::List
                      : sequence->kind == Sequence::Kind::Dict ? Kind::Dict
                                                               : Kind::Tuple};
  for (size_t i = 0; i < sequence->items->size(); ++i) {
    if (result.kind == Kind::Dict) result.items.push_back(result_of((*sequence->keys)[i]));
    result.items.push_back(result_of((*sequence->items)[i]));
  }
  return result;
}

}  // namespace deuteron::frontend
