// The masked lanes that outlive a partial tile, in a carry that has the loop's own axis.
#pragma once

#include <optional>

#include "ir/rewrite.h"

namespace deuteron {

/// The loop over `axis` around `op`, if it carries a tile with that axis and may have masked lanes.
std::optional<ir::Range> range_with_visible_mask(const ir::Axis* axis, const ir::Op* op,
                                                 const ir::Uses& uses);

/// The dimensions of `tile`, an operand or a result of `op`, along which `op` skips masked lanes.
/// Along the others it computes them like any other: so does an extract, where it leaves each lane
/// in its place.
ir::Ints skipped_dims(const ir::Op* op, const ir::Value* tile);

/// Whether each lane of the range's axis is valid.
ir::Value* lane_mask(ir::Builder& builder, const ir::Range& range);

/// Makes the lanes that a scan, a sort or an extract skips 0, where a carry could show them:
///
///   for k carry acc[k]: acc + scan(x)  =>  acc + select(iota < stop - position, scan(x), 0)
///
/// Back ends leave anything there.
void zero_skipped_lanes(ir::Kernel& kernel);

}  // namespace deuteron
