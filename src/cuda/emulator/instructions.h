// The library's side of `Calls`, a file for each family of instructions.
#pragma once

#include <cstddef>
#include <vector>

#include "cuda/emulator/prelude_calls.h"

namespace deuteron::cuda::emulator {

void add_thread_instructions(Calls& calls);
void add_barrier_instructions(Calls& calls);
void add_tma_instructions(Calls& calls);
void add_wgmma_instructions(Calls& calls);
void add_mma_instructions(Calls& calls);

/// The value of each 16-bit pattern of f16 or bf16.
const float* narrow_values(bool is_bf16);

struct Block;

/// Starts a copy to `address` of `target`, which counts its bytes on `barrier` there as it lands.
void start_transfer(const char* instruction, Block& target, u32 address, u32 barrier,
                    std::vector<std::byte> bytes);

}  // namespace deuteron::cuda::emulator
