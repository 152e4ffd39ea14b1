// The block size of a loop over `t.begin, t.end` is at most that of `t`.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/plan.h"

namespace deuteron {

/// Lowers the entries of `block_sizes` that exceed the tile which their loop divides. The entries
/// are those of `Config::block_sizes`, so 0 is unknown. A registered block size is left alone, as
/// other loops and host code share it.
///
/// Says whether the program can observe a change.
bool clamp_nested_blocks(const plan::Plan& plan, const ir::Kernel& kernel,
                         std::vector<int64_t>& block_sizes);

}  // namespace deuteron
