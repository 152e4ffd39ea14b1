// A program's launch recipe with the arguments filled in, the same for a GPU and for the emulator.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "cuda/program.h"

namespace deuteron::cuda {

/// `Program::block_count`; throws `Launch` if one grid cannot hold so many.
uint32_t checked_block_count(const Program& program, const ir::Arguments& arguments);

/// What a tensor map says, in the driver's units.
struct TensorMapValues {
  static constexpr int kMaxRank = 5;

  void* address = nullptr;
  int element_bytes = 0;
  int rank = 0;
  std::array<uint64_t, kMaxRank> sizes{};
  std::array<uint64_t, kMaxRank> stride_bytes{};
  std::array<uint32_t, kMaxRank> box{};

  /// The driver cannot describe a tensor without elements, so a kernel must not use such a map.
  bool is_empty() const;
  bool operator==(const TensorMapValues&) const = default;
};

/// Throws `Launch` for what the driver would refuse, unless the map is empty.
TensorMapValues tensor_map_values(const Program& program, const TensorMapSpec& spec,
                                  const ir::Arguments& arguments);

/// The bytes of a kernel's `TensorMap` parameter.
struct alignas(128) TensorMapBytes {
  uint64_t words[16];
};

/// The entry point's parameters, in the form that `cuLaunchKernel` takes. Reuse saves allocations.
class Parameters {
 public:
  /// Sets the tensors and the scalars, and makes room for the tensor maps.
  void assign(const Program& program, const ir::Arguments& arguments);

  TensorMapBytes& tensor_map(size_t index) { return tensor_maps_[index]; }
  void** addresses() { return addresses_.data(); }

 private:
  std::vector<uint64_t> words_;
  std::vector<TensorMapBytes> tensor_maps_;
  std::vector<void*> addresses_;
};

}  // namespace deuteron::cuda
