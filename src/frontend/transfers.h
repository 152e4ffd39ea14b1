// The fills and copies of host code, compiled as kernels like any other.
#pragma once

#include "frontend/context.h"

namespace deuteron::frontend {

/// Sets `target` to a host scalar, or to a host tensor that broadcasts to it.
void transfer(Context& context, const HostTensor& target, const Value& source);

/// A new tensor with the elements of `x`.
HostTensor copy_of(Context& context, const HostTensor& x, DType dtype, std::vector<Expr> strides);

/// `viewed`, a view of `x`, where `is_possible` holds. Elsewhere a contiguous copy with its sizes.
HostTensor view_or_copy(Context& context, const HostTensor& x, const HostTensor& viewed,
                        const Expr& is_possible);

}  // namespace deuteron::frontend
