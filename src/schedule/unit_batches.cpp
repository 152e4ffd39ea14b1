#include "schedule/unit_batches.h"

#include "ir/rewrite.h"
#include "passes/bind_block_sizes.h"
#include "schedule/configured_blocks.h"

namespace deuteron {

using namespace ir;

namespace {

bool gets_one_lane(const Axis* axis, const Config& config) {
  if (axis->block != 0 || axis->min_block > 1) return axis->block == 1;
  return axis->tunable < 0 || with_block(config, axis, 1).block_sizes[axis->tunable] == 1;
}

}  // namespace

void drop_unit_batches(Kernel& kernel, const Config& config) {
  // The two sides of a reshape must keep the same factors until all blocks are bound.
  if (!ops_of_kind(kernel.root, OpKind::Reshape).empty()) return;
  bool has_unit = false;
  for (const Op* dot : ops_of_kind(kernel.root, OpKind::Dot)) {
    const Type& type = dot->result()->type;
    if (type.rank() < 3 || !gets_one_lane(type.axes[0], config)) continue;
    type.axes[0]->block = 1;
    has_unit = true;
  }
  if (has_unit) remove_unit_axes(kernel);
}

}  // namespace deuteron
