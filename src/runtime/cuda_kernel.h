// A CUDA program, compiled and loaded on one GPU.
#pragma once

#include <memory>

#include "cuda/program.h"

namespace deuteron {

/// The `CUtensorMapDataType` of a tensor map.
int tensor_map_dtype(ir::DType dtype);

class CudaKernel {
 public:
  /// `program` was generated for `cuda_device(device).target`.
  CudaKernel(const cuda::Program& program, int device);
  /// `cubin` is what NVRTC made of it.
  CudaKernel(const cuda::Program& program, int device, const std::string& cubin);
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
