// Picks which way round the tiles of chained dots lie.
#pragma once

#include "ir/ir.h"

namespace deuteron {

/// Tensor cores take a dot's result straight from the registers only as the left operand of the
/// next. So each group of tiles that are computed from dots of 16-bit floats is turned the way that
/// suits most of the dots that it feeds, and those are turned to match:
///
///   s = dot(q, k.T); acc = dot(f(s).T, g, acc)  =>  s = dot(k, q.T); acc = dot(f(s), g, acc)
///
/// A dot that is fed the other way round, or by none, gets its columns along the memory that it is
/// written to.
///
/// Needs: no layouts. Leaves: the kernel simplified, or untouched if no tile had to turn.
void orient_dots(ir::Kernel& kernel);

}  // namespace deuteron
