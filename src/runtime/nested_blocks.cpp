#include "runtime/nested_blocks.h"

#include <unordered_map>

#include "ir/rewrite.h"
#include "ir/views.h"
#include "support/math.h"

namespace deuteron {
namespace {

int64_t block_of(const ir::Axis* axis, const std::vector<int64_t>& block_sizes) {
  return axis->tunable >= 0 ? block_sizes[axis->tunable] : axis->block;
}

}  // namespace

bool clamp_nested_blocks(const plan::Plan& plan, const ir::Kernel& kernel,
                         std::vector<int64_t>& block_sizes) {
  bool is_observable = false;
  std::unordered_map<const ir::Value*, ir::Range> tiles;  // By position.
  ir::walk(kernel.root, [&](const ir::Op* op) {
    if (op->kind != ir::OpKind::Parallel && op->kind != ir::OpKind::For) return;
    for (const ir::Range& range : ir::ranges(op)) {
      if (range.axis == nullptr) continue;
      tiles.emplace(range.position, range);
      const auto outer = tiles.find(range.begin);
      const int tunable = range.axis->tunable;
      if (outer == tiles.end() || outer->second.stop != range.end) continue;
      if (tunable < 0 || plan.tunables[tunable].slot >= 0) continue;
      const int64_t most = block_of(outer->second.axis, block_sizes);
      if (most <= 0 || block_sizes[tunable] <= next_power_of_two(most)) continue;
      block_sizes[tunable] = next_power_of_two(most);
      is_observable |= range.axis->observable;
    }
  });
  return is_observable;
}

}  // namespace deuteron
