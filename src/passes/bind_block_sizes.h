// From symbolic block sizes to constant ones.
#pragma once

#include "ir/ir.h"

namespace deuteron {

/// Sets the blocks of product axes, folds `BlockSize`, and drops what the sizes make trivial:
///
/// - An axis of block 1 leaves every type, and its loops become loops over scalars. A dot whose m,
///   n or k is such an axis becomes a multiplication and a reduction.
/// - A nested loop that runs exactly once is inlined. If its tile is partial, its axis becomes a
///   slice of the true length, so `Axis::block` may shrink; where that could be seen, the loop
///   stays.
///
/// Needs: `Axis::block` set for every axis that has no factors.
/// Leaves: the kernel simplified. Axes that it no longer uses stay in `Kernel::axes`.
void bind_block_sizes(ir::Kernel& kernel);

/// The first of those steps alone. Other block sizes may be open if the kernel has no reshape.
void remove_unit_axes(ir::Kernel& kernel);

}  // namespace deuteron
