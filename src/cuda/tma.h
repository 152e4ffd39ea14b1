// Which accesses TMA can make, and how.
#pragma once

#include <optional>
#include <vector>

#include "cuda/program.h"
#include "ir/views.h"

namespace deuteron::cuda {

/// A tile of one or two dimensions, moved a panel at a time.
struct TmaAccess {
  TensorMapSpec map;  // Its box is one panel wide; the caller sets the rows, `box[1]`.
  std::vector<ir::Value*> coordinates;  // Of the tile's first element, in the map's order.
  int fast_dim;                         // The tile's contiguous dimension.
};

/// Nothing if the access gathers, or is not aligned as TMA needs. A mask of its own is left to the
/// caller.
std::optional<TmaAccess> match_tma(const ir::Kernel& kernel, ir::Access access);

/// Whether the masked lanes of `dim` are just those past the tensor's end, which TMA leaves out
/// by itself. `range` is the loop over the axis, if there is one.
bool ends_with_tensor(ir::Access access, int dim, const std::optional<ir::Range>& range,
                      int64_t lanes);

}  // namespace deuteron::cuda
