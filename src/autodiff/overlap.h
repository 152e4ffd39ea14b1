// Whether accesses can touch the same element, and when.
#pragma once

#include "autodiff/iterations.h"

namespace deuteron::autodiff {

/// How far apart two executions that touch one element may be. Each implies those before it.
enum class Overlap {
  None,
  InOneIteration,  // Of all the loops around both.
  InOneBlock,      // In one iteration of the root, and so in a fixed order.
  Anywhere,
};

/// Of two lanes or iterations of one access. Lanes have no order, so they count as `Anywhere`.
Overlap overlap_with_itself(const Iterations& iterations, ir::Access access);

/// Of two accesses to one storage.
Overlap overlap_of(const Iterations& iterations, ir::Access a, ir::Access b);

/// Whether, in one iteration of the root, `a` may touch an element that `b` touches later.
bool may_precede(const Iterations& iterations, ir::Access a, ir::Access b);

}  // namespace deuteron::autodiff
