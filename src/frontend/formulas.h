// Functions that the IR lacks, composed of its ops. They take float32 or float64, hold over the
// whole range, and give PyTorch's infinities and NaN.
#pragma once

#include "frontend/arithmetic.h"

namespace deuteron::frontend {

/// These three take any dtype.
inline Term is_nan(const Term& x) { return x.differs(x); }
Term is_infinite(const Term& x);
Term sign_bit(const Term& x);

/// What becomes of the gradient of a value that equals its bound.
enum class AtBound { Passes, Stops };

/// The maximum or the minimum of `x` and `bound`, of any dtype. Unlike those, it shares no
/// gradient.
Term bounded(const Term& x, OpKind kind, const Term& bound, AtBound at_bound = AtBound::Passes);

Term copy_sign(const Term& magnitude, const Term& sign);
Term hypot(const Term& a, const Term& b);
Term log10(const Term& x);
Term log_add_exp(const Term& a, const Term& b);
Term erf_inverse(const Term& x);

/// `x * 2 ** exponent` for an integer exponent, even where the power alone is out of range.
Term scale_by_power_of_two(const Term& x, const Term& exponent);

/// The largest finite value of a float dtype.
double largest_finite(DType dtype);

}  // namespace deuteron::frontend
