// A CPU program, built by the system compiler and ready to run.
#pragma once

#include <cstdint>

#include "cpu/program.h"
#include "ir/ir.h"

namespace deuteron::cpu {

/// The bytes of what `LoadedKernel` would build.
std::string build_library(const Program& program);

class LoadedKernel {
 public:
  /// Builds with OpenMP, or for one thread if the compiler has none. Throws `Toolchain`.
  explicit LoadedKernel(const Program& program);
  /// `library` is what `build_library` gave.
  LoadedKernel(const Program& program, std::string_view library);

  /// Returns when the work is done. Any number of threads may launch at once.
  void launch(const ir::Arguments& arguments) const;

 private:
  /// A scalar is an int64, or a double's bits. The result is 0, or the size in bytes of the scratch
  /// memory that could not be had.
  using Entry = int64_t(void* const* tensors, const int64_t* scalars);

  Entry* entry_;
};

}  // namespace deuteron::cpu
