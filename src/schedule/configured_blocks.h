// Between `Config::block_sizes` and a kernel's axes.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/ir.h"
#include "schedule/config.h"

namespace deuteron {

/// Gives the axes the blocks that `config` names, each raised to its `min_block`. The result is the
/// axes that are left for a schedule to pick.
std::vector<ir::Axis*> apply_block_sizes(ir::Kernel& kernel, const Config& config);

/// The kernel's blocks as `Config::block_sizes`, with 0 for the axes that it does not have. Ask
/// before `bind_block_sizes`, which may shrink them.
std::vector<int64_t> block_sizes_of(const ir::Kernel& kernel);

/// `config` with a block size for `axis`, if it could have one and has none.
Config with_block(Config config, const ir::Axis* axis, int64_t block);

}  // namespace deuteron
