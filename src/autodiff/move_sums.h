// Moves the contributions to a gradient along a kernel, so that fewer of them reach memory.
#pragma once

#include <unordered_set>

#include "autodiff/bound_kernel.h"

namespace deuteron::autodiff {

/// Gives a gradient one element along each dimension that its tensor repeats with a stride of 0.
void fold_repeated_dimensions(BoundKernel& bound);

/// Sums in a carry what a loop adds to the same elements each time, and joins the contributions to
/// the same elements, also from loops that follow each other over one range:
///
///   for k: d[i] += c * dot(a, b)   =>   for k: sum = dot(a, b, sum)
///                                       d[i] += c * sum
///
/// A contribution leaves a loop that may not run only if its indices are valid anyway, or if the
/// loop is in `running`.
void gather_sums(BoundKernel& bound, const std::unordered_set<const ir::Op*>& running = {});

/// The reverse: moves a contribution that is a multiple of a loop's sum into that loop, and on into
/// inner ones, until it stands in `loop`. Says whether it got there. Its value stays the same.
bool scatter_sum(ir::Kernel& kernel, ir::Op* contribution, const ir::Op* loop);

/// Gives each of two products that a loop adds to its one sum a loop of its own, if they share no
/// tile. Each then needs half the memory for its operands:
///
///   for k: sum = dot(c, d, dot(a, b, sum))  =>  for k: sum = dot(a, b, sum)
///                                               for k: sum = dot(c, d, sum)
void separate_products(ir::Kernel& kernel);

}  // namespace deuteron::autodiff
