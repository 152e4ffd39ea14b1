// PyTorch's pointwise functions. Those that the IR lacks are composed here.
#include <cmath>
#include <numbers>

#include "frontend/arithmetic.h"
#include "frontend/builtins.h"
#include "frontend/operators.h"

namespace deuteron::frontend {
namespace {

/// The input of a call as a tensor, so that a formula over it runs on the device.
Term input_of(Call& call, const Value& input) {
  Tensor x = call.context.tensor(input);
  x.weak = false;
  return {&call.context, x};
}

/// Applies a formula in float32 or float64, and rounds once.
Value in_floats(Call& call, const Value& input, const std::function<Term(const Term&)>& formula) {
  Context& context = call.context;
  const Value x = input_of(call, input).value;
  const DType dtype = float_type(x.get<Tensor>().dtype());
  return context.tensor(formula({&context, context.tensor(x, compute_type(dtype))}).value, dtype);
}

Term or_default(Call& call, const Value& value, double fallback) {
  return {&call.context, value.is<None>() ? real(fallback) : value};
}

Term sigmoid_denominator(const Term& x) { return (-x).apply(OpKind::Exp) + 1; }

Value gelu(Call& call) {
  const Values a = call.bind("input approximate?");
  const bool uses_tanh = same(a[1], std::string("tanh"));
  if (!uses_tanh && !a[1].is<None>() && !same(a[1], std::string("none"))) {
    throw call.context.error(Code::Argument, "approximate must be 'none' or 'tanh'");
  }
  return in_floats(call, a[0], [&](const Term& x) {
    const Term curve =
        uses_tanh
            ? ((x + x * x * x * 0.044715) * std::sqrt(2 / std::numbers::pi)).apply(OpKind::Tanh)
            : (x * std::sqrt(0.5)).apply(OpKind::Erf);
    return x * 0.5 * (curve + 1);
  });
}

Value clamp(Call& call, const Value& input, const Value& low, const Value& high) {
  if (low.is<None>() && high.is<None>()) {
    throw call.context.error(Code::Argument, "clamp needs min or max");
  }
  Value x = input;
  if (!low.is<None>()) x = tensor_op(call.context, OpKind::Max, {x, low});
  if (!high.is<None>()) x = tensor_op(call.context, OpKind::Min, {x, high});
  return x;
}

Value divide(Call& call) {
  Context& context = call.context;
  const Values a = call.bind("input other * rounding_mode?");
  if (a[2].is<None>()) return tensor_op(context, OpKind::Div, {a[0], a[1]});
  if (same(a[2], std::string("floor"))) return tensor_op(context, OpKind::FloorDiv, {a[0], a[1]});
  if (!same(a[2], std::string("trunc"))) {
    throw context.error(Code::Argument, "rounding_mode must be None, 'floor' or 'trunc'");
  }
  const Term x = input_of(call, a[0]);
  const Term y{&context, context.numeric(a[1])};
  if (ir::is_float(result_type(context, {x.value, y.value})))
    return (x / y).apply(OpKind::Trunc).value;
  const Term zero{&context, integer(0)};
  const Term floor = x.apply(OpKind::FloorDiv, y);
  const Term inexact = x.apply(OpKind::Mod, y).apply(OpKind::Ne, zero);
  return (floor + (floor < zero).apply(OpKind::And, inexact)).value;
}

void add_primitives(BuiltinTable& table) {
  const auto add = [&](std::string_view names, OpKind kind) {
    table.add(names, [kind](Call& call) {
      return tensor_op(call.context, kind,
                       call.bind(ir::arity(kind) == 1 ? "input" : "input other|exponent"));
    });
  };
  for (const OpKind kind :
       {OpKind::Neg,  OpKind::Abs,   OpKind::Exp,   OpKind::Exp2, OpKind::Expm1,
        OpKind::Log,  OpKind::Log2,  OpKind::Log1p, OpKind::Sqrt, OpKind::Rsqrt,
        OpKind::Tanh, OpKind::Erf,   OpKind::Sin,   OpKind::Cos,  OpKind::Floor,
        OpKind::Ceil, OpKind::Round, OpKind::Trunc, OpKind::Mul,  OpKind::Pow}) {
    add(to_text(kind), kind);
  }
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
    table.add(fmt("logical_{}", kind), [kind](Call& call) {
      Values a = call.bind(kind == OpKind::Not ? "input" : "input other");
      for (Value& operand : a) operand = call.context.tensor(operand, DType::Bool);
      return tensor_op(call.context, kind, a);
    });
  }
  for (const auto& [name, symbol] : std::initializer_list<std::pair<const char*, const char*>>{
           {"eq", "=="}, {"ne", "!="}, {"lt", "<"}, {"le", "<="}, {"gt", ">"}, {"ge", ">="}}) {
    table.add(name, [op = symbol](Call& call) {
      const Values a = call.bind("input other");
      return compare(call.context, op, input_of(call, a[0]).value, call.context.numeric(a[1]));
    });
  }
  for (const OpKind kind : {OpKind::Add, OpKind::Sub}) {
    table.add(to_text(kind), [kind](Call& call) {
      Values a = call.bind("input other * alpha?");
      if (!a[2].is<None>()) a[1] = arithmetic(call.context, OpKind::Mul, {a[1], a[2]});
      return tensor_op(call.context, kind, {a[0], a[1]});
    });
  }
  table.add("div", divide);
}

void add_choices(BuiltinTable& table) {
  table.add("torch.where", [](Call& call) {
    return tensor_op(call.context, OpKind::Select, call.bind("condition input other"));
  });
  table.add("Tensor.where", [](Call& call) {
    const Values a = call.bind("self condition other");
    return tensor_op(call.context, OpKind::Select, {a[1], a[0], a[2]});
  });
  table.add("masked_fill", [](Call& call) {
    const Values a = call.bind("input mask value");
    const Tensor x = call.context.tensor(a[0]);
    return tensor_op(call.context, OpKind::Select, {a[1], call.context.tensor(a[2], x.dtype()), x});
  });
  table.add("clamp clip", [](Call& call) {
    const Values a = call.bind("input min? max?");
    return clamp(call, a[0], a[1], a[2]);
  });
  table.add("clamp_min", [](Call& call) {
    const Values a = call.bind("input min");
    return clamp(call, a[0], a[1], None{});
  });
  table.add("clamp_max", [](Call& call) {
    const Values a = call.bind("input max");
    return clamp(call, a[0], None{}, a[1]);
  });
  table.add("relu F.relu",
            [](Call& call) { return clamp(call, call.bind("input")[0], integer(0), None{}); });
  table.add("sign", [](Call& call) {
    const Term x = input_of(call, call.bind("input")[0]);
    const Term zero{&call.context, integer(0)};
    const auto count = [&](const Term& flag) {
      return Term{&call.context, call.context.tensor(flag.value, x.value.get<Tensor>().dtype())};
    };
    const Term above = count(zero < x);
    return (above - count(x < zero)).value;
  });
}

void add_formulas(BuiltinTable& table) {
  const auto add = [&](std::string_view names, Term (*formula)(const Term&)) {
    table.add(names,
              [formula](Call& call) { return in_floats(call, call.bind("input")[0], formula); });
  };
  add("sigmoid F.sigmoid", [](const Term& x) { return x.number(1) / sigmoid_denominator(x); });
  add("F.silu", [](const Term& x) { return x / sigmoid_denominator(x); });
  add("reciprocal", [](const Term& x) { return x.number(1) / x; });
  add("log10", [](const Term& x) { return x.apply(OpKind::Log) * std::numbers::log10e; });
  add("F.logsigmoid", [](const Term& x) {
    const Term tail = (-x.apply(OpKind::Abs)).apply(OpKind::Exp).apply(OpKind::Log1p);
    return x.apply(OpKind::Min, x.number(0)) - tail;
  });
  table.add("F.gelu", gelu);
  table.add("F.leaky_relu", [](Call& call) {
    const Values a = call.bind("input negative_slope?");
    return in_floats(call, a[0], [&](const Term& x) {
      return (x.number(0) < x).select(x, x * or_default(call, a[1], 0.01));
    });
  });
  table.add("F.softplus", [](Call& call) {
    const Values a = call.bind("input beta? threshold?");
    return in_floats(call, a[0], [&](const Term& x) {
      const Term beta = or_default(call, a[1], 1);
      const Term scaled = x * beta;
      const Term curve = scaled.apply(OpKind::Exp).apply(OpKind::Log1p) / beta;
      return (or_default(call, a[2], 20) < scaled).select(x, curve);
    });
  });
}

void add_exact_formulas(BuiltinTable& table) {
  const auto add = [&](std::string_view names, Term (*formula)(const Term&)) {
    table.add(names, [formula](Call& call) {
      return formula(input_of(call, call.bind("input")[0])).value;
    });
  };
  add("square", [](const Term& x) { return x * x; });
  add("isnan", [](const Term& x) { return x.apply(OpKind::Ne, x); });
  add("isinf",
      [](const Term& x) { return x.apply(OpKind::Abs).apply(OpKind::Eq, x.number(INFINITY)); });
  add("isfinite", [](const Term& x) { return x.apply(OpKind::Abs) < x.number(INFINITY); });
}

}  // namespace

void add_pointwise_builtins(BuiltinTable& table) {
  add_primitives(table);
  add_choices(table);
  add_formulas(table);
  add_exact_formulas(table);
}

}  // namespace deuteron::frontend
