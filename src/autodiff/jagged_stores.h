// Spares the gradient of a jagged batch its zero fill and its atomics.
#pragma once

#include <optional>
#include <vector>

#include "autodiff/contributions.h"

namespace deuteron::autodiff {

/// For a contribution that would cover its tensor if the loaded bounds of one loop, over the
/// iterations of one range of the root, followed each other from 0 to the end of a dimension.
///
/// Gives a kernel that finds out whether they do, and fills the tensor with zeros if not. The
/// contribution becomes a store in the first case.
std::optional<BoundKernel> store_if_ranges_tile(BoundKernel& bound, std::vector<Scratch>& scratch,
                                                const Reach& reach, int processor_count);

}  // namespace deuteron::autodiff
