// The kernel, and the Python functions that are inlined into it.
#include <algorithm>
#include <utility>

#include "frontend/evaluator.h"
#include "frontend/lost_updates.h"
#include "frontend/parser.h"

namespace deuteron::frontend {
namespace {

bool is_marker(const Node& parameter) { return parameter.text == "*" || parameter.text == "/"; }

std::string name_of(const Node& parameter) {
  return parameter.text.substr(parameter.text.find_first_not_of('*'));
}

bool has_loop(const Node& node) {
  return node.kind == Syntax::For ||
         std::any_of(node.children.begin(), node.children.end(), has_loop);
}

}  // namespace

Evaluator::Evaluator(Environment& environment, const Options& options)
    : environment_(environment), context_(options), host_(context_.host), budget_(context_) {
  context_.triton = environment.triton();
  context_.scope = [this] { return frame_->origin; };
  context_.call = [this](const Value& callee, Values arguments, Keywords keywords) {
    // A builtin may call one function many times, so no such call is taken for another.
    const Override path(path_, Path{{nullptr, ++serial_}});
    return call_value(callee, std::move(arguments), std::move(keywords));
  };
  context_.look_up = [this](const Value& object, const std::string& name) {
    return look_up(object, name);
  };
  context_.hides_class = [this](Object::Kind kind, const std::string& name) {
    return environment_.hides_class(kind, name);
  };
}

plan::Plan Evaluator::compile(const Object& kernel, const std::vector<Object>& arguments) {
  const Node& definition = definition_of(kernel);
  host_.loc = definition.loc;
  if (definition.kind != Syntax::Def)
    throw context_.error(Code::Unsupported, "a kernel must be a def, not a lambda")
        .help("write it as a def");
  host_.plan.name = definition.text;
  Variables parameters;
  size_t bound = 0;
  for (const Node& parameter : definition[0].children) {
    if (is_marker(parameter)) continue;
    expect(bound < arguments.size(), "the caller binds each parameter");
    parameters.emplace(name_of(parameter), import(arguments[bound++], name_of(parameter)));
  }
  expect(bound == arguments.size(), "the caller binds each argument");
  frame_ = &new_frame({&definition, &kernel}, std::move(parameters));
  try {
    execute_block(definition[1]);
  } catch (const Error& error) {
    throw error.or_at(host_.loc);
  }
  host_.loc = definition.loc;
  if (host_.launch_count == 0 && !has_loop(definition)) {
    throw context_.error(Code::Loop, "this kernel has no device code")
        .help("put its work in a loop over dl.tile or dl.grid");
  }
  host_.emit(plan::Return{});
  return host_.finish();
}

const Node& Evaluator::definition_of(const Object& function) {
  expect(function.source != nullptr, "only a function with a source is compiled");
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
    throw Error(Code::Unsupported, definition.loc, "only a plain def or a lambda can be compiled")
        .help("remove async");
  }
  return definition;
}

Value Evaluator::define(const Node& definition) {
  Function function{&definition, frame_->origin, frame_};
  for (const Node& parameter : definition[0].children) {
    function.defaults.push_back(evaluate(parameter[1]));
  }
  Value defined = function;
  constexpr size_t kFirstDecorator = 3;
  for (size_t i = definition.children.size(); i-- > kFirstDecorator;) {
    const Override spelling(callee_spelling_, definition[i].spelling);
    defined = call_value(evaluate(definition[i]), {defined}, {});
  }
  return defined;
}

Value Evaluator::inline_call(const Function& function, const Values& arguments,
                             const Keywords& keywords) {
  const Loc site = host_.loc;
  const Override deeper(call_depth_, call_depth_ + 1);
  budget_.check_call_depth(call_depth_);
  const Override frame(frame_,
                       &new_frame(function, bind_parameters(function, arguments, keywords)));
  try {
    const Node& body = (*function.definition)[1];
    for (const auto& [name, value] : frame_->variables)
      warn_of_lost_update(context_, body, name, value);
    const Value result = body.kind == Syntax::Block ? run_function(body) : evaluate(body);
    host_.loc = site;
    return readable("what this call returns", result);
  } catch (Error& error) {
    // As a plain error, since Python could not take over from the middle of the function.
    throw call_depth_ == 1 ? std::move(error).note(site, "in this call") : std::move(error);
  }
}

Value Evaluator::run_function(const Node& body) {
  // A generator runs to its end at once.
  Value yielded = make_iterator({}, host_.region);
  frame_->yielded = yielded;
  Variables& variables = frame_->variables;
  variables[kSkip] = variables[kReturned] = boolean(false);
  execute_block(body);
  if (has_syntax(body, Syntax::Yield)) return yielded;
  if (frame_->exited || !variables.contains(kResult)) return frame_->result;
  unless_skipped([&] { variables[kResult] = None{}; });
  return variables.at(kResult);
}

Variables Evaluator::bind_parameters(const Function& function, const Values& arguments,
                                     Keywords keywords) {
  const std::vector<Node>& parameters = (*function.definition)[0].children;
  Variables bound;
  auto next = arguments.begin();
  bool takes_positions = true;
  auto first_named = std::find_if(parameters.begin(), parameters.end(),
                                  [](const Node& parameter) { return parameter.text == "/"; });
  if (first_named == parameters.end()) first_named = parameters.begin();
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Node& parameter = parameters[i];
    takes_positions = takes_positions && !parameter.text.starts_with('*');
    if (is_marker(parameter)) continue;
    const std::string name = name_of(parameter);
    const auto keyword = std::find_if(keywords.begin(), keywords.end(), [&](const auto& entry) {
      return entry.first == name && parameters.begin() + static_cast<ptrdiff_t>(i) >= first_named;
    });
    if (parameter.text.starts_with("**")) {
      bound[name] = make_dict(std::exchange(keywords, {}), host_.region);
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
    throw context_.error(Code::Argument, "this call has too many arguments")
        .help("compare it with the function's parameters");
  if (!keywords.empty()) {
    throw context_
        .error(Code::Argument,
               fmt("the function has no use for the argument '{}'", keywords[0].first))
        .help("compare it with the function's parameters");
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
  throw context_.error(Code::Argument, fmt("this call lacks the argument '{}'", node.text))
      .help("pass it, or give the parameter a default");
}

Frame& Evaluator::new_frame(const Function& function, Variables parameters) {
  Frame& frame = frames_.emplace_back(Frame{.origin = function.origin,
                                            .parent = function.parent,
                                            .region = host_.region,
                                            .variables = std::move(parameters),
                                            .is_on_device = context_.device != nullptr});
  // As in Python, a name that is bound anywhere in a function never means a global there.
  const Node& body = (*function.definition)[1];
  if (body.kind != Syntax::Block) return frame;
  for_each_bound_name(body, [&](const std::string& name) {
    frame.variables.try_emplace(name,
                                Unbound{kNeverBound, "bind it on every path that leads here"});
  });
  budget_.spend(1 + std::ssize(frame.variables) / kItemsPerStep);
  return frame;
}

}  // namespace deuteron::frontend
