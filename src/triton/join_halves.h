#pragma once

#include "ir/ir.h"

namespace deuteron::triton {

/// Triton kernels store a product by halves to save shared memory, of which a store here needs next
/// to none, while splitting the tile needs much. This makes one store of two that follow each
/// other:
///
///   left, right = split(x); store(p, f(left)); store(p + half, f(right))  =>  store(p, f(x))
void join_halves(ir::Kernel& kernel);

}  // namespace deuteron::triton
