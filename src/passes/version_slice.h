#pragma once

#include "ir/ir.h"

namespace deuteron {

/// `tile_slice` for a slice of run-time length, but a row that is short enough stays whole:
///
///   body(slice)  =>  if length <= 256: body(256 lanes)
///                    elif length <= 512: body(512 lanes)
///                    else: loops over tiles of the slice
///
/// `capacities` rise. The axis of the loops is appended first, with the last of them as its block.
/// Needs: that `tile_slice` succeeds, and that the slice is no factor of another axis.
void version_slice(ir::Kernel& kernel, ir::Axis* slice, const ir::Ints& capacities);

}  // namespace deuteron
