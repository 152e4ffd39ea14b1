// The addresses that a launch may touch: its tensors' elements, and not the gaps between them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cuda/emulator/emulator.h"

namespace deuteron::cuda::emulator {

class GlobalMemory {
 public:
  GlobalMemory(const std::vector<TensorShape>& tensors, const ir::Arguments& arguments);

  /// Throws unless one tensor holds all the bytes. `verb` is "reads" or "writes".
  void check(const void* address, uint64_t bytes, const char* verb) const;

 private:
  struct Dimension {
    uint64_t stride_bytes;
    uint64_t size;
  };

  /// Runs of `run_bytes`, repeated along `outer`, whose strides fall.
  struct Region {
    std::string name;
    uint64_t begin = 0;
    uint64_t span_bytes = 0;
    uint64_t run_bytes = 0;
    std::vector<Dimension> outer;

    bool holds(uint64_t address, uint64_t bytes) const;
  };

  static Region region_of(const TensorShape& tensor, const void* address,
                          const ir::Arguments& arguments);

  std::vector<Region> regions_;
};

}  // namespace deuteron::cuda::emulator
