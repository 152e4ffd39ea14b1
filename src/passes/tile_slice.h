// For rows that are too long to stay on chip.
#pragma once

#include "ir/ir.h"

namespace deuteron {

/// Replaces the slice `axis` with loops over a new axis, one for each stage of reductions that
/// depend on each other and one for the stores. Each loop recomputes the tiles that it needs:
///
///   x = load(in, :)                   for t: total += sum(load(in, t))
///   store(out, :, x / sum(x))    =>   for t: store(out, t, load(in, t) / total)
///
/// Gives the new axis, whose block is still to be picked; or null, with the kernel unchanged, if
/// the slice is carried or reshaped, or a store could change what a later loop loads again.
///
/// Needs: to run before `bind_block_sizes`.
ir::Axis* tile_slice(ir::Kernel& kernel, ir::Axis* axis);

}  // namespace deuteron
