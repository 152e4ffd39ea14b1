// Copies between the host and a GPU.
#pragma once

#include <cstddef>

#include "runtime/device.h"

namespace deuteron {

/// Each takes its turn on `stream`, a `CUstream`, and waits until it is done.
void copy_from_gpu(void* to, const void* from, size_t bytes, int gpu, void* stream);
void copy_to_gpu(void* to, const void* from, size_t bytes, int gpu, void* stream);

/// The same, but for the CPU too.
void copy_from(Device device, void* to, const void* from, size_t bytes, void* stream);
void copy_to(Device device, void* to, const void* from, size_t bytes, void* stream);

/// Whether what is queued on `stream` goes into a graph, so that the host cannot wait for it.
bool is_capturing(int gpu, void* stream);

}  // namespace deuteron
