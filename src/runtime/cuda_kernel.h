// A CUDA program, compiled and loaded on one GPU.
#pragma once

#include <memory>

#include "cuda/program.h"

namespace deuteron {

class CudaKernel {
 public:
  /// `program` was generated for `cuda_device(device).target`.
  CudaKernel(cuda::Program program, int device);
  ~CudaKernel();
  CudaKernel(const CudaKernel&) = delete;
  CudaKernel& operator=(const CudaKernel&) = delete;

  /// Queues the kernel on `stream`, a `CUstream` of the device, and leaves the thread's current
  /// device as it was. Safe from several threads, and while the stream is captured into a graph.
  void launch(const ir::Arguments& arguments, void* stream) const;

 private:
  class Loaded;
  std::unique_ptr<Loaded> loaded_;
};

}  // namespace deuteron
