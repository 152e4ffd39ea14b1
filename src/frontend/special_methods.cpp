#include "frontend/special_methods.h"

#include <array>
#include <utility>

#include "frontend/attributes.h"

namespace deuteron::frontend {
namespace {

struct Methods {
  std::string_view op;
  std::string_view own;
  std::string_view reflected;
};

Methods methods_for(std::string_view op) {
  static constexpr auto kAll = std::to_array<Methods>({{"+", "add", "radd"},
                                                       {"-", "sub", "rsub"},
                                                       {"*", "mul", "rmul"},
                                                       {"/", "truediv", "rtruediv"},
                                                       {"//", "floordiv", "rfloordiv"},
                                                       {"%", "mod", "rmod"},
                                                       {"**", "pow", "rpow"},
                                                       {"@", "matmul", "rmatmul"},
                                                       {"&", "and", "rand"},
                                                       {"|", "or", "ror"},
                                                       {"^", "xor", "rxor"},
                                                       {"<<", "lshift", "rlshift"},
                                                       {">>", "rshift", "rrshift"},
                                                       {"==", "eq", "eq"},
                                                       {"!=", "ne", "ne"},
                                                       {"<", "lt", "gt"},
                                                       {"<=", "le", "ge"},
                                                       {">", "gt", "lt"},
                                                       {">=", "ge", "le"}});
  for (const Methods& methods : kAll) {
    if (methods.op == op) return methods;
  }
  internal_error(fmt("unknown operator {}", op));
}

bool is_not_implemented(Context& context, const Value& value) {
  const std::optional<Value> type =
      value.is<Foreign>() ? context.look_up(value, "__class__") : std::nullopt;
  return type && path_of(context, *type) == "builtins.NotImplementedType";
}

}  // namespace

std::optional<Value> class_member(Context& context, const Value& object, const std::string& name) {
  const auto* sequence = object.as<Sequence>();
  if (sequence == nullptr || sequence->type == nullptr) return std::nullopt;
  return context.look_up(Foreign{sequence->type}, name);
}

std::optional<Value> call_special(Context& context, const Value& object, std::string_view name,
                                  Values arguments) {
  const std::optional<Value> method = class_member(context, object, fmt("__{}__", name));
  if (!method || !method->is<Function>()) return std::nullopt;
  arguments.insert(arguments.begin(), object);
  Value result = context.call(*method, std::move(arguments), {});
  if (is_not_implemented(context, result)) return std::nullopt;
  return result;
}

std::optional<Value> call_operator(Context& context, std::string_view op, const Value& a,
                                   const Value& b) {
  if (!a.is<Sequence>() && !b.is<Sequence>()) return std::nullopt;
  const Methods methods = methods_for(op);
  const std::optional<Value> result = call_special(context, a, methods.own, {b});
  // A named tuple inherits each comparison that it does not define.
  const bool is_ordering = methods.reflected[0] != 'r';
  if (!result && is_ordering && !is_instance(a) && a.is<Sequence>() && b.is<Sequence>() &&
      same_class(a.get<Sequence>(), b.get<Sequence>())) {
    return std::nullopt;
  }
  return result ? result : call_special(context, b, methods.reflected, {a});
}

std::optional<Value> call_update(Context& context, std::string_view op, const Value& a,
                                 const Value& b) {
  if (!a.is<Sequence>()) return std::nullopt;
  return call_special(context, a, fmt("i{}", methods_for(op).own), {b});
}

}  // namespace deuteron::frontend
