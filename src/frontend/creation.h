// What all the functions that make tensors check.
#pragma once

#include "frontend/context.h"

namespace deuteron::frontend {

/// The most elements of a tensor that device code makes, with each open block size counted as 1.
inline constexpr int64_t kMaxAllocatedLanes = int64_t{1} << 26;

void check_allocation(const Context& context, const Shape& shape);

/// Refuses a `device=` that is neither None nor the kernel's.
void check_device(Context& context, const Value& device);

}  // namespace deuteron::frontend
