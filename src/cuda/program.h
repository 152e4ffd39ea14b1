// The CUDA back end's interface: tile IR in, source text and a launch recipe out.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ir/ir.h"
#include "schedule/cuda_schedule.h"

namespace deuteron::cuda {

/// A number that the host knows at launch: `Arguments::scalars[scalar]`, or `constant`.
struct HostInt {
  int64_t constant = 0;
  int scalar = -1;

  int64_t value(const ir::Arguments& arguments) const {
    return scalar < 0 ? constant : std::get<int64_t>(arguments.scalars[scalar]);
  }
};

/// Of a constant or a scalar parameter.
HostInt host_int(const ir::Kernel& kernel, const ir::Value* value);

/// A tiled TMA descriptor under the 128-byte swizzle, with zeros out of bounds. It has 2 to 5
/// dimensions, contiguous one first.
struct TensorMapSpec {
  int tensor = 0;  // In `Arguments::tensors`.
  ir::DType dtype = ir::DType::F16;
  std::vector<HostInt> sizes;
  std::vector<HostInt> strides;  // In elements; the first is 1.
  std::vector<int> box;
};

struct GridRange {
  HostInt begin;
  HostInt end;
  int64_t stride = 1;
};

/// The entry point takes a pointer for each of the kernel's tensors, then each of its scalars by
/// value in its own dtype, then a `TensorMap` for each of `tensor_maps`.
struct Program {
  std::string entry;
  std::string source;        // The kernel. It builds after the device's prelude or the emulator's.
  std::string instructions;  // Generated additions to the device's prelude.
  std::vector<ir::DType> scalar_dtypes;
  std::vector<TensorMapSpec> tensor_maps;
  bool may_spin = false;        // It has an endless loop.
  bool starts_early = false;    // It waits by itself for the kernels before it in the stream.
  std::optional<Loc> assembly;  // Where the user's own PTX stands, if there is any.

  std::vector<GridRange> grid;
  int64_t max_clusters = 0;  // When positive, the kernel is persistent and needs no more.
  bool fills_grid = false;   // It has that many whenever `grid` is not empty.
  int cluster = 1;           // Blocks in a cluster; the source declares it too.
  int threads = 0;
  int64_t local_bytes = 0;  // Of each thread, for tiles that are too large to be registers.
  int64_t smem_bytes = 0;   // All dynamic.

  /// As `Config::block_sizes`, with 0 for the axes that this kernel does not have.
  std::vector<int64_t> block_sizes;
  CudaSchedule schedule;

  /// The blocks of the one-dimensional grid; 0 means that there is nothing to launch.
  int64_t block_count(const ir::Arguments& arguments) const;

  /// What NVRTC compiles: the prelude, `instructions` and `source`.
  std::string device_source() const;
};

/// Schedules, lowers and emits a kernel that has been through `optimize`.
Program generate(const ir::Kernel& kernel, const Target& target, const Config& config);

/// The schedules that `generate` would try, as configs, but for those that the cost model takes to
/// be several times as slow as the best; then the `unranked_kinds`.
std::vector<Config> likely_configs(const ir::Kernel& kernel, const Target& target,
                                   const Config& config);

}  // namespace deuteron::cuda
