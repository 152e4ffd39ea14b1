// What `simplify` cannot do for a backward by itself.
#pragma once

#include <unordered_set>

#include "ir/ir.h"

namespace deuteron::autodiff {

/// Simplifies the kernel, removes the `while` loops that only computed what is not needed, and
/// lets each carried sum of gradients run through the inner loops, branches and dots that add to
/// it:
///
///   sum + (for: part = dot(a, b, part), from 0)  =>  for: sum = dot(a, b, sum)
///
/// `sums` are the results of loops that add terms to 0, and use those carries for nothing else.
void tidy_backward(ir::Kernel& kernel, const std::unordered_set<const ir::Value*>& sums);

}  // namespace deuteron::autodiff
