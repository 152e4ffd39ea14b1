// Runs a CUDA program on the host, on CPU memory, and checks it as it goes: see docs/emulation.md.
#pragma once

#include <string>
#include <vector>

#include "cuda/program.h"

namespace deuteron::cuda {

/// Where a tensor's elements lie. Global accesses are checked against these.
struct TensorShape {
  std::string name;
  ir::DType dtype = ir::DType::F32;
  std::vector<HostInt> sizes;
  std::vector<HostInt> strides;  // In elements.
  bool is_address_space = false;
};

/// Of each of `kernel.tensors`.
std::vector<TensorShape> tensor_shapes(const ir::Kernel& kernel);

class EmulatedKernel {
 public:
  /// Builds `program.source` with the system compiler.
  EmulatedKernel(Program program, std::vector<TensorShape> tensors);

  /// Runs the whole grid before it returns. Throws `OutOfBounds`, `Deadlock` or `Launch` at the
  /// first fault. Safe from several threads.
  void launch(const ir::Arguments& arguments) const;

 private:
  Program program_;
  std::vector<TensorShape> tensors_;
  void (*entry_)(void** parameters) = nullptr;
  int registers_ = 0;  // Of each thread, as the launch bounds allow.
};

}  // namespace deuteron::cuda
