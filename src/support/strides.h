// What strides say of a tensor's elements.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace deuteron {

/// The dimensions by falling stride.
std::vector<int64_t> slowest_first(std::span<const int64_t> strides);

/// False only if no two indices within `sizes` have the same offset.
bool strides_may_overlap(std::span<const int64_t> sizes, std::span<const int64_t> strides);

}  // namespace deuteron
