// What scheduling and lowering know of NVIDIA GPUs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "ir/ir.h"
#include "passes/access_facts.h"

namespace deuteron::cuda {

/// The defaults describe an H100.
struct Target {
  int capability = 90;  // 10 * major + minor.
  int sm_count = 132;
  int64_t smem_bytes = 232448;  // The most that one block may ask for.

  /// Whether it has TMA, `wgmma`, clusters and `setmaxnreg`, all as this back end uses them.
  bool is_hopper() const { return capability == 90; }

  /// NVRTC's name for it: "sm_90a", "sm_80".
  std::string arch() const { return fmt("sm_{}{}", capability, capability == 90 ? "a" : ""); }
};

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kVectorBytes = 16;
inline constexpr int kRegistersPerSm = 65536;
inline constexpr int kMostThreadRegisters = 255;
inline constexpr int kLeastProducerRegisters = 24;

inline constexpr int kPairedBlocks = 2;  // That share tiles by multicast.

inline constexpr int kSharedBytesPerBlock = 1024;  // That the driver keeps.

/// `wgmma` multiplies 64 rows by N columns, each 32 bytes deep.
inline constexpr int kWgmmaRows = 64;
inline constexpr int kWgmmaMaxColumns = 256;
inline int wgmma_depth(ir::DType dtype) { return 32 / size_bytes(dtype); }

/// With a producer warpgroup beside `consumers` others, all threads start with this many registers.
constexpr int starting_registers(int consumers, int resident) {
  return kRegistersPerSm / resident / kWarpgroupThreads / (consumers + 1) / 8 * 8;
}

/// What consumers have once the producers have handed over all that they can spare.
constexpr int consumer_registers(int consumers, int resident) {
  const int pool =
      starting_registers(consumers, resident) * (consumers + 1) - kLeastProducerRegisters;
  return std::min(pool / consumers / 8 * 8, kMostThreadRegisters);
}

/// Whether an op works along a dimension by exchanging lanes, which must lie in one block.
constexpr bool is_butterfly(ir::OpKind kind) {
  return is_combination(kind) || kind == ir::OpKind::Sort;
}

/// Whether `wgmma` takes a dot's operand types.
inline bool has_wgmma_types(const ir::Op* dot) {
  const ir::DType dtype = dot->operands[0]->dtype();
  return is_narrow_float(dtype) || dtype == ir::DType::I8 ||
         (dtype == ir::DType::F32 && dot->get<std::string>("precision") == "tf32");
}

/// Whether a dot's products are summed apart and then added to the accumulator in f32, since the
/// tensor cores keep only some 14 bits of a sum of 8-bit floats.
inline bool is_promoted(const ir::Kernel& kernel, const ir::Op* dot) {
  return is_fp8(dot->operands[0]->dtype()) && !kernel.fast_math &&
         dot->get<std::string>("precision") != "fast";
}

/// A dot's operand with any transposes peeled off, and the place of k in it.
struct DotSource {
  ir::Value* value;
  int k;
  bool is_masked = false;  // A select of zeros was peeled off too. It folds away if tiles are full.

  DotSource(const ir::Op* dot, int operand)
      : value(dot->operands[operand]), k(value->type.rank() - 1 - operand) {
    if (value->is(ir::OpKind::Select) && value->def->operands[2]->as_float() == 0.0 &&
        value->def->operands[1]->is(ir::OpKind::Load)) {
      value = value->def->operands[1];
      is_masked = true;
    }
    while (value->is(ir::OpKind::Broadcast) &&
           value->def->operands[0]->type.rank() == value->type.rank()) {
      const auto& dims = value->def->get<ir::Ints>("dims");
      k = static_cast<int>(std::ranges::find(dims, k) - dims.begin());
      value = value->def->operands[0];
    }
  }

  /// Whether it is a load that `wgmma` can read as it lies in memory: only 16-bit floats may lie
  /// across k.
  bool is_direct() const {
    return value->is(ir::OpKind::Load) &&
           (is_half(value->dtype()) || contiguous_dim({value->def}) == k);
  }
};

}  // namespace deuteron::cuda
