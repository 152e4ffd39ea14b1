// The interpreter as a back end, for tensors on the CPU or on a GPU.
#pragma once

#include <memory>

#include "runtime/backend.h"
#include "runtime/executable.h"

namespace deuteron {

/// Every axis of `kernel` has its block. With `backend.gpu`, a launch waits for its stream, runs on
/// copies of the tensors, which overlap as they do, and copies back those that have changed.
std::unique_ptr<Executable> interpreted_kernel(std::shared_ptr<const ir::Kernel> kernel,
                                               const Backend& backend);

}  // namespace deuteron
