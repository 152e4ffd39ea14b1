// Python's own functions of numbers and strings: builtins, math and typing.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>

#include "frontend/arithmetic.h"
#include "frontend/builtins_python.h"
#include "frontend/formulas.h"
#include "frontend/gradients.h"
#include "frontend/operators.h"
#include "frontend/strings.h"
#include "ir/evaluate.h"

namespace deuteron::frontend {
namespace {

/// `int(value)` or `float(value)`, for I64 or F64.
Value to_number(Context& context, const Value& value, DType type) {
  if (const auto* expr = value.as<Expr>()) return cast(*expr, type, context.host.loc);
  const Tensor x = detach(context, context.tensor(value)).get<Tensor>();
  if (!real_axes(x.shape).empty())
    context.wrong_type("what becomes a number", "one element", value);
  const bool is_wide = type == DType::F64 ? x.dtype() == type : x.dtype() == DType::I32;
  const DType dtype = is_wide ? x.dtype() : std::min(type, DType::F32);
  ir::Value* number = context.tensor(x, dtype).value;
  if (dtype == DType::F32 && ir::is_int(x.dtype()) && number->def != nullptr) {
    context.device->wide_numbers[number] = context.tensor(x, DType::F64).value;
  }
  return weak_scalar(number);
}

Value to_float(Call& call) {
  const Value value = call.bind("x")[0];
  const auto* text = value.as<std::string>();
  if (text == nullptr) return to_number(call.context, value, DType::F64);
  const char* end = text->data() + text->size();
  double number = 0;
  const auto read = std::from_chars(text->data() + (text->starts_with('+') ? 1 : 0), end, number);
  if (read.ec != std::errc{} || read.ptr != end) {
    throw call.context.error(Code::Argument, fmt("'{}' is not a float", *text))
        .help("write a decimal number, inf or nan");
  }
  return real(number);
}

Value to_int(Call& call) {
  const Value value = call.bind("x")[0];
  const auto* text = value.as<std::string>();
  if (text == nullptr) return to_number(call.context, value, DType::I64);
  const char* end = text->data() + text->size();
  int64_t number = 0;
  const auto read = std::from_chars(text->data(), end, number);
  if (read.ec == std::errc{} && read.ptr == end) return integer(number);
  throw NeedsPython(call.context.error(Code::Argument, fmt("'{}' is not an int", *text))
                        .help("write decimal digits"));
}

/// Python runs what is not known at compile time, if it stands in host code.
int64_t known_int(const Call& call, const Value& value) {
  if (call.context.try_constant(value)) return call.context.static_int(value, "the argument");
  throw NeedsPython(
      call.context.error(Code::Type, fmt("{} takes only constants in device code", call.title()))
          .help("compute it in host code"));
}

Value common_divisor_or_multiple(Call& call) {
  const bool is_multiple = call.name == "math.lcm";
  Expr result = integer(is_multiple ? 1 : 0);
  for (const Value& argument : call.arguments) {
    const Loc& loc = call.context.host.loc;
    const Expr next = apply(OpKind::Abs, {integer(known_int(call, argument))}, loc);
    const int64_t divisor = std::gcd(*as_int(result), *as_int(next));
    result = !is_multiple || divisor == 0
                 ? integer(divisor)
                 : apply(OpKind::Mul, {integer(*as_int(result) / divisor), next}, loc);
  }
  return result;
}

std::optional<double> constant_float(const Context& context, const Value& value) {
  if (!value.is<Expr>()) return std::nullopt;
  const Expr x = context.host.resolve(cast(value.get<Expr>(), DType::F64));
  return is_constant(x) ? std::optional(std::get<double>(x.constant)) : std::nullopt;
}

/// A function that the plan lacks: it is folded, or left to the device, or else to Python.
Value library_function(Call& call, OpKind kind) {
  Context& context = call.context;
  Values operands = call.bind(ir::arity(kind) == 1 ? "x" : "x y");
  for (Value& operand : operands) operand = to_number(context, operand, DType::F64);
  const std::optional<double> a = constant_float(context, operands.front());
  const std::optional<double> b = constant_float(context, operands.back());
  if (!a || !b) return weak_scalar(tensor_op(context, kind, operands).value);
  const double result = std::get<double>(ir::evaluate(kind, DType::F64, *a, *b));
  if (std::isfinite(result) || !std::isfinite(*a) || !std::isfinite(*b)) return real(result);
  throw context.error(Code::HostCode, fmt("{} is outside the domain of {}", *a, kind))
      .help("check the argument first");
}

/// Python takes the number out of a tensor, so a narrow dtype does not round the result.
Term math_operand(Call& call, const Value& value) {
  const Term x{&call.context, value};
  const bool is_element = value.is<Tensor>() && value.get<Tensor>().rank() == 0;
  return is_element ? x.to(compute_type(x.dtype())) : x;
}

void add_float_tests(BuiltinTable& table) {
  const auto add = [&](std::string_view name, Term (*test)(const Term&)) {
    table.add(name, [=](Call& call) {
      return test({&call.context, to_number(call.context, call.bind("x")[0], DType::F64)}).value;
    });
  };
  add("math.isnan", [](const Term& x) { return x.apply(OpKind::Ne, x); });
  add("math.isinf",
      [](const Term& x) { return x.apply(OpKind::Abs).apply(OpKind::Eq, x.number(INFINITY)); });
  add("math.isfinite", [](const Term& x) { return x.apply(OpKind::Abs) < x.number(INFINITY); });
  add("math.fabs", [](const Term& x) { return x.apply(OpKind::Abs); });
}

void add_conversions(BuiltinTable& table) {
  table.add("builtins.bool", [](Call& call) { return truth(call.context, call.bind("x")[0]); });
  table.add("builtins.int", to_int);
  table.add("builtins.float", to_float);
  table.add("builtins.str", [](Call& call) {
    Message message;
    append_text(message, call.bind("object")[0]);
    return simplest_form(message);
  });
  table.add("builtins.repr", [](Call& call) {
    Message message;
    append_field(call.context, message, call.bind("object")[0], "!r");
    return simplest_form(message);
  });
  table.add("typing.cast", [](Call& call) { return call.bind("typ val")[1]; });
  table.add("Tensor.item", [](Call& call) {
    const Value x = call.bind("self")[0];
    const DType dtype = dtype_of(call.context, x);
    if (dtype == DType::Bool) return truth(call.context, x);
    return to_number(call.context, x, ir::is_float(dtype) ? DType::F64 : DType::I64);
  });
}

void add_math(BuiltinTable& table) {
  for (const OpKind kind : {OpKind::Exp, OpKind::Exp2, OpKind::Expm1, OpKind::Log2, OpKind::Log1p,
                            OpKind::Sqrt, OpKind::Tanh, OpKind::Erf, OpKind::Sin, OpKind::Cos}) {
    table.add(fmt("math.{}", kind), [kind](Call& call) {
      return math_operand(call, call.bind("x")[0]).apply(kind).value;
    });
  }
  for (const OpKind kind : {OpKind::Floor, OpKind::Ceil, OpKind::Trunc, OpKind::Round}) {
    table.add(kind == OpKind::Round ? "builtins.round" : fmt("math.{}", kind), [kind](Call& call) {
      const Value x = call.bind("x")[0];
      const bool is_whole = x.is<Expr>() && x.get<Expr>().type != DType::F64;
      return to_number(call.context, is_whole ? x : arithmetic(call.context, kind, {x}),
                       DType::I64);
    });
  }
  for (const OpKind kind : {OpKind::Tan, OpKind::Asin, OpKind::Acos, OpKind::Atan, OpKind::Sinh,
                            OpKind::Cosh, OpKind::Asinh, OpKind::Acosh, OpKind::Atanh, OpKind::Erfc,
                            OpKind::Lgamma, OpKind::Atan2, OpKind::Fmod}) {
    table.add(fmt("math.{}", kind), [kind](Call& call) { return library_function(call, kind); });
  }
  table.add("math.log10", [](Call& call) -> Value {
    const Term x{&call.context, to_number(call.context, call.bind("x")[0], DType::F64)};
    x.apply(OpKind::Log);  // Refuses a constant outside the domain.
    if (const std::optional<double> known = constant_float(call.context, x.value))
      return real(std::log10(*known));
    call.context.require_device("math.log10");
    return weak_scalar(log10(x.to(DType::F64)).tensor().value);
  });
  table.add("math.gcd math.lcm", common_divisor_or_multiple);
  table.add("math.factorial", [](Call& call) {
    const int64_t n = known_int(call, call.bind("n")[0]);
    if (n < 0) call.context.wrong_type("the argument", "0 or more", call.arguments[0]);
    Expr result = integer(1);
    for (int64_t i = 2; i <= n; ++i)
      result = apply(OpKind::Mul, {result, integer(i)}, call.context.host.loc);
    return result;
  });
  table.add("builtins.abs operator.abs",
            [](Call& call) { return arithmetic(call.context, OpKind::Abs, call.bind("x")); });
  table.add("builtins.pow", [](Call& call) {
    return arithmetic(call.context, OpKind::Pow, call.bind("base exp"));
  });
  table.add("math.pow", [](Call& call) {
    const Values a = call.bind("x y");
    return arithmetic(call.context, OpKind::Pow,
                      {to_number(call.context, a[0], DType::F64), math_operand(call, a[1]).value});
  });
  table.add("math.log", [](Call& call) {
    const Values a = call.bind("x base?");
    const Term log = math_operand(call, a[0]).log();
    return a[1].is<None>() ? log.value : (log / math_operand(call, a[1]).log()).value;
  });
  table.add("builtins.divmod", [](Call& call) {
    const Values a = call.bind("x y");
    return make_sequence(
        {arithmetic(call.context, OpKind::FloorDiv, a), arithmetic(call.context, OpKind::Mod, a)});
  });
  table.add("int.bit_length", [](Call& call) {
    return apply(ExprKind::BitLength, call.context.host_int(call.bind("self")[0], "the number"),
                 call.context.host.loc);
  });
}

}  // namespace

Iteration make_range(Context& context, const Values& arguments) {
  for (const Value& bound : arguments) {
    if (!bound.is_numeric() && !bound.is<None>() && !bound.is<HostTensor>()) {
      context.wrong_type("a bound of a range", "an int", bound);
    }
  }
  const bool has_begin = !arguments[1].is<None>();
  return {.begins = {has_begin ? arguments[0] : integer(0)},
          .ends = {arguments[has_begin ? 1 : 0]},
          .steps = {arguments[2].is<None>() ? integer(1) : arguments[2]}};
}

void add_python_builtins(BuiltinTable& table) {
  add_conversions(table);
  add_object_builtins(table);
  add_float_tests(table);
  add_math(table);
}

}  // namespace deuteron::frontend
