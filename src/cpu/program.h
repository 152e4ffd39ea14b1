// The CPU back end's interface: tile IR in, C++ text out.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ir/ir.h"
#include "schedule/config.h"

namespace deuteron::cpu {

enum class Isa { Portable, Avx2, Avx512 };

struct Target {
  Isa isa = Isa::Portable;
  int threads = 1;             // For the cost model alone: a launch uses as many as OpenMP has.
  int64_t l1_bytes = 32768;    // Of data, for one core.
  int64_t l2_bytes = 1048576;  // For one core.

  int vector_bytes() const { return isa == Isa::Avx512 ? 64 : isa == Isa::Avx2 ? 32 : 16; }

  /// This machine. DEUTERON_CPU_ISA (avx512, avx2 or portable) may lower its instruction set.
  static Target host();
};

/// `cpu::LoadedKernel` builds and runs one.
struct Program {
  std::string entry;
  std::string source;         // The kernel. It builds after the prelude.
  int64_t scratch_bytes = 0;  // For the tiles of one thread.
  /// For GCC or Clang. They name the instruction set, so a cache key that has them has that too.
  std::vector<std::string> flags;

  /// As `Config::block_sizes`, with 0 for the axes that this kernel does not have.
  std::vector<int64_t> block_sizes;
  double estimate_us = 0;

  /// What the system compiler builds: the prelude and `source`.
  std::string full_source() const;
};

/// Schedules, lowers and emits a kernel that has been through `optimize`.
Program generate(const ir::Kernel& kernel, const Target& target, const Config& config);

}  // namespace deuteron::cpu
