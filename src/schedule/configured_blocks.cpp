#include "schedule/configured_blocks.h"

#include <algorithm>

namespace deuteron {

std::vector<ir::Axis*> apply_block_sizes(ir::Kernel& kernel, const Config& config) {
  std::vector<ir::Axis*> open;
  for (ir::Axis* axis : kernel.axes) {
    if (axis->block != 0 || !axis->factors.empty()) continue;
    const bool listed = axis->tunable >= 0 && axis->tunable < std::ssize(config.block_sizes);
    const int64_t asked = listed ? config.block_sizes[axis->tunable] : 0;
    if (asked < 0) {
      throw Error(Code::Config, kernel.loc, fmt("the block size of {} is {}", axis->name, asked))
          .help("give a positive size, or 0 to have one picked");
    }
    if (asked == 0) {
      open.push_back(axis);
    } else {
      axis->block = std::max(asked, axis->min_block);
    }
  }
  return open;
}

Config with_block(Config config, const ir::Axis* axis, int64_t block) {
  if (axis->tunable < 0) return config;
  std::vector<int64_t>& sizes = config.block_sizes;
  sizes.resize(std::max<size_t>(sizes.size(), axis->tunable + 1));
  if (sizes[axis->tunable] == 0) sizes[axis->tunable] = block;
  return config;
}

std::vector<int64_t> block_sizes_of(const ir::Kernel& kernel) {
  std::vector<int64_t> sizes;
  for (const ir::Axis* axis : kernel.axes) {
    if (axis->tunable < 0) continue;
    sizes.resize(std::max<size_t>(sizes.size(), axis->tunable + 1));
    sizes[axis->tunable] = axis->block;
  }
  return sizes;
}

}  // namespace deuteron
