// PyTorch's functions of floats that are formulas over the IR's, activations among them.
#include <cmath>
#include <numbers>

#include "frontend/device_builtins.h"
#include "frontend/formulas.h"
#include "frontend/gradients.h"

namespace deuteron::frontend {
namespace {

using std::numbers::pi;

/// `formula` takes the input, and then the parameters that `defaults` are given for.
void add_formula(BuiltinTable& table, std::string_view names, std::string_view parameters,
                 const std::vector<double>& defaults, Term (*formula)(const Terms&)) {
  add_elementwise(table, names, [=, signature = fmt("input {}", parameters)](Call& call) {
    const Values a = call.bind(signature);
    return in_floats(call, {a[0]}, [&](Terms x) {
      for (size_t i = 0; i < defaults.size(); ++i) {
        x.push_back(or_default(call, a[i + 1], defaults[i]));
      }
      return formula(x);
    });
  });
}

void add_unary(BuiltinTable& table, std::string_view names, Term (*formula)(const Term&)) {
  const char* signature = names.starts_with("F.") ? "input inplace?" : "input";
  add_elementwise(table, names, [=](Call& call) {
    return in_floats(call, {call.bind(signature)[0]},
                     [&](const Terms& x) { return formula(x[0]); });
  });
}

void add_binary(BuiltinTable& table, std::string_view names,
                Term (*formula)(const Term&, const Term&)) {
  add_elementwise(table, names, [formula](Call& call) {
    return in_floats(call, call.bind("input|self other"),
                     [&](const Terms& x) { return formula(x[0], x[1]); });
  });
}

/// A function of Python's `math` on the device: it computes in float64 and gives a Python float.
void add_math(BuiltinTable& table, std::string_view name, const char* signature,
              Term (*formula)(const Terms&)) {
  table.add(name, on_device([=](Call& call) {
              Terms numbers;
              for (const Value& x : call.bind(signature)) {
                const std::optional<Tensor> scalar =
                    as_scalar(*call.context.device, call.context.tensor(x, DType::F64));
                if (!scalar) call.context.wrong_type("an argument", "a number", x);
                numbers.push_back(input_of(call, *scalar));
              }
              return weak_scalar(formula(numbers).tensor().value);
            }));
}

/// `x * log`, where 0 beats an infinite or undefined logarithm of anything but NaN.
Term times_log(const Term& x, const Term& y, const Term& log) {
  return with_gradient_of((x.equals(0) & ~is_nan(y)).select(0, x * log), [&] {
    return (x.equals(0) & ~(log > -double{INFINITY})).select(0, x * log);
  });
}

Term log_add_exp2(const Term& a, const Term& b) {
  const Term gap = a.equals(b).select(0, (a - b).abs());
  return a.max(b) + (-gap).apply(OpKind::Exp2).log1p() / std::numbers::ln2;
}

Term entropy(const Term& x) {
  const Term result = (x < 0).select(-double{INFINITY}, -times_log(x, x, x.log()));
  return with_slope(result, x, -(x.log() + 1));
}

Term sinc(const Term& x) { return x.equals(0).select(1, (x * pi).apply(OpKind::Sin) / (x * pi)); }

Value logit(Call& call) {
  const Values a = call.bind("input eps?");
  return in_floats(call, {a[0]}, [&](const Terms& inputs) {
    Term x = inputs[0];
    if (!a[1].is<None>()) {
      const Term low = input_of(call, or_default(call, a[1], 0).to(x.dtype()).value);
      x = (x < low).select(low, bounded(x, OpKind::Min, x.number(1) - low));
    }
    return (x / (x.number(1) - x)).log();
  });
}

Value interpolate(Call& call) {
  return in_floats(call, call.bind("input end weight"), [](const Terms& x) {
    // Measuring from the nearer end makes both ends exact.
    const Term span = x[1] - x[0];
    return (x[2].abs() < 0.5).select(x[0] + x[2] * span, x[1] + (x[2] - 1) * span);
  });
}

Value load_exponent(Call& call) {
  const Values a = call.bind("input other");
  const Term exponent = input_of(call, a[1]);
  if (ir::is_float(exponent.dtype())) {
    return in_floats(call, a, [](const Terms& x) { return x[0] * x[0].number(2).pow(x[1]); });
  }
  return in_floats(call, {a[0]},
                   [&](const Terms& x) { return scale_by_power_of_two(x[0], exponent); });
}

Term sigmoid_denominator(const Term& x) { return (-x).exp() + 1; }

// The next three have slopes of their own: where exp overflows, the chain rule gives inf * 0.

Term sigmoid(const Term& x) {
  const Term s = x.number(1) / sigmoid_denominator(x);
  return with_slope(s, x, s * (x.number(1) - s));
}

Term silu(const Term& x) {
  const Term denominator = sigmoid_denominator(x);
  const Term result = x / denominator;
  const Term s = x.number(1) / denominator;
  return with_slope(result, x, s * (x * (x.number(1) - s) + 1));
}

Term mish(const Term& x) {
  const Term gate = x.exp().log1p().apply(OpKind::Tanh);
  const Term result = x * gate;
  return with_slope(result, x, gate + x / sigmoid_denominator(x) * (x.number(1) - gate * gate));
}

Term hard_sigmoid(const Term& x) {
  const Term above = bounded(x + 3, OpKind::Max, x.lift(0), AtBound::Stops);
  return bounded(above, OpKind::Min, x.lift(6), AtBound::Stops) / 6;
}

Term exponential_unit(const Term& x, const Term& alpha, const Term& exponent) {
  return (x > 0).select(x, exponent.apply(OpKind::Expm1) * alpha);
}

Value gelu(Call& call) {
  const Values a = call.bind("input approximate?");
  const bool uses_tanh = same(a[1], std::string("tanh"));
  if (!uses_tanh && !a[1].is<None>() && !same(a[1], std::string("none"))) {
    throw call.context.error(Code::Argument, "approximate must be 'none' or 'tanh'")
        .help("leave it out for the exact form");
  }
  return in_floats(call, {a[0]}, [&](const Terms& inputs) {
    const Term& x = inputs[0];
    const Term curve = uses_tanh
                           ? ((x + x * x * x * 0.044715) * std::sqrt(2 / pi)).apply(OpKind::Tanh)
                           : (x * std::sqrt(0.5)).apply(OpKind::Erf);
    return x * 0.5 * (curve + 1);
  });
}

}  // namespace

void add_formula_builtins(BuiltinTable& table) {
  add_unary(table, "reciprocal", [](const Term& x) { return x.number(1) / x; });
  add_unary(table, "frac", [](const Term& x) { return x - x.apply(OpKind::Trunc); });
  add_unary(table, "deg2rad", [](const Term& x) { return x * (pi / 180); });
  add_unary(table, "rad2deg", [](const Term& x) { return x * (180 / pi); });
  add_unary(table, "log10", log10);
  add_unary(table, "erfinv torch.special.erfinv", erf_inverse);
  add_unary(table, "sinc torch.special.sinc", sinc);
  add_unary(table, "torch.special.entr", entropy);
  add_unary(table, "torch.special.ndtr",
            [](const Term& x) { return (x * -std::sqrt(0.5)).apply(OpKind::Erfc) * 0.5; });
  add_binary(table, "copysign", copy_sign);
  add_binary(table, "hypot", hypot);
  add_binary(table, "logaddexp", log_add_exp);
  add_binary(table, "logaddexp2", log_add_exp2);
  add_binary(table, "xlogy torch.special.xlogy",
             [](const Term& x, const Term& y) { return times_log(x, y, y.log()); });
  add_binary(table, "torch.special.xlog1py",
             [](const Term& x, const Term& y) { return times_log(x, y, y.log1p()); });
  add_elementwise(table, "logit torch.special.logit", logit);
  add_elementwise(table, "lerp", interpolate);
  add_elementwise(table, "ldexp", load_exponent);
}

void add_math_formulas(BuiltinTable& table) {
  add_math(table, "math.hypot", "x y", [](const Terms& x) { return hypot(x[0], x[1]); });
  add_math(table, "math.copysign", "x y", [](const Terms& x) { return copy_sign(x[0], x[1]); });
  add_math(table, "math.ldexp", "x i",
           [](const Terms& x) { return scale_by_power_of_two(x[0], x[1]); });
  add_math(table, "math.radians", "x", [](const Terms& x) { return x[0] * (pi / 180); });
  add_math(table, "math.degrees", "x", [](const Terms& x) { return x[0] * (180 / pi); });
}

void add_activation_builtins(BuiltinTable& table) {
  add_unary(table, "sigmoid F.sigmoid torch.special.expit", sigmoid);
  add_unary(table, "F.silu", silu);
  add_unary(table, "F.logsigmoid",
            [](const Term& x) { return x.min(0) - (-x.abs()).exp().log1p(); });
  add_unary(table, "F.hardsigmoid", hard_sigmoid);
  add_unary(table, "F.hardswish", [](const Term& x) { return x * hard_sigmoid(x); });
  add_unary(table, "F.mish", mish);
  add_unary(table, "F.softsign", [](const Term& x) { return x / (x.abs() + 1); });
  add_unary(table, "F.tanhshrink", [](const Term& x) { return x - x.apply(OpKind::Tanh); });
  add_unary(table, "F.selu torch.selu", [](const Term& x) {
    return exponential_unit(x, x.number(1.6732632423543772), x) * 1.0507009873554805;
  });
  add_elementwise(table, "F.gelu", gelu);
  add_formula(table, "F.elu", "alpha? inplace?", {1},
              [](const Terms& x) { return exponential_unit(x[0], x[1], x[0]); });
  add_formula(table, "F.celu torch.celu", "alpha? inplace?", {1},
              [](const Terms& x) { return exponential_unit(x[0], x[1], x[0] / x[1]); });
  add_formula(table, "F.leaky_relu", "negative_slope? inplace?", {0.01},
              [](const Terms& x) { return (x[0] > 0).select(x[0], x[0] * x[1]); });
  add_formula(table, "F.softplus", "beta? threshold?", {1, 20}, [](const Terms& x) {
    const Term scaled = x[0] * x[1];
    return (scaled > x[2]).select(x[0], scaled.exp().log1p() / x[1]);
  });
  add_formula(table, "hardshrink F.hardshrink", "lambd?", {0.5},
              [](const Terms& x) { return (x[0].abs() <= x[1]).select(0, x[0]); });
  add_formula(table, "F.softshrink", "lambd?", {0.5}, [](const Terms& x) {
    return x[0] - bounded(bounded(x[0], OpKind::Max, -x[1]), OpKind::Min, x[1]);
  });
}

}  // namespace deuteron::frontend
