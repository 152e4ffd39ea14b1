// Expressions, apart from calls.
#include <algorithm>
#include <utility>

#include "frontend/containers.h"
#include "frontend/evaluator.h"
#include "frontend/operators.h"
#include "frontend/python_values.h"
#include "frontend/strings.h"
#include "frontend/triton_calls.h"
#include "frontend/watches.h"

namespace deuteron::frontend {
namespace {

using Kind = Sequence::Kind;

Value constant_named(const std::string& text) {
  if (text == "None") return None{};
  if (text == "...") return Ellipsis{};
  return boolean(text == "True");
}

std::string name_of_unsupported(const Node& node) {
  switch (node.kind) {
    case Syntax::Literal:
      return node.text;
    case Syntax::Await:
      return "'await'";
    default:
      return "unpacking in this place";
  }
}

bool holds_foreign(const Value& value) {
  const auto* sequence = value.as<Sequence>();
  return value.is<Foreign>() ||
         (sequence != nullptr &&
          std::any_of(sequence->items->begin(), sequence->items->end(), holds_foreign));
}

}  // namespace

/// Operands restore the place, so an operator's errors and ops point at the whole of it.
Value Evaluator::evaluate(const Node& node) {
  if (node.is_absent()) return None{};
  const Loc outer = std::exchange(host_.loc, node.loc);
  const Override deeper(depth_, depth_ + 1);
  budget_.check_depth(depth_);
  Value value;
  if (node.kind == Syntax::Logical || node.kind == Syntax::Conditional) {
    with_own_variables(node, [&] { value = evaluate_kind(node); });
  } else {
    value = shortened(context_, evaluate_kind(node));
  }
  // A name adds nothing to what there is.
  budget_.spend(1 + (node.kind == Syntax::Name ? 0 : weight_of(context_, value) / kItemsPerStep));
  host_.loc = outer;
  return value;
}

Value Evaluator::evaluate_kind(const Node& node) {
  switch (node.kind) {
    case Syntax::Name:
      return read(node.text);
    case Syntax::Number:
      return constant(node.number.index() == 0 ? DType::I64 : DType::F64, node.number);
    case Syntax::Text:
      return node.text;
    case Syntax::Constant:
      return constant_named(node.text);
    case Syntax::FString:
      return formatted(node);
    case Syntax::Tuple:
      return make_sequence(evaluate_items(node));
    case Syntax::List:
      return make_sequence(evaluate_items(node), Kind::List, host_.region);
    case Syntax::Set:
      return make_set(context_, evaluate_items(node));
    case Syntax::Dict:
      return dictionary(node);
    case Syntax::Slice:
      return Slice{evaluate_items(node)};
    case Syntax::Lambda:
      return define(node);
    case Syntax::Call:
      return call(node);
    case Syntax::Attribute:
      return attribute(evaluate(node[0]), node.text);
    case Syntax::Unary: {
      const auto compute = [&](const Values& a) { return unary(context_, node.text, a[0]); };
      PythonCode code{.operands = {evaluate(node[0])}};
      if (node.text != "not") code.compute = compute;
      return or_python([&] { return compute(code.operands); }, node.text + " {}", code);
    }
    case Syntax::Compare:
      return comparison(node, 1, evaluate(node[0]));
    case Syntax::Binary: {
      const Values operands = evaluate_items(node);
      return or_python([&] { return binary(context_, node.text, operands[0], operands[1]); },
                       "{} " + node.text + " {}", binary_code(node.text, operands));
    }
    case Syntax::Subscript: {
      const Values operands = evaluate_items(node);
      return subscript_of(operands[0], operands[1]);
    }
    case Syntax::Logical: {
      const Value left = evaluate(node[0]);
      const Thunk keep = [&] { return left; };
      const Thunk go_on = [&] { return evaluate(node[1]); };
      return node.text == "and" ? choose(left, go_on, keep) : choose(left, keep, go_on);
    }
    case Syntax::Conditional:
      return choose(
          evaluate(node[0]), [&] { return evaluate(node[1]); }, [&] { return evaluate(node[2]); });
    case Syntax::Named:
      return named(node);
    case Syntax::Comprehension:
      return comprehension(node);
    case Syntax::Yield:
      yield(node);
      return None{};
    default:
      throw context_
          .error(Code::Unsupported,
                 fmt("{} is not supported in kernels", name_of_unsupported(node)))
          .help(kSeeManual);
  }
}

Values Evaluator::evaluate_items(const Node& node) {
  Values items;
  for (const Node& child : node.children) {
    if (child.kind != Syntax::Starred) {
      items.push_back(evaluate(child));
      continue;
    }
    for (const Value& item : items_of(context_, evaluate(child[0]))) items.push_back(item);
    check_length(context_, std::ssize(items));
  }
  return items;
}

const Value* Evaluator::find_variable(const std::string& name) const {
  for (const Frame* frame = frame_; frame != nullptr; frame = frame->parent) {
    const auto declared = frame->declared.find(name);
    if (declared != frame->declared.end() && declared->second == Syntax::Global) break;
    const auto found = frame->variables.find(name);
    if (found != frame->variables.end()) return &found->second;
    for (const Shelf* shelf = frame->shelf; shelf != nullptr; shelf = shelf->outer) {
      const auto shelved = shelf->variables.find(name);
      if (shelved != shelf->variables.end()) return &shelved->second;
    }
  }
  return nullptr;
}

Value Evaluator::read(const std::string& name) {
  if (const Value* value = find_variable(name)) {
    return value->is<Unbound>() ? readable(fmt("'{}'", name), *value) : *value;
  }
  auto known = globals_.find({frame_->origin, name});
  if (known == globals_.end()) {
    const std::optional<Object> object = environment_.lookup(*frame_->origin, name);
    if (!object)
      throw context_.error(Code::Name, fmt("'{}' is not defined", name))
          .help("define or import it before the kernel is called");
    known = globals_.insert({{frame_->origin, name}, import(*object, name)}).first;
  }
  watch(host_, kWatchGlobal, *frame_->origin, name, known->second);
  return known->second;
}

Value Evaluator::readable(const std::string& subject, const Value& value) const {
  const auto* unbound = value.as<Unbound>();
  if (unbound == nullptr) return value;
  throw context_.error(unbound->code, fmt("{} {}", subject, unbound->reason)).help(unbound->help);
}

Value Evaluator::subscript_of(const Value& object, const Value& index) {
  if (object.is<Iteration>())
    return container_item(context_, make_sequence(context_.items(object)), index);
  if (const auto function = as_triton_function(context_, object))
    return index_triton_function(*function, index);
  const bool is_instance = object.is<Sequence>() && object.get<Sequence>().kind == Kind::Instance;
  if (is_instance || (context_.device != nullptr && has(object, "__getitem__"))) {
    const Override spelling(callee_spelling_, std::string_view("__getitem__"));
    return call_value(attribute(object, "__getitem__"), {index}, {});
  }
  return or_python([&] { return get_item(context_, object, index); }, "{}[{}]",
                   {.operands = {object, index}});
}

Value Evaluator::comparison(const Node& node, size_t at, const Value& left) {
  const Value right = evaluate(node[at][0]);
  budget_.spend(weight_of(context_, left) + weight_of(context_, right));
  const std::string& op = node[at].text;
  const auto compute = [&](const Values& a) { return compare(context_, op, a[0], a[1]); };
  PythonCode code{.operands = {left, right}};
  if (op.find('i') == std::string::npos) code.compute = compute;  // All but `is` and `in`.
  const Value holds = or_python([&] { return compute(code.operands); }, "{} " + op + " {}", code);
  if (at + 1 == node.children.size()) return holds;
  return choose(
      holds, [&] { return comparison(node, at + 1, right); }, [&] { return holds; });
}

Value Evaluator::formatted(const Node& node) {
  Message message;
  for (const Node& part : node.children) {
    if (part.kind != Syntax::Field) {
      append_text(message, evaluate(part));
      continue;
    }
    const Value value = evaluate(part[0]);
    std::string format = part.text;
    if (format.find('{') != std::string::npos) {
      format.erase(format.find(':') + 1);
      format += static_text(context_, evaluate(part[1]));
    }
    const bool is_for_python = context_.device == nullptr && is_run_time_object(value);
    const std::optional<Value> text =
        is_for_python ? ask_python("{}.format({})", {.operands = {"{0" + format + "}", value}})
                      : std::nullopt;
    text ? append_text(message, *text) : append_field(context_, message, value, format);
  }
  return simplest_form(message);
}

Value Evaluator::dictionary(const Node& node) {
  const Value dict = make_dict({}, {}, host_.region);
  for (const Node& entry : node.children) {
    const Value key = evaluate(entry[0]);
    if (entry.kind == Syntax::Pair) {
      set_container_item(context_, dict, key, evaluate(entry[1]));
    } else {
      update_dict(context_, dict, key);
    }
  }
  return dict;
}

/// In a comprehension `:=` binds a variable of the function.
Value Evaluator::named(const Node& node) {
  Value value = evaluate(node[1]);
  if (frame_->holder != nullptr && frame_->region != host_.region) {
    throw context_
        .error(Code::Unsupported, "':=' in a comprehension cannot stand under a run-time condition")
        .help("write a loop");
  }
  const Override frame(frame_, frame_->holder != nullptr ? frame_->holder : frame_);
  bind(node[0].text, value);
  return value;
}

Value Evaluator::comprehension(const Node& node) {
  Values items;
  comprehend(node, 1, items);
  if (node.text == "set") return make_set(context_, items);
  if (node.text == "generator") return make_iterator(std::move(items), host_.region);
  Value list = make_sequence(std::move(items), Kind::List, host_.region);
  if (node.text != "dict") return list;
  Value dict = make_dict({}, {}, host_.region);
  update_dict(context_, dict, list);
  return dict;
}

void Evaluator::comprehend(const Node& node, size_t clause, Values& items) {
  if (clause == node.children.size()) {
    const bool is_pair = node[0].kind == Syntax::Pair;
    items.push_back(is_pair ? make_sequence(evaluate_items(node[0])) : evaluate(node[0]));
    check_length(context_, std::ssize(items));
    return;
  }
  const Node& header = node[clause];
  const Values sources = items_of(context_, evaluate(header[1]));
  const Override frame(frame_, &frames_.emplace_back(Frame{
                                   .origin = frame_->origin,
                                   .parent = frame_,
                                   .region = host_.region,
                                   .holder = frame_->holder != nullptr ? frame_->holder : frame_}));
  const auto passes = [&](const Node& test) {
    return context_.static_bool(truth(context_, evaluate(test)), "a comprehension's condition");
  };
  for (size_t i = 0; i < sources.size(); ++i) {
    within(header, static_cast<int64_t>(i), [&] {
      assign(header[0], sources[i]);
      if (std::all_of(header.children.begin() + 2, header.children.end(), passes)) {
        comprehend(node, clause + 1, items);
      }
    });
  }
}

void Evaluator::yield(const Node& node) {
  if (!frame_->yielded.is<Sequence>() || frame_->region != host_.region) {
    throw context_
        .error(Code::Unsupported,
               "'yield' is not supported in a kernel, or under a run-time loop or branch")
        .help("yield from a called function, in loops of constant length");
  }
  const Value value = evaluate(node[0]);
  for (const Value& item : node.text == "from" ? items_of(context_, value) : Values{value}) {
    mutable_items(context_, frame_->yielded, item).push_back(item);
  }
}

Value Evaluator::choose(const Value& condition, const Thunk& if_true, const Thunk& if_false) {
  const std::string name = "$choice";
  const auto arm = [&](const Thunk& thunk) -> Action {
    return [&] {
      Value value = thunk();
      frame_->variables[name] = std::move(value);
    };
  };
  branch(condition, arm(if_true), arm(if_false));
  const Value chosen = frame_->variables.at(name);
  frame_->variables.erase(name);
  return readable("this expression", chosen);
}

Value Evaluator::test(const Value& value) {
  return or_python([&] { return truth(context_, value); }, "{}.__bool__()", {.operands = {value}});
}

PythonCode Evaluator::binary_code(const std::string& op, Values operands) {
  PythonCode code{.operands = std::move(operands)};
  if (op != "@")
    code.compute = [this, op](const Values& a) { return binary(context_, op, a[0], a[1]); };
  return code;
}

Value Evaluator::or_python(const Thunk& native, std::string_view pattern, PythonCode code) {
  if (context_.device != nullptr || pattern.empty()) return native();
  const auto any_operand = [&](auto test) {
    return std::any_of(code.operands.begin(), code.operands.end(), test);
  };
  if (any_operand(is_run_time_object)) {
    if (const std::optional<Value> result = ask_python(pattern, code)) return *result;
  }
  try {
    return native();
  } catch (const Error& error) {
    const bool needs_python = dynamic_cast<const NeedsPython*>(&error) != nullptr;
    const bool is_final =
        error.code() == Code::Limit || dynamic_cast<const BeyondPython*>(&error) != nullptr;
    if (!needs_python && (is_final || !any_operand(holds_foreign))) throw;
    const std::optional<Value> result = ask_python(pattern, std::move(code));
    if (!result) throw;
    return *result;
  }
}

std::optional<Value> Evaluator::ask_python(std::string_view pattern, PythonCode code) {
  code.expression = pattern;
  for (size_t i = 0; i < code.operands.size(); ++i) {
    code.expression.replace(code.expression.find("{}"), 2, operand_name(i));
  }
  if (host_.is_without_grad) {
    code.expression = fmt("__import__('torch').no_grad()(lambda: {})()", code.expression);
  }
  constexpr int64_t kStepsPerCallback = 500;
  budget_.spend(kStepsPerCallback);
  return call_python(context_, environment_, code);
}

}  // namespace deuteron::frontend
