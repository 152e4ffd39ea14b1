// What an emulated kernel asks of the library. Both are compiled from this text, which therefore
// includes nothing. Names and meanings are those of cuda/prelude.cuh.
#pragma once

namespace deuteron::cuda::emulator {

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

enum class Operands { f16, bf16, tf32, e4m3, e5m2, s8 };

struct Wgmma {
  void* d;
  const u32* a_registers;  // Null when `a` describes the operand.
  u64 a;
  u64 b;
  int n;
  Operands type;
  bool transpose_a;
  bool transpose_b;
  bool add;
};

struct Calls {
  int (*thread_index)();
  int (*block_index)();
  int (*block_count)();
  float (*widen_f16)(u16 bits);
  u32 (*pack)(bool is_bf16, float low, float high);
  u16 (*pack_fp8)(bool is_e5m2, float low, float high);
  float (*widen_e4m3)(u16 bits);

  void (*check_update)(const void* address, u32 bytes);
  void (*global_load)(void* to, const void* address, u32 bytes);
  void (*global_store)(void* address, const void* from, u32 bytes);
  u32 (*shared_base)();
  void (*shared_load)(void* to, u32 address, u32 bytes);
  void (*shared_store)(u32 address, const void* from, u32 bytes);
  void (*store_matrices)(u32 address, const u32* words);

  u64 (*shuffle)(u64 bits, int source_lane);
  void (*sync_warp)();
  void (*named_barrier)(u32 id, u32 threads, bool wait);
  void (*cluster_arrive)();
  void (*cluster_wait)();
  void (*set_registers)(int count, bool grow);

  u32 (*remote_address)(u32 address, u32 rank);
  void (*barrier_init)(u32 barrier, u32 count);
  void (*barrier_arrive)(u32 barrier, u32 expected_bytes);
  void (*barrier_wait)(u32 barrier, u32 parity);
  void (*send_word)(u32 address, u32 word, u32 barrier, u32 rank);

  void (*fence_async_proxy)();
  void (*tma_load)(u32 to, const void* map, u32 barrier, const int* at, int rank);
  void (*tma_store)(const void* map, u32 from, const int* at, int rank, bool adds);
  void (*tma_store_commit)();
  void (*tma_store_wait)(int pending);

  void (*load_matrices)(u32* words, u32 address, bool transposed);
  void (*mma)(Operands type, void* d, const u32* a, const u32* b);
  void (*wgmma)(const Wgmma& operands);
  void (*wgmma_fence)();
  void (*wgmma_commit)();
  void (*wgmma_wait)(int pending);
};

}  // namespace deuteron::cuda::emulator
