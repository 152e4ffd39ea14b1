#include "frontend/formulas.h"
#include "frontend/gradients.h"

#include <cmath>
#include <limits>
#include <numbers>

namespace deuteron::frontend {
namespace {

using std::numbers::pi;

DType signed_bits(DType dtype) { return dtype == DType::F64 ? DType::I64 : DType::I32; }

/// Within 0.2% of erfinv(a), for `a` in [0, 1): the series near 0, else Winitzki's approximation.
Term guess_erf_inverse(const Term& a, const Term& complement) {
  constexpr double kShape = 0.147;
  const Term log = (complement * (a + 1)).log();
  const Term middle = log * 0.5 + 2 / (pi * kShape);
  const Term far = ((middle * middle - log / kShape).sqrt() - middle).sqrt();
  return (a < 0.25).select(a * (std::sqrt(pi) / 2) * (a * a * (pi / 12) + 1), far);
}

}  // namespace

Term is_infinite(const Term& x) { return x.abs().equals(double{INFINITY}); }

Term sign_bit(const Term& x) {
  if (!ir::is_float(x.dtype())) return x < 0;
  const DType wide = compute_type(x.dtype());
  return x.to(wide).bits_as(signed_bits(wide)) < 0;
}

Term bounded(const Term& x, OpKind kind, const Term& bound, AtBound at_bound) {
  const Term result = x.lift(tensor_op(*x.context, kind, {x.value, bound.value}));
  return with_gradient_of(result, [&] {
    // The result tells as much as `x` does here, and a backward may find it in memory.
    if (at_bound == AtBound::Stops) return result.equals(bound).select(bound, x);
    return (kind == OpKind::Max ? x >= bound : x <= bound).select(x, bound);
  });
}

Term copy_sign(const Term& magnitude, const Term& sign) {
  return sign_bit(sign).select(-magnitude.abs(), magnitude.abs());
}

Term hypot(const Term& a, const Term& b) {
  const Term large = a.abs().max(b.abs());
  const Term ratio = a.abs().min(b.abs()) / large;
  const Term length = large.equals(0).select(large, large * (ratio * ratio + 1).sqrt());
  return (is_infinite(a) | is_infinite(b)).select(double{INFINITY}, length);
}

Term log10(const Term& x) {
  // Powers of ten must give whole numbers, or floor(log10(x)) would miscount digits.
  const Term rough = x.log() * std::numbers::log10e;
  const Term whole = rough.apply(OpKind::Round);
  const Term is_exact = x.number(10).pow(whole).equals(x) & (whole.abs() < 30);
  return with_gradient_of(is_exact.select(whole, rough), [&] { return rough; });
}

Term log_add_exp(const Term& a, const Term& b) {
  // Equal infinities have no difference.
  const Term gap = a.equals(b).select(0, (a - b).abs());
  return a.max(b) + (-gap).exp().log1p();
}

Term erf_inverse(const Term& x) {
  const Term a = x.abs();
  const Term complement = x.number(1) - a;
  Term y = guess_erf_inverse(a, complement);
  // Halley's method triples the correct digits with each step.
  for (int steps = x.dtype() == DType::F64 ? 3 : 2; steps > 0; --steps) {
    const Term excess =
        (a < 0.5).select(y.apply(OpKind::Erf) - a, complement - y.apply(OpKind::Erfc));
    const Term newton = excess * (y * y).exp() * (std::sqrt(pi) / 2);
    y = y - newton / (y * newton + 1);
  }
  const Term result = copy_sign(a.equals(1).select(double{INFINITY}, y), x);
  return with_slope(result, x, (result * result).exp() * (std::sqrt(pi) / 2));
}

Term scale_by_power_of_two(const Term& x, const Term& exponent) {
  const DType dtype = x.dtype();
  const int bias = dtype == DType::F64 ? 1023 : 127;
  const int fraction_bits = dtype == DType::F64 ? 52 : 23;
  Term rest = exponent.to(DType::I64).max(3 - 3 * bias).min(3 * bias - 3).to(signed_bits(dtype));
  Term result = x;
  // The factors are normal numbers. The one nearest to 1 comes first, so that only the last can
  // round.
  for (int later = 2; later >= 0; --later) {
    const Term remaining = rest.max(later * (1 - bias)).min(later * (bias - 1));
    result = result * ((rest - remaining + bias) << fraction_bits).bits_as(dtype);
    rest = remaining;
  }
  return result;
}

double largest_finite(DType dtype) {
  if (dtype == DType::F64) return std::numeric_limits<double>::max();
  if (dtype == DType::F32) return std::numeric_limits<float>::max();
  if (ir::is_fp8(dtype)) return ir::round_to(dtype, INFINITY);
  return ir::narrow_value(dtype, ir::narrow_bits(dtype, INFINITY) - 1);
}

}  // namespace deuteron::frontend
