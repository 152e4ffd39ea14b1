// PyTorch's pointwise functions that are exact: the IR's own ops, choices and tests.
#include <cmath>
#include <initializer_list>
#include <utility>

#include "frontend/device_builtins.h"
#include "frontend/formulas.h"
#include "frontend/gradients.h"
#include "frontend/operators.h"

namespace deuteron::frontend {
namespace {

Term operand_of(Call& call, const Value& value) {
  return {&call.context, call.context.numeric(value)};
}

bool has_floats(Call& call, const Values& values) {
  Values operands;
  for (const Value& value : values) operands.push_back(call.context.numeric(value));
  return ir::is_float(result_type(call.context, operands));
}

/// An int beyond all that the dtype of `x` holds bounds nothing, and must not wrap into it.
Term bound_for(Call& call, const Term& x, OpKind kind, const Value& given) {
  const Term bound = operand_of(call, given);
  const auto* number = given.as<Expr>();
  if (number == nullptr || number->type != DType::I64 || x.value.is_scalar()) return bound;
  const int bits = 8 * ir::size_bytes(x.dtype());
  if (!ir::is_int(x.dtype()) || bits == 64 || (bits == 32 && !is_constant(*number))) return bound;
  const int64_t least = ir::is_signed_int(x.dtype()) ? -(int64_t{1} << (bits - 1)) : 0;
  return kind == OpKind::Max ? bound.max(least) : bound.min(least + (int64_t{1} << bits) - 1);
}

Value clamp(Call& call, const Value& input, const Value& low, const Value& high,
            AtBound at_bound = AtBound::Passes) {
  if (low.is<None>() && high.is<None>()) {
    throw call.context.error(Code::Argument, "clamp needs min or max")
        .help("give it a bound, as in x.clamp(min=0)");
  }
  Term x = operand_of(call, input);
  if (!low.is<None>()) x = bounded(x, OpKind::Max, bound_for(call, x, OpKind::Max, low), at_bound);
  if (!high.is<None>())
    x = bounded(x, OpKind::Min, bound_for(call, x, OpKind::Min, high), at_bound);
  return x.value;
}

Value divide(Call& call) {
  Context& context = call.context;
  const Values a = call.bind("input other * rounding_mode?");
  if (a[2].is<None>()) return tensor_op(context, OpKind::Div, {a[0], a[1]});
  if (same(a[2], std::string("floor"))) return tensor_op(context, OpKind::FloorDiv, {a[0], a[1]});
  if (!same(a[2], std::string("trunc"))) {
    throw context.error(Code::Argument, "rounding_mode must be None, 'floor' or 'trunc'")
        .help("'floor' rounds as // does, and 'trunc' toward zero");
  }
  const Term x = operand_of(call, a[0]);
  const Term y = operand_of(call, a[1]);
  if (has_floats(call, {a[0], a[1]})) return (x / y).apply(OpKind::Trunc).value;
  const Term floor = x.floor_div(y);
  return (floor + ((floor < 0) & (x % y).differs(0))).value;
}

/// `a + alpha * b` or `a - alpha * b`, rounded once.
Value add_scaled(Call& call, OpKind kind, const Value& a, const Value& b, const Value& alpha) {
  if (alpha.is<None>()) return tensor_op(call.context, kind, {a, b});
  const auto formula = [&](const Terms& x) {
    return x[0].apply(kind, x[1] * operand_of(call, alpha));
  };
  if (has_floats(call, {a, b})) return in_floats(call, {a, b}, formula);
  return formula({input_of(call, a), operand_of(call, b)}).value;
}

Value round(Call& call) {
  const Values a = call.bind("input * decimals?");
  const int64_t decimals = a[1].is<None>() ? 0 : call.context.static_int(a[1], "decimals");
  if (decimals == 0) return tensor_op(call.context, OpKind::Round, {a[0]});
  require_floats(call, input_of(call, a[0]).dtype());
  const double scale = std::pow(10.0, std::fabs(static_cast<double>(decimals)));
  return in_floats(call, {a[0]}, [&](const Terms& x) {
    return decimals > 0 ? (x[0] * scale).apply(OpKind::Round) / scale
                        : (x[0] / scale).apply(OpKind::Round) * scale;
  });
}

void add_primitives(BuiltinTable& table) {
  const auto add = [&](std::string_view names, OpKind kind) {
    add_elementwise(table, names, [kind](Call& call) {
      return tensor_op(call.context, kind,
                       call.bind(ir::arity(kind) == 1 ? "input" : "input|self other|exponent"));
    });
  };
  for (const OpKind kind :
       {OpKind::Neg,  OpKind::Abs,   OpKind::Exp,   OpKind::Exp2,   OpKind::Expm1,
        OpKind::Log,  OpKind::Log2,  OpKind::Log1p, OpKind::Sqrt,   OpKind::Rsqrt,
        OpKind::Tanh, OpKind::Erf,   OpKind::Erfc,  OpKind::Lgamma, OpKind::Sin,
        OpKind::Cos,  OpKind::Tan,   OpKind::Sinh,  OpKind::Cosh,   OpKind::Floor,
        OpKind::Ceil, OpKind::Trunc, OpKind::Mul,   OpKind::Pow,    OpKind::Fmod}) {
    add(to_text(kind), kind);
  }
  for (const OpKind kind : {OpKind::Asin, OpKind::Acos, OpKind::Atan, OpKind::Asinh, OpKind::Acosh,
                            OpKind::Atanh, OpKind::Atan2}) {
    add(fmt("{} arc{}", kind, to_text(kind).substr(1)), kind);
  }
  for (const OpKind kind :
       {OpKind::Exp2, OpKind::Expm1, OpKind::Log1p, OpKind::Erf, OpKind::Erfc}) {
    add(fmt("torch.special.{}", kind), kind);
  }
  add("torch.special.gammaln", OpKind::Lgamma);
  add("negative", OpKind::Neg);
  add("absolute", OpKind::Abs);
  add("fix", OpKind::Trunc);
  add("multiply", OpKind::Mul);
  add("F.tanh", OpKind::Tanh);
  add("true_divide", OpKind::Div);
  add("floor_divide", OpKind::FloorDiv);
  add("remainder", OpKind::Mod);
  add("maximum", OpKind::Max);
  add("minimum", OpKind::Min);
  add("bitwise_left_shift", OpKind::Shl);
  add("bitwise_right_shift", OpKind::Shr);
  for (const OpKind kind : {OpKind::Not, OpKind::And, OpKind::Or, OpKind::Xor}) {
    add(fmt("bitwise_{}", kind), kind);
    add_elementwise(table, fmt("logical_{}", kind), [kind](Call& call) {
      Values a = call.bind(kind == OpKind::Not ? "input" : "input other");
      for (Value& operand : a) operand = call.context.tensor(operand, DType::Bool);
      return tensor_op(call.context, kind, a);
    });
  }
}

void add_arithmetic(BuiltinTable& table) {
  for (const auto& [names, symbol] :
       std::initializer_list<std::pair<const char*, const char*>>{{"eq", "=="},
                                                                  {"ne not_equal", "!="},
                                                                  {"lt less", "<"},
                                                                  {"le less_equal", "<="},
                                                                  {"gt greater", ">"},
                                                                  {"ge greater_equal", ">="}}) {
    add_elementwise(table, names, [op = symbol](Call& call) {
      const Values a = call.bind("input other");
      return compare(call.context, op, input_of(call, a[0]).value, call.context.numeric(a[1]));
    });
  }
  for (const OpKind kind : {OpKind::Add, OpKind::Sub}) {
    add_elementwise(table, kind == OpKind::Add ? "add" : "sub subtract", [kind](Call& call) {
      const Values a = call.bind("input other * alpha?");
      return add_scaled(call, kind, a[0], a[1], a[2]);
    });
  }
  add_elementwise(table, "torch.rsub", [](Call& call) {
    const Values a = call.bind("input other * alpha?");
    return add_scaled(call, OpKind::Sub, a[1], a[0], a[2]);
  });
  for (const OpKind kind : {OpKind::Mul, OpKind::Div}) {
    add_elementwise(table, fmt("addc{}", kind), [kind](Call& call) {
      Values a = call.bind("input tensor1 tensor2 * value?");
      const Term scale = operand_of(call, a[3].is<None>() ? integer(1) : a[3]);
      const auto formula = [&](const Terms& x) { return x[0] + (scale * x[1]).apply(kind, x[2]); };
      a.pop_back();
      if (has_floats(call, a)) return in_floats(call, a, formula);
      return formula({input_of(call, a[0]), input_of(call, a[1]), input_of(call, a[2])}).value;
    });
  }
  add_elementwise(table, "float_power", [](Call& call) {
    Values a = call.bind("input exponent");
    for (Value& operand : a) operand = call.context.tensor(operand, DType::F64);
    return tensor_op(call.context, OpKind::Pow, a);
  });
  add_elementwise(table, "div divide", divide);
  add_elementwise(table, "round torch.special.round", round);
}

Value replace_special_values(Call& call) {
  const Values a = call.bind("input nan? posinf? neginf?");
  const Term x = input_of(call, a[0]);
  if (!ir::is_float(x.dtype())) return x.value;
  const double most = largest_finite(x.dtype());
  const Term bound =
      (x < 0).select(or_default(call, a[3], -most).to(x.dtype()),
                     input_of(call, or_default(call, a[2], most).to(x.dtype()).value));
  return is_nan(x).select(or_default(call, a[1], 0), is_infinite(x).select(bound, x)).value;
}

void add_choices(BuiltinTable& table) {
  const auto add = [&](std::string_view names, const BuiltinTable::Implementation& function) {
    add_elementwise(table, names, function);
  };
  add("torch.where", [](Call& call) {
    return tensor_op(call.context, OpKind::Select, call.bind("condition input|self other"));
  });
  add("Tensor.where", [](Call& call) {
    const Values a = call.bind("self condition other");
    return tensor_op(call.context, OpKind::Select, {a[1], a[0], a[2]});
  });
  add("masked_fill", [](Call& call) {
    const Values a = call.bind("input mask value");
    const Tensor x = call.context.tensor(a[0]);
    return tensor_op(call.context, OpKind::Select, {a[1], call.context.tensor(a[2], x.dtype()), x});
  });
  add("clamp clip", [](Call& call) {
    const Values a = call.bind("input min? max?");
    return clamp(call, a[0], a[1], a[2]);
  });
  add("clamp_min", [](Call& call) {
    const Values a = call.bind("input min");
    return clamp(call, a[0], a[1], None{});
  });
  add("clamp_max", [](Call& call) {
    const Values a = call.bind("input max");
    return clamp(call, a[0], None{}, a[1]);
  });
  add("relu F.relu", [](Call& call) {
    return clamp(call, call.bind("input inplace?")[0], integer(0), None{}, AtBound::Stops);
  });
  add("F.relu6", [](Call& call) {
    return clamp(call, call.bind("input inplace?")[0], integer(0), integer(6), AtBound::Stops);
  });
  add("F.hardtanh", [](Call& call) {
    const Values a = call.bind("input min_val? max_val? inplace?");
    return clamp(call, a[0], a[1].is<None>() ? integer(-1) : a[1],
                 a[2].is<None>() ? integer(1) : a[2], AtBound::Stops);
  });
  add("torch.threshold F.threshold", [](Call& call) {
    const Values a = call.bind("input threshold value inplace?");
    const Term x = input_of(call, a[0]);
    return (x <= operand_of(call, a[1])).select(operand_of(call, a[2]).to(x.dtype()), x).value;
  });
  for (const OpKind kind : {OpKind::Max, OpKind::Min}) {
    add(fmt("f{}", kind), [kind](Call& call) {
      const Values a = call.bind("input other");
      const Term x = input_of(call, a[0]);
      const Term y = operand_of(call, a[1]);
      const Term result = is_nan(x).select(y, is_nan(y).select(x, x.apply(kind, y)));
      const auto like = [&] { return (result.equals(x) | is_nan(y)).select(x, y); };
      return with_gradient_of(result, like).value;
    });
  }
  add("heaviside", [](Call& call) {
    const Values a = call.bind("input values");
    const Term x = input_of(call, a[0]);
    return x.equals(0).select(operand_of(call, a[1]), (x > 0).to(x.dtype())).value;
  });
  add("nan_to_num", replace_special_values);
  add("dl.straight_through", [](Call& call) {
    const Values a = call.bind("value like");
    const Term value = input_of(call, a[0]);
    require_floats(call, value.dtype());
    return with_gradient_of(value, [&] { return input_of(call, a[1]); }).value;
  });
}

Value is_close(Call& call) {
  const Values a = call.bind("input other rtol? atol? equal_nan?");
  const Term x = input_of(call, a[0]);
  const Term y = input_of(call, a[1]);
  const DType dtype = float_type(call.context, result_type(call.context, {x.value, y.value}));
  const Term gap = (x.to(dtype) - y.to(dtype)).abs();
  const Term allowed =
      (y.to(dtype) * or_default(call, a[2], 1e-5)).abs() + or_default(call, a[3], 1e-8);
  const Term close = x.equals(y) | ((gap <= allowed) & ~is_infinite(gap));
  if (!call.context.static_bool(a[4], "equal_nan")) return close.value;
  return (close | (is_nan(x) & is_nan(y))).value;
}

Term sign(const Term& x) {
  return x.dtype() == DType::Bool ? x : (x > 0).to(x.dtype()) - (x < 0).to(x.dtype());
}

void add_tests(BuiltinTable& table) {
  const auto add = [&](std::string_view names, Term (*formula)(const Term&)) {
    add_elementwise(table, names, [formula](Call& call) {
      return formula(input_of(call, call.bind("input")[0])).value;
    });
  };
  add("positive", [](const Term& x) { return x; });
  add("square", [](const Term& x) { return x * x; });
  add("sign sgn", sign);
  add("signbit", sign_bit);
  add("isnan", is_nan);
  add("isinf", is_infinite);
  add("isposinf", [](const Term& x) { return x.equals(double{INFINITY}); });
  add("isneginf", [](const Term& x) { return x.equals(-double{INFINITY}); });
  add("isfinite", [](const Term& x) { return x.abs() < double{INFINITY}; });
  add_elementwise(table, "isclose", is_close);
}

}  // namespace

void add_pointwise_builtins(BuiltinTable& table) {
  add_primitives(table);
  add_arithmetic(table);
  add_choices(table);
  add_tests(table);
  add_formula_builtins(table);
  add_activation_builtins(table);
}

}  // namespace deuteron::frontend
