// Copies between the host and a GPU.
#pragma once

#include <cstddef>

#include "runtime/device.h"

namespace deuteron {

/// Each takes its turn on `stream`, a `CUstream`, and waits until it is done.
void copy_from_gpu(void* to, const void* from, size_t bytes, int gpu, void* stream);
void copy_to_gpu(void* to, const void* from, size_t bytes, int gpu, void* stream);

/// As `copy_from_gpu`, but from the CPU too.
void copy_from(Device device, void* to, const void* from, size_t bytes, void* stream);

}  // namespace deuteron
