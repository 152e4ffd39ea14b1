// The choices under which a kernel is lowered to CUDA, and their ranking.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "ir/ir.h"
#include "schedule/config.h"
#include "schedule/gpu.h"

namespace deuteron {

struct CudaSchedule {
  /// The slices that become loops, by their place in `Kernel::axes`. Each appends an axis.
  std::vector<int> tiled_slices;
  /// A slice of run-time length that stays on chip up to the last of `capacities`, or -1.
  int versioned_slice = -1;
  std::vector<int64_t> capacities;
  /// The block size of each axis, the appended ones included.
  std::vector<int64_t> blocks;

  int threads = 128;         // That hold tiles. Producers come on top.
  int cluster = 1;           // Blocks that share the longest axis, or with tensor cores a loop.
  int resident = 1;          // Blocks that should fit on an SM, which caps registers.
  int prefetch = 0;          // Iterations by which the loads of a loop without dots run ahead.
  bool early_start = false;  // The launch overlaps the end of the kernel before it.
  bool evict_first = true;   // What is read only once is the first to leave the L2 cache.
  bool single_trip = false;  // Loops that read the same rows keep them, where one tile holds all.

  bool tensor_cores = false;
  bool wgmma = false;       // Else they are driven by `mma.sync`.
  bool transposed = false;  // The tensor cores take the right operand as their left one.
  bool tma = true;          // Rings and TMA stores, as far as the GPU has them.
  bool producers = true;    // Else the threads that hold tiles start TMA too.
  int max_stages = 6;       // Of a ring; shared memory may allow fewer.
  bool overlap = true;      // Let a loop's last dot run on into the next iteration.
  bool ping_pong = true;    // Warpgroups take turns to start overlapped dots.
  bool multicast = false;   // Pairs of blocks fetch the tiles that they have in common once.
  bool persistent = false;
  bool flattened = false;  // The `independent_loops` give items too. It implies `persistent`.
  int l2_group = 1;        // Rows of the grid that are walked together, a column at a time.

  double estimate_us = 0;
  bool is_brief = false;  // Two chained dots run once for each of few items: producers cannot pay.

  bool splits_loop() const { return tensor_cores && cluster > 1; }

  int warpgroups() const { return threads / cuda::kWarpgroupThreads; }

  /// With tensor cores, the registers that a thread starts with.
  int first_registers() const {
    return cuda::starting_registers(producers ? warpgroups() : warpgroups() - 1, resident);
  }

  /// With `wgmma`, the registers that a thread has for its tiles.
  int tile_registers() const {
    return producers ? cuda::consumer_registers(warpgroups(), resident)
                     : std::min(first_registers(), cuda::kMostThreadRegisters);
  }
};

/// Schedules for a kernel whose block sizes are still symbolic, the likeliest to be fast first.
/// Those that agree with more of the config's hints come before all others. Lowering may still
/// find that one does not fit. docs/cuda.md lists the hints.
std::vector<CudaSchedule> rank_cuda_schedules(const ir::Kernel& kernel, const cuda::Target& target,
                                              const Config& config);

}  // namespace deuteron
