// Python's functions that take objects and functions: `isinstance`, `getattr`, `operator` and
// `functools`.
#include <algorithm>
#include <utility>

#include "frontend/attributes.h"
#include "frontend/builtins_python.h"
#include "frontend/containers.h"
#include "frontend/operators.h"
#include "frontend/python_values.h"
#include "frontend/strings.h"

namespace deuteron::frontend {
namespace {

using Kind = Sequence::Kind;
using Names = std::vector<std::string_view>;

/// The classes of a value that the front end understands, the most derived first.
Names classes_of(const Value& value) {
  if (value.is_scalar()) {
    const int number =
        category(value.is<Expr>() ? value.get<Expr>().type : value.get<Tensor>().dtype());
    if (number == 2) return {"builtins.float", "numbers.Real", "numbers.Number"};
    Names names{"builtins.bool", "builtins.int", "numbers.Integral", "numbers.Real",
                "numbers.Number"};
    if (number == 1) names.erase(names.begin());
    return names;
  }
  if (const auto* sequence = value.as<Sequence>()) {
    if (sequence->kind == Kind::Instance) return {};
    if (sequence->kind == Kind::Dict) return {"builtins.dict", "collections.abc.Mapping"};
    if (sequence->kind == Kind::List) return {"builtins.list", "collections.abc.Sequence"};
    if (sequence->kind == Kind::Tuple) return {"builtins.tuple", "collections.abc.Sequence"};
    return {"torch.Size", "builtins.tuple", "collections.abc.Sequence"};
  }
  if (value.is<Tensor>() || value.is<HostTensor>()) return {"torch.Tensor"};
  if (is_container(value)) return {"builtins.str", "collections.abc.Sequence"};
  if (value.is<None>()) return {"builtins.NoneType"};
  if (value.is<DType>()) return {"torch.dtype"};
  if (value.is<DeviceName>()) return {"torch.device"};
  if (value.is<Tile>()) return {"deuteron.language.Tile"};
  if (value.is<Slice>()) return {"builtins.slice"};
  if (value.is<Iteration>()) return {"builtins.range", "collections.abc.Sequence"};
  if (value.is<Function>()) return {"builtins.function"};
  return {};
}

std::optional<Value> python_class_of(Context& context, const Value& value) {
  const auto* sequence = value.as<Sequence>();
  if (sequence != nullptr && sequence->type != nullptr) return Foreign{sequence->type};
  return value.is<Foreign>() ? context.look_up(value, "__class__") : std::nullopt;
}

bool derives_from(Context& context, const Value& type, const Value& base) {
  const Values bases =
      context.items(context.look_up(type, "__mro__").value_or(make_sequence({type})));
  return std::any_of(bases.begin(), bases.end(), [&](const Value& one) { return same(one, base); });
}

bool is_callable(Context& context, const Value& value) {
  return value.is<Function>() || value.is<Builtin>() || context.look_up(value, "__call__");
}

/// Whether `value` may come from an instance of the class at `path` that was taken for a plain one.
bool may_have_lost_class(Context& context, const Value& value, const std::string& path) {
  if (path.starts_with("builtins.") || path == "torch.Tensor") return false;
  const auto hides = [&](Object::Kind kind) {
    return context.hides_class(kind, path.substr(path.rfind('.') + 1));
  };
  if (value.is<Expr>()) return hides(Object::Kind::Int);
  if (value.is<HostTensor>()) return hides(Object::Kind::Tensor);
  if (value.is<std::string>()) return hides(Object::Kind::Text);
  return value.is<Sequence>() && hides(Object::Kind::Tuple);
}

/// Classes for which the answer is unknown. They count only if no other class matches.
struct Doubts {
  std::string unseen;
  std::string lost;
};

bool is_instance(Context& context, const Value& value, const Value& type, Doubts& doubts) {
  if (type.is<Sequence>()) {
    const Values types = context.items(type);
    return std::any_of(types.begin(), types.end(),
                       [&](const Value& one) { return is_instance(context, value, one, doubts); });
  }
  if (!type.is<Builtin>() && !context.look_up(type, "__mro__")) {
    context.wrong_type("the class", "a class or a tuple of classes", type);
  }
  const std::string path = path_of(context, type);
  const Names names = classes_of(value);
  if (path == "builtins.object" || std::count(names.begin(), names.end(), path) > 0) return true;
  if (path == "collections.abc.Callable") return is_callable(context, value);
  const std::optional<Value> own = python_class_of(context, value);
  if (own && derives_from(context, *own, type)) return true;
  // The front end sees neither subclasses of tensors, nor sets, nor what abstract classes accept.
  const bool is_known_abstraction = path.starts_with("numbers.") ||
                                    path == "collections.abc.Sequence" ||
                                    path == "collections.abc.Mapping";
  const bool is_uncertain =
      (value.is<HostTensor>() && derives_from(context, type, Builtin{"torch.Tensor"})) ||
      (value.is<Sequence>() && (path == "builtins.set" || path == "builtins.frozenset")) ||
      ((path.starts_with("collections.abc.") || path.starts_with("numbers.")) &&
       (own || !is_known_abstraction));
  if (is_uncertain) doubts.unseen = path;
  if (!is_uncertain && !own && may_have_lost_class(context, value, path)) doubts.lost = path;
  return false;
}

Value isinstance(Call& call) {
  const Values a = call.bind("object class");
  Doubts doubts;
  if (is_instance(call.context, a[0], a[1], doubts)) return boolean(true);
  if (doubts.unseen.empty() && doubts.lost.empty()) return boolean(false);
  const auto refusal = [&](Code code, const std::string& path) -> Error {
    return call.context
        .error(code, fmt("a kernel cannot tell whether {} is a {}", describe(a[0]), path))
        .help("test for a built-in class, or pass the outcome as an argument");
  };
  if (doubts.lost.empty()) throw refusal(Code::Unsupported, doubts.unseen);
  throw BeyondPython(refusal(Code::Argument, doubts.lost));
}

Value type_of(Call& call) {
  const Value value = call.bind("object")[0];
  if (const std::optional<Value> type = python_class_of(call.context, value)) return *type;
  const Names names = classes_of(value);
  if (names.empty())
    call.context.wrong_type("the argument", "a number, a tensor or a container", value);
  return Builtin{std::string(names[0])};
}

/// A tensor has attributes that the front end does not know, so it never lacks one.
std::optional<Value> optional_attribute(Context& context, const Value& object, const Value& name) {
  const std::string text = static_text(context, name);
  const bool is_tensor = object.is<HostTensor>() || (object.is<Tensor>() && !object.is_scalar());
  return is_tensor ? get_attribute(context, object, text) : find_attribute(context, object, text);
}

Value getattr(Call& call) {
  const Values a = call.bind("object name default?");
  if (call.arguments.size() < 3)
    return get_attribute(call.context, a[0], static_text(call.context, a[1]));
  return optional_attribute(call.context, a[0], a[1]).value_or(a[2]);
}

Value call_bound(Call& call) {
  Context& context = call.context;
  Values arguments = context.items(call.arguments[1]);
  arguments.insert(arguments.end(), call.arguments.begin() + 3, call.arguments.end());
  const Value keywords =
      combine_containers(context, "|", call.arguments[2], make_dict(call.keywords));
  return context.call(call.arguments[0], arguments, keywords_of(context, keywords));
}

void add_operators(BuiltinTable& table) {
  using Pair = std::pair<const char*, const char*>;
  const auto add = [&](const Pair& names, auto apply) {
    table.add(fmt("operator.{}", names.first), [=](Call& call) {
      const Values a = call.bind("a b");
      return apply(call.context, names.second, a[0], a[1]);
    });
  };
  for (const Pair& names : {Pair{"add", "+"},
                            {"sub", "-"},
                            {"mul", "*"},
                            {"truediv", "/"},
                            {"floordiv", "//"},
                            {"mod", "%"},
                            {"pow", "**"},
                            {"matmul", "@"},
                            {"and_", "&"},
                            {"or_", "|"},
                            {"xor", "^"},
                            {"lshift", "<<"},
                            {"rshift", ">>"}}) {
    add(names, binary);
  }
  for (const Pair& names : {Pair{"iadd", "+"}, {"isub", "-"}, {"imul", "*"}, {"itruediv", "/"}}) {
    add(names, update);
  }
  for (const Pair& names : {Pair{"eq", "=="},
                            {"ne", "!="},
                            {"lt", "<"},
                            {"le", "<="},
                            {"gt", ">"},
                            {"ge", ">="},
                            {"is_", "is"},
                            {"is_not", "is not"}}) {
    add(names, compare);
  }
  for (const Pair& names : {Pair{"neg", "-"}, {"pos", "+"}, {"invert", "~"}, {"not_", "not"}}) {
    table.add(fmt("operator.{}", names.first),
              [=](Call& call) { return unary(call.context, names.second, call.bind("a")[0]); });
  }
  table.add("operator.getitem", [](Call& call) {
    const Values a = call.bind("a b");
    return get_item(call.context, a[0], a[1]);
  });
}

}  // namespace

void add_object_builtins(BuiltinTable& table) {
  table.add("builtins.isinstance", isinstance);
  table.add("builtins.type", type_of);
  table.add("builtins.getattr", getattr);
  table.add("builtins.hasattr", [](Call& call) {
    const Values a = call.bind("object name");
    return boolean(optional_attribute(call.context, a[0], a[1]).has_value());
  });
  table.add("builtins.callable",
            [](Call& call) { return boolean(is_callable(call.context, call.bind("object")[0])); });
  table.add("functools.partial", [](Call& call) {
    if (call.arguments.empty()) call.context.wrong_type("the first argument", "a function", None{});
    return bind_arguments(call.arguments.at(0), {call.arguments.begin() + 1, call.arguments.end()},
                          call.keywords);
  });
  table.add(kBoundCall, call_bound);
  table.add("functools.wraps", [](Call&) { return Builtin{"wraps.__call__"}; });
  table.add("wraps.__call__", [](Call& call) { return call.bind("wrapper")[0]; });
  add_operators(table);
}

}  // namespace deuteron::frontend
