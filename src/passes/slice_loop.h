// The step of `tile_slice` that writes one loop over the pieces of a slice.
//
// A *wide* value is one along the slice. Wide values are never kept: their ops leave the kernel and
// serve as a *recipe*, which each *sink* (an op that writes wide values, or makes others from them)
// follows again inside its loop.
#pragma once

#include <vector>

#include "ir/builder.h"

namespace deuteron {

struct SliceLoop {
  ir::Axis* slice = nullptr;
  ir::Axis* tile = nullptr;
  std::vector<ir::Op*> recipe;  // Each op after those that it uses.
  std::vector<ir::Op*> sinks;
  bool is_backward = false;  // The last piece comes first, as a reverse scan needs.
};

/// Appends the loop. The results of the sinks become its own, so their users need not change.
void write_slice_loop(ir::Builder& builder, const SliceLoop& loop);

/// Whether `op` is a scan, a fold, a sort or a reduction of some kind along `axis`.
bool works_along(const ir::Op* op, const ir::Axis* axis);

}  // namespace deuteron
