// Instructions of one thread or one warp: numbers, loads and stores, shuffles, the register count.
#include <cstring>

#include "cuda/emulator/cluster.h"
#include "cuda/emulator/instructions.h"

namespace deuteron::cuda::emulator {
namespace {

ir::DType narrow_dtype(bool is_bf16) { return is_bf16 ? ir::DType::BF16 : ir::DType::F16; }

u32 pack(bool is_bf16, float low, float high) {
  const ir::DType dtype = narrow_dtype(is_bf16);
  return ir::narrow_bits(dtype, low) | u32{ir::narrow_bits(dtype, high)} << 16;
}

void check_global(const void* address, u32 bytes, const char* verb) {
  Cluster::running().grid().memory.check(address, bytes, verb);
  if (!is_aligned(reinterpret_cast<uintptr_t>(address), bytes)) {
    throw Fault{Code::OutOfBounds,
                fmt("{} {} bytes of global memory at a misaligned address", verb, bytes)};
  }
}

void global_load(void* to, const void* address, u32 bytes) {
  check_global(address, bytes, "reads");
  std::memcpy(to, address, bytes);
}

void global_store(void* address, const void* from, u32 bytes) {
  check_global(address, bytes, "writes");
  std::memcpy(address, from, bytes);
}

void shared_load(void* to, u32 address, u32 bytes) {
  const Warp& warp = Cluster::running().warp();
  warp.block->memory.load(to, address, bytes, warp.access("shared_load"));
}

void shared_store(u32 address, const void* from, u32 bytes) {
  const Warp& warp = Cluster::running().warp();
  warp.block->memory.store(address, from, bytes, warp.access("shared_store"));
}

/// Word m of lane 4r + c is elements 2c and 2c + 1 of row r of matrix m.
void store_matrices(u32 address, const u32* words) {
  struct Operands {
    u32 address;
    const u32* words;
  } own{address, words};
  Warp& warp = Cluster::running().warp();
  Cluster::running().as_warp("store_matrices", &own, [&] {
    for (int lane = 0; lane < kLanes; ++lane) {
      u32 row[4];
      for (int c = 0; c < 4; ++c)
        row[c] = warp.operands_of<Operands>(lane % 8 * 4 + c).words[lane / 8];
      warp.block->memory.store(warp.operands_of<Operands>(lane).address, row, sizeof row,
                               warp.access("store_matrices"));
    }
  });
}

u64 shuffle(u64 bits, int source_lane) {
  struct Operands {
    u64 bits;
    int source_lane;
    u64 result;
  } own{bits, source_lane & (kLanes - 1), 0};
  Warp& warp = Cluster::running().warp();
  Cluster::running().as_warp("a shuffle", &own, [&] {
    for (int lane = 0; lane < kLanes; ++lane) {
      auto& operands = warp.operands_of<Operands>(lane);
      operands.result = warp.operands_of<Operands>(operands.source_lane).bits;
    }
  });
  return own.result;
}

/// A warp can grow only by what others of its block have given up, and waits until they have.
void set_registers(int count, bool grow) {
  Cluster& cluster = Cluster::running();
  const char* instruction = grow ? "grow_registers" : "shrink_registers";
  cluster.as_warp(instruction, nullptr, [&] {
    Block& block = cluster.block();
    const int more = count - cluster.warp().registers;
    if (count < 24 || count > 256 || count % 8 != 0 || (grow ? more < 0 : more > 0)) {
      throw Fault{Code::Launch, fmt("cannot use {} to go from {} registers to {}", instruction,
                                    cluster.warp().registers, count)};
    }
    cluster.wait(
        block.register_waiters, [&] { return block.spare_registers >= more; },
        [&] {
          return fmt("for {} more registers, of which {} are spare", more, block.spare_registers);
        });
    block.spare_registers -= more;
    cluster.warp().registers = count;
    wake(block.register_waiters);
  });
}

}  // namespace

const float* narrow_values(bool is_bf16) {
  constexpr u32 kPatterns = 1 << 16;
  static const std::vector<float> values = [] {
    std::vector<float> table(size_t{2} * kPatterns);
    for (u32 i = 0; i < table.size(); ++i)
      table[i] = ir::narrow_value(narrow_dtype(i >= kPatterns), i % kPatterns);
    return table;
  }();
  return &values[is_bf16 ? kPatterns : 0];
}

void add_thread_instructions(Calls& calls) {
  calls.thread_index = [] { return Cluster::running().thread().index; };
  calls.block_index = [] { return Cluster::running().block_index(Cluster::running().block()); };
  calls.block_count = [] { return Cluster::running().grid().blocks; };
  calls.widen_f16 = [](u16 bits) { return narrow_values(false)[bits]; };
  calls.pack = pack;
  calls.pack_fp8 = [](bool is_e5m2, float low, float high) -> u16 {
    const ir::DType dtype = is_e5m2 ? ir::DType::E5M2 : ir::DType::E4M3;
    return ir::narrow_bits(dtype, low) | ir::narrow_bits(dtype, high) << 8;
  };
  calls.widen_e4m3 = [](u16 bits) { return ir::narrow_value(ir::DType::E4M3, bits & 0xFF); };
  calls.check_update = [](const void* address, u32 bytes) {
    check_global(address, bytes, "updates");
  };
  calls.global_load = global_load;
  calls.global_store = global_store;
  calls.shared_base = [] { return Cluster::running().block().memory.base(); };
  calls.shared_load = shared_load;
  calls.shared_store = shared_store;
  calls.store_matrices = store_matrices;
  calls.shuffle = shuffle;
  calls.sync_warp = [] { Cluster::running().as_warp("sync_warp", nullptr, [] {}); };
  calls.set_registers = set_registers;
}

}  // namespace deuteron::cuda::emulator
