#pragma once

#include "ir/ir.h"

namespace deuteron {

/// Computes the integers that a loop over scalars only adds to, such as pointers that advance, from
/// the number of its round:
///
///   for k carry x = x0: use(x); yield x + step  =>  for k: use(x0 + k * step)
///
/// If the step changes but is the same in all lanes, the loop carries one scalar in place of the
/// tile. Either way, the tile's strides and alignment can be seen again.
///
/// Leaves: the old carries, unused, to `simplify`.
void solve_inductions(ir::Kernel& kernel);

}  // namespace deuteron
