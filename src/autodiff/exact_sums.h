// Sums of colliding terms that do not depend on the order in which they arrive.
#pragma once

#include <vector>

#include "autodiff/place_sums.h"

namespace deuteron::autodiff {

/// Integers add up to the same in any order. So a first run of the kernel finds each element's
/// largest term, and a second adds the terms as fixed-point fractions of that: 30 bits of them for
/// f32, and 60 for f64, which leaves room for 2^31 terms.
struct ExactSums {
  std::vector<Step> before;
  std::vector<Step> after;
};

/// Does that for the contributions to the `Sum` buffers with these indices.
ExactSums sum_exactly(BoundKernel& bound, std::vector<Scratch>& scratch,
                      const std::vector<int>& indices, const std::vector<Target>& targets);

}  // namespace deuteron::autodiff
