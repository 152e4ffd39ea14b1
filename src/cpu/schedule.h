// Block sizes for a CPU.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/program.h"
#include "ir/ir.h"

namespace deuteron::cpu {

struct Schedule {
  std::vector<int64_t> block_sizes;  // As `Program::block_sizes`.
  int64_t grain = 1;                 // The fewest iterations of the root that are worth a thread.
  double estimate_us = 0;
};

/// Turns very long slices into loops, and gives every axis without factors a block: the config's,
/// or else the power of two that a model of vectors, caches and threads finds fastest.
Schedule schedule(ir::Kernel& kernel, const Target& target, const Config& config);

/// How a dot keeps a piece of its result in registers.
struct RegisterBlock {
  int lanes = 0;  // Of a vector.
  int rows = 0;
  int vectors = 0;  // In each row.

  int64_t columns() const { return int64_t{vectors} * lanes; }

  /// For a whole dot, with the rows and columns that it computes in vain.
  double cycles(int64_t m, int64_t n, int64_t k) const;
};

/// The fastest for a result of `m` by `n`. It has at most `m` rows.
RegisterBlock pick_register_block(const Target& target, ir::DType dtype, int64_t m, int64_t n);

}  // namespace deuteron::cpu
