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
/// Scans and folds along the slice carry their state from piece to piece, and relaxed atomics whose
/// old values are unused count as stores.
///
/// Gives the new axis, whose block is still to be picked; or null, with the kernel unchanged, if
/// - the slice is carried, reshaped, sorted, printed, shifted or scanned both ways at once;
/// - a write or a fence could change what a later loop loads again; or
/// - the slice is bounded, and an unbounded one could not be tiled afterwards.
///
/// Needs: to run before `bind_block_sizes`.
ir::Axis* tile_slice(ir::Kernel& kernel, ir::Axis* axis);

/// Whether `tile_slice` will succeed on an unbounded slice once `kernel` is optimised. If that is
/// so for all of them, it holds whichever bounded slices are tiled too, as long as the unbounded
/// ones take their turns in the order of `Kernel::axes`. It costs about one `optimize`.
bool can_tile_slice(const ir::Kernel& kernel, const ir::Axis* axis);

}  // namespace deuteron
