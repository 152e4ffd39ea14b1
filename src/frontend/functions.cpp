// Bringing objects in from the environment, and calling functions.
#include <algorithm>
#include <utility>

#include "frontend/evaluator.h"
#include "frontend/parser.h"

namespace deuteron::frontend {
namespace {

/// Keeps runaway recursion within the stack.
constexpr int kMaxCallDepth = 32;

bool is_marker(const Node& parameter) { return parameter.text == "*" || parameter.text == "/"; }

std::string name_of(const Node& parameter) {
  return parameter.text.substr(parameter.text.find_first_not_of('*'));
}

bool has_loop(const Node& node) {
  return node.kind == Syntax::For ||
         std::any_of(node.children.begin(), node.children.end(), has_loop);
}

/// PyTorch's own Python functions only dispatch to native code, so inlining them leads nowhere.
bool is_in_torch(const Object& function) {
  return function.source->path.find("-packages/torch/") != std::string::npos;
}

/// Such a method would change a tensor's sizes or strides behind the plan's back.
bool changes_geometry(const Value& callee) {
  if (!callee.is<Builtin>()) return false;
  for (const char* method : {"as_strided_", "resize_", "resize_as_", "set_", "squeeze_",
                             "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"}) {
    if (callee.get<Builtin>().name == fmt("Tensor.{}", method)) return true;
  }
  return false;
}

}  // namespace

plan::Plan Evaluator::compile(const Object& kernel, const std::vector<Object>& arguments) {
  const Node& definition = definition_of(kernel);
  host_.loc = definition.loc;
  if (definition.kind != Syntax::Def)
    throw context_.error(Code::Unsupported, "a kernel must be a def, not a lambda");
  host_.plan.name = definition.text;
  Variables parameters;
  for (const Node& parameter : definition[0].children) {
    if (is_marker(parameter)) continue;
    if (parameters.size() == arguments.size()) {
      throw context_.error(Code::Argument, fmt("the argument '{}' is missing", name_of(parameter)));
    }
    parameters.emplace(name_of(parameter),
                       import(arguments[parameters.size()], name_of(parameter)));
  }
  if (parameters.size() < arguments.size())
    throw context_.error(Code::Argument, "this kernel is given too many arguments");
  enter({&definition, &kernel}, std::move(parameters));
  execute_block(definition[1]);
  host_.loc = definition.loc;
  if (!has_launched_ && !has_loop(definition)) {
    throw context_.error(Code::Loop, "this kernel has no device code")
        .help("put its work in a loop over dl.tile or dl.grid");
  }
  host_.emit(plan::Return{});
  return host_.finish();
}

Value Evaluator::import(const Object& object, const std::string& name) {
  using Kind = Object::Kind;
  switch (object.kind) {
    case Kind::None:
      return None{};
    case Kind::Bool:
    case Kind::Int:
    case Kind::Float:
      return host_.scalar_input(object, name);
    case Kind::Text:
      return object.text;
    case Kind::DType:
      return object.dtype;
    case Kind::Device:
      return DeviceName{object.text};
    case Kind::Tensor:
      return host_.tensor_input(object, name);
    case Kind::Known:
      return Builtin{object.text};
    case Kind::Function:
      if (is_in_torch(object)) break;
      return Function{&definition_of(object), &objects_.emplace_back(object)};
    case Kind::Opaque:
      break;
    case Kind::Tuple:
    case Kind::List:
    case Kind::Dict: {
      Sequence sequence{object.kind == Kind::Tuple  ? Sequence::Kind::Tuple
                        : object.kind == Kind::List ? Sequence::Kind::List
                                                    : Sequence::Kind::Dict,
                        std::make_shared<Values>()};
      if (object.kind == Kind::Dict || !object.keys.empty()) {
        sequence.keys = std::make_shared<Values>(object.keys.begin(), object.keys.end());
      }
      for (const Object& item : object.items) {
        sequence.items->push_back(import(item, fmt("{}_{}", name, sequence.items->size())));
      }
      return sequence;
    }
  }
  return Foreign{&objects_.emplace_back(object)};
}

const Node& Evaluator::definition_of(const Object& function) {
  if (function.source == nullptr) {
    throw context_.error(Code::Unsupported, fmt("the source of {} is not at hand", function.text));
  }
  const Source& source = *function.source;
  Node& definition = definitions_[fmt("{}:{}:{}:{}", source.path, source.first_line,
                                      function.lambda_column, source.text)];
  if (!definition.is_absent()) return definition;
  if (function.lambda_column > 0) {
    definition = parse_expression(function.source,
                                  std::string_view(source.text).substr(function.lambda_column - 1));
  } else if (Node block = parse_statements(function.source); !block.children.empty()) {
    definition = std::move(block.children[0]);
  }
  if (definition.kind != Syntax::Def && definition.kind != Syntax::Lambda) {
    throw Error(Code::Unsupported, definition.loc, "only a plain def or a lambda can be compiled");
  }
  return definition;
}

Value Evaluator::define(const Node& definition) {
  if (definition.kind == Syntax::Def && definition.children.size() > 3) {
    throw context_.error(Code::Unsupported, "a function within a kernel cannot have decorators");
  }
  Function function{&definition, frame_->origin, frame_};
  for (const Node& parameter : definition[0].children)
    function.defaults.push_back(evaluate(parameter[1]));
  return function;
}

Value Evaluator::call(const Node& node) {
  const bool is_discarded = discarded_ == &node;
  const Value callee = callee_of(node[0]);
  const auto* builtin = callee.as<Builtin>();
  const bool is_native = callee.is<Function>() || (builtin != nullptr && is_builtin(builtin->name));
  const auto refusal = [&] {
    return NeedsPython(
        context_.error(Code::Unsupported, fmt("'{}' is not supported in kernels", node[0].spelling))
            .help(kSeeManual));
  };
  if (!is_native && builtin == nullptr && !callee.is<Foreign>()) {
    context_.wrong_type("what is called", "a function", callee);
  }
  if (callee.is<Foreign>() && environment_.attribute(*callee.get<Foreign>().object, "_is_kernel")) {
    throw context_.error(Code::Unsupported, "one kernel cannot call another")
        .help("call both from a plain function, or move what they share into one");
  }
  if (!is_native && (context_.device != nullptr || changes_geometry(callee))) throw refusal();
  Call call{context_, builtin != nullptr ? builtin->name : "",
            builtin != nullptr ? builtin->self : Values{}};
  const size_t self_count = call.arguments.size();
  evaluate_arguments(node, call);
  if (callee.is<Function>())
    return inline_call(callee.get<Function>(), call.arguments, call.keywords);

  PythonCode code{.operands = call.arguments, .is_discarded = is_discarded};
  std::vector<std::string> holes(call.arguments.size() - self_count, "{}");
  for (const auto& [keyword, value] : call.keywords) {
    holes.push_back(keyword + "={}");
    code.operands.push_back(value);
  }
  // By PyTorch's convention such a method writes to its tensor, and returns it.
  code.is_in_place =
      call.name.starts_with("Tensor.") && call.name.ends_with('_') && !call.name.ends_with("__");
  code.is_discarded = code.is_discarded || code.is_in_place;
  const std::string spelling = python_callee(node[0], callee);
  const Value result =
      or_python([&] { return is_native ? invoke(call) : throw refusal(); },
                spelling.empty() ? "" : fmt("{}({})", spelling, join(holes)), code);
  return code.is_in_place ? code.operands[0] : result;
}

/// In host code any method of a tensor is a `Builtin`, since Python may know it.
Value Evaluator::callee_of(const Node& node) {
  if (node.kind != Syntax::Attribute) return evaluate(node);
  const Value object = evaluate(node[0]);
  if (object.is<HostTensor>() && context_.device == nullptr)
    return Builtin{"Tensor." + node.text, {object}};
  return attribute(object, node.text);
}

void Evaluator::evaluate_arguments(const Node& node, Call& call) {
  for (size_t i = 1; i < node.children.size(); ++i) {
    const Node& argument = node[i];
    if (argument.kind == Syntax::Keyword) {
      call.keywords.emplace_back(argument.text, evaluate(argument[0]));
    } else if (argument.kind == Syntax::Starred) {
      for (const Value& item : context_.items(evaluate(argument[0])))
        call.arguments.push_back(item);
    } else if (argument.kind == Syntax::DoubleStarred) {
      const Value value = evaluate(argument[0]);
      const auto* dict = value.as<Sequence>();
      if (dict == nullptr || dict->kind != Sequence::Kind::Dict)
        context_.wrong_type("what follows **", "a dict", value);
      for (size_t k = 0; k < dict->keys->size(); ++k) {
        const Value& key = (*dict->keys)[k];
        if (!key.is<std::string>()) context_.wrong_type("a keyword", "a string", key);
        call.keywords.emplace_back(key.get<std::string>(), (*dict->items)[k]);
      }
    } else {
      // A type may be any expression, and means nothing here.
      const bool is_type = call.name == "typing.cast" && i == 1;
      call.arguments.push_back(is_type ? Value{} : evaluate(argument));
    }
  }
}

/// How Python finds a callee from the kernel's globals; empty if it cannot, or must not.
std::string Evaluator::python_callee(const Node& node, const Value& callee) const {
  if (const auto* builtin = callee.as<Builtin>()) {
    const std::string module = builtin->name.substr(0, builtin->name.find('.'));
    const std::string rest = builtin->name.substr(module.size());
    if (!builtin->self.empty()) return "{}" + rest;
    return module == "deuteron" ? "" : fmt("__import__('{}'){}", module, rest);
  }
  const Node* root = &node;
  while (root->kind == Syntax::Attribute) root = &(*root)[0];
  const bool is_global = root->kind == Syntax::Name && find_variable(root->text) == nullptr &&
                         frame_->origin == frames_.front().origin;
  return is_global ? std::string(node.spelling) : "";
}

Value Evaluator::inline_call(const Function& function, const Values& arguments,
                             const Keywords& keywords) {
  const Loc site = host_.loc;
  if (call_depth_ == kMaxCallDepth) {
    throw context_.error(Code::Unsupported, "calls are nested too deeply")
        .help("every call is inlined, so a recursion must end at compile time");
  }
  Frame* caller = frame_;
  Frame& frame = enter(function, bind_parameters(function, arguments, keywords));
  ++call_depth_;
  try {
    const Node& body = (*function.definition)[1];
    if (body.kind == Syntax::Block) {
      execute_block(body);
    } else {
      frame.result = evaluate(body);
    }
  } catch (Error& error) {
    if (caller != &frames_.front()) throw;
    throw std::move(error).note(site, "in this call");
  }
  --call_depth_;
  frame_ = caller;
  host_.loc = site;
  return frame.result;
}

Variables Evaluator::bind_parameters(const Function& function, const Values& arguments,
                                     Keywords keywords) {
  const std::vector<Node>& parameters = (*function.definition)[0].children;
  Variables bound;
  auto next = arguments.begin();
  bool takes_positions = true;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Node& parameter = parameters[i];
    takes_positions = takes_positions && !parameter.text.starts_with('*');
    if (is_marker(parameter)) continue;
    const std::string name = name_of(parameter);
    const auto keyword = std::find_if(keywords.begin(), keywords.end(),
                                      [&](const auto& entry) { return entry.first == name; });
    if (parameter.text.starts_with("**")) {
      bound[name] = make_dict(std::exchange(keywords, {}));
    } else if (parameter.text.starts_with('*')) {
      bound[name] = make_sequence({std::exchange(next, arguments.end()), arguments.end()});
    } else if (takes_positions && next != arguments.end()) {
      bound[name] = *next++;
    } else if (keyword != keywords.end()) {
      bound[name] = keyword->second;
      keywords.erase(keyword);
    } else {
      bound[name] = default_of(function, i);
    }
  }
  if (next != arguments.end())
    throw context_.error(Code::Argument, "this call has too many arguments");
  if (!keywords.empty()) {
    throw context_.error(Code::Argument,
                         fmt("the function has no use for the argument '{}'", keywords[0].first));
  }
  return bound;
}

Value Evaluator::default_of(const Function& function, size_t parameter) {
  const Node& node = (*function.definition)[0][parameter];
  if (!node[1].is_absent()) {
    if (function.parent != nullptr) return function.defaults[parameter];
    if (const auto object = environment_.default_of(*function.origin, node.text))
      return import(*object, node.text);
  }
  throw context_.error(Code::Argument, fmt("this call lacks the argument '{}'", node.text));
}

Frame& Evaluator::enter(const Function& function, Variables parameters) {
  frame_ = &frames_.emplace_back(
      Frame{function.origin, function.parent, host_.region, std::move(parameters)});
  // As in Python, a name that is bound anywhere in a function never means a global there.
  const Node& body = (*function.definition)[1];
  if (body.kind != Syntax::Block) return *frame_;
  for_each_bound_name(body, [&](const std::string& name) {
    frame_->variables.emplace(
        name, Unbound{"has no value here", "bind it on every path that leads here"});
  });
  return *frame_;
}

}  // namespace deuteron::frontend
