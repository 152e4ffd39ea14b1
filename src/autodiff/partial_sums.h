// Sums over the root's iterations: each chunk of them leaves a part, and a second kernel adds
// those.
#pragma once

#include <optional>
#include <vector>

#include "autodiff/reorder_loops.h"

namespace deuteron::autodiff {

/// How many chunks the summed ranges of `nest` are worth, given all the kernel's contributions.
int64_t chunk_count(const BoundKernel& bound, const Nest& nest, int processor_count);

/// Makes the contributions that are summed over the root's first range alone, a constant one of
/// scalars, stores of parts. Gives the kernel that has those contributions now, if there were any.
std::optional<BoundKernel> add_parts_later(BoundKernel& bound, std::vector<Scratch>& scratch);

}  // namespace deuteron::autodiff
