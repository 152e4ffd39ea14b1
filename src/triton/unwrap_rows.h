#pragma once

#include "ir/ir.h"

namespace deuteron::triton {

/// Triton kernels keep their last tile inside a matrix by `rows % m`. Where the lanes that wrap
/// round are never stored, this masks their loads instead:
///
///   store(f(load(rows % m)), if rows < m)  =>  store(f(load(rows, if rows < m)), if rows < m)
///
/// Where a tile wraps as a whole, only its start does: `(start + i) % m  =>  start % m + i`.
void unwrap_rows(ir::Kernel& kernel);

}  // namespace deuteron::triton
