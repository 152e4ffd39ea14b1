// Calls: who runs the callee (the inliner, a builtin, or Python), and on which arguments.
#include <algorithm>
#include <map>
#include <utility>

#include "frontend/attributes.h"
#include "frontend/containers.h"
#include "frontend/evaluator.h"
#include "frontend/special_methods.h"
#include "frontend/triton_calls.h"

namespace deuteron::frontend {
namespace {

/// Such a method would change a tensor's sizes or strides behind the plan's back.
bool changes_geometry(const std::string& name) {
  for (const char* method : {"as_strided_", "resize_", "resize_as_", "set_", "squeeze_",
                             "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"}) {
    if (name == fmt("Tensor.{}", method)) return true;
  }
  return false;
}

/// By PyTorch's convention such a function writes to its first tensor, and returns it.
bool is_in_place(const std::string& name) {
  return (name.starts_with("Tensor.") || name.starts_with("torch.")) && name.ends_with('_') &&
         !name.ends_with("__");
}

bool has_inplace_flag(const Call& call) {
  static const std::map<std::string, size_t> kPositions{
      {"F.celu", 2},      {"F.dropout", 3},  {"F.elu", 2},        {"F.hardsigmoid", 1},
      {"F.hardswish", 1}, {"F.hardtanh", 3}, {"F.leaky_relu", 2}, {"F.mish", 1},
      {"F.relu", 1},      {"F.relu6", 1},    {"F.selu", 1},       {"F.silu", 1},
      {"F.threshold", 3}};
  const auto position = kPositions.find(call.title());
  if (position == kPositions.end()) return false;
  Value flag = position->second < call.arguments.size() ? call.arguments[position->second] : None{};
  for (const auto& [keyword, value] : call.keywords) {
    if (keyword == "inplace") flag = value;
  }
  return call.context.static_bool(flag, "inplace");
}

/// These take no longer for a long container than for a short one.
bool ignores_length(const std::string& name) {
  return name == "builtins.len" || name == "builtins.isinstance" || name == "builtins.next" ||
         name == "list.append" || name == "list.pop";
}

bool is_own_mutable(const Value& value) {
  return value.is<Sequence>() && value.get<Sequence>().kind >= Sequence::Kind::List;
}

/// How Python reaches a callee; empty if it cannot, or must not.
std::string spell_callee(const Value& callee, Values& operands) {
  const auto* builtin = callee.as<Builtin>();
  if (builtin == nullptr) {
    operands.push_back(callee);
    const auto* function = callee.as<Function>();
    return callee.is<Foreign>() || (function != nullptr && function->parent == nullptr) ? "{}" : "";
  }
  const std::string module = builtin->name.substr(0, builtin->name.find('.'));
  const std::string rest = builtin->name.substr(module.size());
  operands = builtin->self;
  if (module == "triton") return "";
  if (!operands.empty())
    return operands.size() == 1 && !is_own_mutable(operands[0]) ? "{}" + rest : "";
  if (module == "Tensor") return "__import__('torch')." + builtin->name;
  return module == "deuteron" ? "" : fmt("__import__('{}'){}", module, rest);
}

/// A pattern for `Evaluator::or_python`.
std::string spell_call(const Value& callee, const Call& call, Values& operands) {
  const std::string spelling = spell_callee(callee, operands);
  operands.insert(operands.end(), call.arguments.begin(), call.arguments.end());
  std::vector<std::string> holes(call.arguments.size(), "{}");
  for (const auto& [keyword, value] : call.keywords) {
    holes.push_back(keyword + "={}");
    operands.push_back(value);
  }
  return spelling.empty() ? "" : fmt("{}({})", spelling, join(holes));
}

bool is_place(const Node& node) {
  return node.kind == Syntax::Name || node.kind == Syntax::Attribute ||
         node.kind == Syntax::Subscript;
}

}  // namespace

Value Evaluator::call(const Node& node) {
  const bool is_discarded = discarded_ == &node;
  const Value callee = callee_of(node[0]);
  if (callee.is<Foreign>() && has(callee, "_is_kernel")) {
    throw context_.error(Code::Unsupported, "one kernel cannot call another")
        .help("call both from a plain function, or move what they share into one");
  }
  const auto* builtin = callee.as<Builtin>();
  Call call{context_, builtin != nullptr ? builtin->name : ""};
  evaluate_arguments(node, call);
  const Override spelling(callee_spelling_, node[0].spelling);
  Value result;
  within(node, 0, [&] {
    result = context_.device == nullptr ? call_on_host(callee, call, is_discarded)
                                        : call_value(callee, call.arguments, call.keywords);
  });
  if (builtin != nullptr && result.is<Tensor>() &&
      (is_in_place(call.name) || has_inplace_flag(call))) {
    rebind_changed(node, result, is_discarded);
  }
  return result;
}

/// In host code any method of a tensor is a `Builtin`, since Python may know it. So is a dtype.
Value Evaluator::callee_of(const Node& node) {
  const auto callable = [](const Value& value) -> Value {
    return value.is<DType>() ? Builtin{"numpy." + torch_name(value.get<DType>())} : value;
  };
  if (node.kind != Syntax::Attribute) return callable(evaluate(node));
  const Value object = evaluate(node[0]);
  if (object.is<HostTensor>() && context_.device == nullptr) {
    return Builtin{"Tensor." + node.text, {object}};
  }
  return callable(attribute(object, node.text));
}

void Evaluator::evaluate_arguments(const Node& node, Call& call) {
  const auto add_keyword = [&](const std::string& name, const Value& value) {
    for (const auto& keyword : call.keywords) {
      if (keyword.first != name) continue;
      throw context_.error(Code::Argument, fmt("this call is given '{}' twice", name))
          .help("remove one of them");
    }
    call.keywords.emplace_back(name, value);
  };
  for (size_t i = 1; i < node.children.size(); ++i) {
    const Node& argument = node[i];
    if (argument.kind == Syntax::Keyword) {
      // `requires_grad=x.requires_grad` would make a leaf, where the derivative gives a history.
      const bool copies_flag = argument.text == "requires_grad" && !call.name.empty() &&
                               !is_in_place(call.name) && argument[0].kind != Syntax::Constant;
      const Value value = evaluate(argument[0]);
      if (!copies_flag) add_keyword(argument.text, value);
    } else if (argument.kind == Syntax::Starred) {
      for (const Value& item : items_of(context_, evaluate(argument[0]))) {
        call.arguments.push_back(item);
      }
      check_length(context_, std::ssize(call.arguments));
    } else if (argument.kind == Syntax::DoubleStarred) {
      for (const auto& [name, value] : keywords_of(context_, evaluate(argument[0]))) {
        add_keyword(name, value);
      }
    } else {
      // A type may be any expression, and means nothing here.
      const bool is_type = call.name == "typing.cast" && i == 1;
      call.arguments.push_back(is_type ? Value{} : evaluate(argument));
    }
  }
}

Value Evaluator::call_value(const Value& callee, Values arguments, Keywords keywords) {
  const Override deeper(depth_, depth_ + 1);
  budget_.check_depth(depth_);
  if (callee.is<Function>()) return inline_call(callee.get<Function>(), arguments, keywords);
  if (const auto* builtin = callee.as<Builtin>()) {
    if (!is_builtin(builtin->name)) throw refusal(callee);
    arguments.insert(arguments.begin(), builtin->self.begin(), builtin->self.end());
    for (size_t i = ignores_length(builtin->name) ? 1 : 0; i < arguments.size(); ++i) {
      budget_.spend(weight_of(context_, arguments[i]));
    }
    Call call{context_, builtin->name, std::move(arguments), std::move(keywords)};
    Value result = invoke(call);
    budget_.spend(weight_of(context_, result));
    return result;
  }
  if (const auto function = as_triton_function(context_, callee))
    return call_triton_function(context_, *function, arguments, keywords);
  if (callee.is<Foreign>() && has(callee, "__mro__")) return construct(callee, arguments, keywords);
  if (const std::optional<Value> inner = unwrap(callee)) {
    return call_value(*inner, std::move(arguments), std::move(keywords));
  }
  if (!callee.is<Foreign>()) context_.wrong_type("what is called", "a function", callee);
  throw refusal(callee);
}

/// Python runs what the plan cannot. It comes first for an object that only Python understands,
/// since that may keep a state.
Value Evaluator::call_on_host(const Value& callee, const Call& call, bool is_discarded) {
  if (changes_geometry(call.name)) throw refusal(callee);
  PythonCode code{.is_discarded = is_discarded};
  const std::string pattern = spell_call(callee, call, code.operands);
  code.is_in_place =
      is_in_place(call.name) && !code.operands.empty() && code.operands[0].is<HostTensor>();
  code.is_discarded = code.is_discarded || code.is_in_place;
  const Thunk native = [&] { return call_value(callee, call.arguments, call.keywords); };
  if (callee.is<Builtin>()) {
    const Value result = or_python(native, pattern, code);
    return code.is_in_place ? code.operands[0] : result;
  }
  if (pattern.empty() || as_triton_function(context_, callee)) return native();
  if (!callee.is<Function>() && !has(callee, "__mro__")) {
    const std::optional<Value> result = ask_python(pattern, code);
    return result ? *result : native();
  }
  const Checkpoint start = checkpoint();
  const int launches = host_.launch_count;
  Contents contents;
  for (const Value& operand : code.operands) contents.save(operand);
  try {
    return native();
  } catch (const Error& error) {
    // Python cannot run a top-level loop, and would change only its copy of an object.
    const bool is_ours = error.code() == Code::Unsupported || error.code() == Code::Type ||
                         error.code() == Code::HostCode;
    if (!is_ours || host_.launch_count != launches ||
        std::any_of(code.operands.begin(), code.operands.end(), is_instance)) {
      throw;
    }
    rewind(start);
    contents.restore();
    if (const std::optional<Value> result = ask_python(pattern, code)) return *result;
    throw;
  }
}

/// Device tensors never change, so `x.add_(1)` rebinds `x` as `x += 1` does.
void Evaluator::rebind_changed(const Node& call, const Value& result, bool is_discarded) {
  const Node* target = &call;
  while (target->kind == Syntax::Call) {
    const Node& callee = (*target)[0];
    const bool is_outermost = target == &call;
    const bool is_method = callee.kind == Syntax::Attribute && !names_module(callee[0]);
    if (!is_outermost && !(is_method && callee.text.ends_with('_'))) break;
    if (!is_method && target->children.size() < 2) break;
    target = is_method ? &callee[0] : &(*target)[1];
  }
  const bool is_own_variable =
      target->kind == Syntax::Name && frame_->variables.contains(target->text);
  const bool is_part = is_place(*target) && target->kind != Syntax::Name &&
                       (*target)[0].kind == Syntax::Name && read((*target)[0].text).is<Sequence>();
  if (is_own_variable || is_part) return assign(*target, result);
  if (!is_discarded && target->kind != Syntax::Name) return;
  throw context_.error(Code::Type, "this would change only a copy of the tensor")
      .help("assign the result, as in out[t] += 1 or y = x + 1");
}

/// Whether a dotted name starts at a module, as `torch.nn.functional` does.
bool Evaluator::names_module(const Node& node) {
  if (node.kind == Syntax::Attribute) return names_module(node[0]);
  return node.kind == Syntax::Name &&
         (read(node.text).is<Foreign>() || read(node.text).is<Builtin>());
}

NeedsPython Evaluator::refusal(const Value& callee) {
  if (callee.is<Foreign>() && !has(callee, "__func__") && has(callee, "__code__") &&
      !module_of(context_, callee).starts_with("torch")) {
    return NeedsPython(
        context_.error(Code::Unsupported, fmt("the source of {} is not at hand", describe(callee)))
            .help("define it in a file or a notebook; if its file has changed since its import, "
                  "reload it"));
  }
  return NeedsPython(
      context_.error(Code::Unsupported, fmt("'{}' is not supported in kernels", callee_spelling_))
          .help(kSeeManual));
}

}  // namespace deuteron::frontend
