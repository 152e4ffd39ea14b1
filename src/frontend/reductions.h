// Reductions and matrix products of device tensors.
#pragma once

#include <optional>
#include <vector>

#include "frontend/context.h"

namespace deuteron::frontend {

/// A tensor of `shape` in the index dtype, whose elements are their own lanes along `dim`.
Tensor lanes_along(Device& device, const Shape& shape, int dim);

/// Combines the valid lanes of `dims` with Add, Mul, Max or Min, and leaves those dimensions with
/// the size 1. `x` is neither bool nor a narrow float.
Tensor reduce(Device& device, OpKind combiner, Tensor x, const std::vector<int>& dims);

/// The dtype that the operands of a matrix product are promoted to.
DType product_type(const Tensor& a, const Tensor& b);

/// The dtype that products of `a` and `b` accumulate in.
DType accumulator_type(Context& context, const Tensor& a, const Tensor& b);

/// `acc + a @ b` in the accumulator type. Leading dimensions broadcast.
Tensor dot(Context& context, Tensor a, Tensor b, const std::optional<Tensor>& acc = std::nullopt);

/// `a @ b` of matrices or vectors, in the accumulator type.
Tensor wide_matmul(Context& context, const Tensor& a, const Tensor& b);

/// PyTorch's `matmul`, which rounds to the operands' dtype.
Tensor matmul(Context& context, const Tensor& a, const Tensor& b);

}  // namespace deuteron::frontend
