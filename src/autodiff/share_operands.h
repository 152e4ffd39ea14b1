// Computes once what a new loop order would compute many times.
#pragma once

#include <vector>

#include "autodiff/bound_kernel.h"

namespace deuteron::autodiff {

/// Moves two kinds of value that the bodies of `loops` use into kernels of their own, which it
/// gives, and loads them instead: operands of dots that are not plain loads and that many tiles
/// use, and values from outside the loop that take a reduction, such as attention's row sums.
std::vector<BoundKernel> share_operands(BoundKernel& bound, std::vector<Scratch>& scratch,
                                        const std::vector<ir::Op*>& loops);

}  // namespace deuteron::autodiff
