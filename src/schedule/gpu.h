// What scheduling and lowering know of NVIDIA GPUs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "ir/ir.h"

namespace deuteron::cuda {

/// The defaults describe an H100.
struct Target {
  int capability = 90;  // 10 * major + minor.
  int sm_count = 132;
  int64_t smem_bytes = 232448;  // The most that one block may ask for.

  /// NVRTC's name for it: "sm_90a", "sm_80".
  std::string arch() const { return fmt("sm_{}{}", capability, capability == 90 ? "a" : ""); }
};

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kVectorBytes = 16;
inline constexpr int kRegistersPerSm = 65536;
inline constexpr int kMostThreadRegisters = 255;
inline constexpr int kLeastProducerRegisters = 24;

/// `wgmma` multiplies 64 x 16 by 16 x N.
inline constexpr int kWgmmaRows = 64;
inline constexpr int kWgmmaDepth = 16;
inline constexpr int kWgmmaMaxColumns = 256;

/// With a producer warpgroup beside `consumers` others, all threads start with this many registers.
constexpr int starting_registers(int consumers) {
  return kRegistersPerSm / kWarpgroupThreads / (consumers + 1) / 8 * 8;
}

/// What consumers have once the producers have handed over all that they can spare.
constexpr int consumer_registers(int consumers) {
  const int pool = starting_registers(consumers) * (consumers + 1) - kLeastProducerRegisters;
  return std::min(pool / consumers / 8 * 8, kMostThreadRegisters);
}

/// Whether an op works along a dimension by exchanging lanes, which must lie in one block.
constexpr bool is_butterfly(ir::OpKind kind) {
  return is_combination(kind) || kind == ir::OpKind::Sort;
}

/// Whether `wgmma` takes a dot's operand types, once 8-bit floats are widened.
inline bool has_wgmma_types(const ir::Op* dot) {
  return is_narrow_float(dot->operands[0]->dtype());
}

}  // namespace deuteron::cuda
