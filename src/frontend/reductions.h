// Reductions and matrix products of device tensors.
#pragma once

#include <optional>
#include <vector>

#include "frontend/context.h"

namespace deuteron::frontend {

/// Combines the valid lanes of `dims` with Add, Mul, Max or Min, and leaves those dimensions with
/// the size 1. `x` is neither bool nor a narrow float.
Tensor reduce(Device& device, OpKind combiner, Tensor x, const std::vector<int>& dims);

/// The dtype that products of `a` and `b` accumulate in.
DType accumulator_type(Context& context, const Tensor& a, const Tensor& b);

/// `acc + a @ b` in the accumulator type. Leading dimensions broadcast.
Tensor dot(Context& context, Tensor a, Tensor b, const std::optional<Tensor>& acc = std::nullopt);

/// PyTorch's `matmul`, which rounds to the operands' dtype.
Tensor matmul(Context& context, const Tensor& a, const Tensor& b);

}  // namespace deuteron::frontend
