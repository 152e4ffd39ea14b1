// Turns scattered atomic adds of single numbers into adds of vectors.
#pragma once

#include <optional>
#include <vector>

#include "autodiff/bound_kernel.h"

namespace deuteron::autodiff {

/// What must run before and after a kernel that now adds to scratch.
struct Regrouped {
  BoundKernel clear;
  BoundKernel total;  // It has the contribution to the gradient.
};

/// For a kernel that scatters alike into each plane of one gradient, in a tile of planes or a
/// loop over one. A loop becomes lanes, and the sums go to scratch that has the planes last:
///
///   for c in tile: d[c, y, x] += g[c] * w   =>   scratch[y, x, tile] += g[tile] * w
///
/// Memory then serves a whole sector for the price of one number. Gives nothing, and changes
/// nothing, if the kernel has another form, or too few terms to pay for the two other passes.
std::optional<Regrouped> scatter_vectors(BoundKernel& bound, std::vector<Scratch>& scratch);

}  // namespace deuteron::autodiff
