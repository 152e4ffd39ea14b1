#include <algorithm>
#include <utility>

#include "frontend/containers.h"
#include "frontend/evaluator.h"
#include "frontend/operators.h"
#include "frontend/strings.h"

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
    case Syntax::Comprehension:
      return fmt("a {} comprehension", node.text);
    case Syntax::Await:
      return "'await'";
    case Syntax::Yield:
      return "'yield'";
    case Syntax::Set:
      return "a set";
    default:
      return "unpacking in this place";
  }
}

Value readable(const Context& context, const std::string& subject, const Value& value) {
  const auto* unbound = value.as<Unbound>();
  if (unbound == nullptr) return value;
  throw context.error(unbound->code, fmt("{} {}", subject, unbound->reason)).help(unbound->help);
}

}  // namespace

/// Operands restore the place, so an operator's errors and ops point at the whole of it.
Value Evaluator::evaluate(const Node& node) {
  if (node.is_absent()) return None{};
  const Loc outer = std::exchange(host_.loc, node.loc);
  Value value = evaluate_kind(node);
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
      const Value operand = evaluate(node[0]);
      return or_python([&] { return unary(context_, node.text, operand); }, node.text + " {}",
                       {.operands = {operand}});
    }
    case Syntax::Compare:
      return comparison(node, 1, evaluate(node[0]));
    case Syntax::Binary: {
      const Values operands = evaluate_items(node);
      return or_python([&] { return binary(context_, node.text, operands[0], operands[1]); },
                       "{} " + node.text + " {}", {.operands = operands});
    }
    case Syntax::Subscript: {
      const Values operands = evaluate_items(node);
      return or_python([&] { return get_item(context_, operands[0], operands[1]); }, "{}[{}]",
                       {.operands = operands});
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
      assign(node[0], evaluate(node[1]));
      return read(node[0].text);
    case Syntax::Comprehension:
      if (node.text == "list" || node.text == "generator") {
        Values items;
        comprehend(node, 1, items);
        return make_sequence(std::move(items), Kind::List, host_.region);
      }
      [[fallthrough]];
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
    for (const Value& item : context_.items(evaluate(child[0]))) items.push_back(item);
  }
  return items;
}

const Value* Evaluator::find_variable(const std::string& name) const {
  for (const Frame* frame = frame_; frame != nullptr; frame = frame->parent) {
    const auto found = frame->variables.find(name);
    if (found != frame->variables.end()) return &found->second;
  }
  return nullptr;
}

Value Evaluator::read(const std::string& name) {
  if (const Value* value = find_variable(name))
    return readable(context_, fmt("'{}'", name), *value);
  const auto known = globals_.find({frame_->origin, name});
  if (known != globals_.end()) return known->second;
  const std::optional<Object> object = environment_.lookup(*frame_->origin, name);
  if (!object) throw context_.error(Code::Name, fmt("'{}' is not defined", name));
  return globals_[{frame_->origin, name}] = import(*object, name);
}

Value Evaluator::attribute(const Value& object, const std::string& name) {
  const auto* foreign = object.as<Foreign>();
  if (foreign == nullptr) return get_attribute(context_, object, name);
  const auto known = globals_.find({foreign->object, name});
  if (known != globals_.end()) return known->second;
  const std::optional<Object> found = environment_.attribute(*foreign->object, name);
  if (!found) {
    throw context_.error(Code::Name, fmt("{} has no attribute '{}'", foreign->object->text, name))
        .help(kSeeManual);
  }
  return globals_[{foreign->object, name}] = import(*found, name);
}

Value Evaluator::comparison(const Node& node, size_t at, const Value& left) {
  const Value right = evaluate(node[at][0]);
  const Value holds = or_python([&] { return compare(context_, node[at].text, left, right); },
                                "{} " + node[at].text + " {}", {.operands = {left, right}});
  if (at + 1 == node.children.size()) return holds;
  return choose(
      holds, [&] { return comparison(node, at + 1, right); }, [&] { return holds; });
}

Value Evaluator::formatted(const Node& node) {
  Message message;
  for (const Node& part : node.children) {
    const bool is_field = part.kind == Syntax::Field;
    append_field(context_, message, evaluate(is_field ? part[0] : part), is_field ? part.text : "");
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

void Evaluator::comprehend(const Node& node, size_t clause, Values& items) {
  if (clause == node.children.size()) {
    items.push_back(evaluate(node[0]));
    return;
  }
  const Node& header = node[clause];
  const Values sources = context_.items(evaluate(header[1]));
  Frame* outer = frame_;
  frame_ = &frames_.emplace_back(Frame{outer->origin, outer, host_.region});
  for (const Value& source : sources) {
    assign(header[0], source);
    const bool passes =
        std::all_of(header.children.begin() + 2, header.children.end(), [&](const Node& test) {
          return context_.static_bool(truth(context_, evaluate(test)),
                                      "a comprehension's condition");
        });
    if (passes) comprehend(node, clause + 1, items);
  }
  frame_ = outer;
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
  return readable(context_, "this expression", chosen);
}

Value Evaluator::test(const Value& value) {
  return or_python([&] { return truth(context_, value); }, "{}.__bool__()", {.operands = {value}});
}

Value Evaluator::or_python(const Thunk& native, std::string_view pattern, PythonCode code) {
  try {
    return native();
  } catch (const NeedsPython&) {
    if (context_.device != nullptr || pattern.empty()) throw;
    code.expression = pattern;
    for (size_t i = 0; i < code.operands.size(); ++i) {
      code.expression.replace(code.expression.find("{}"), 2, operand_name(i));
    }
    const std::optional<Value> result = call_python(context_, environment_, code);
    if (!result) throw;
    return *result;
  }
}

}  // namespace deuteron::frontend
