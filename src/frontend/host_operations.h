// Arithmetic on whole host tensors, as generated kernels, so that the plan needs no Python for it.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "frontend/context.h"

namespace deuteron::frontend {

/// `x.item()`.
Expr item_of(Context& context, const HostTensor& x);

/// Applies `compute`, a pointwise function of device values, to `operands`, among which are host
/// tensors. The result goes to a new tensor, or into the first operand if `is_in_place`. Gives
/// nothing, and leaves the plan as it was, if device code cannot compute it.
std::optional<HostTensor> map_tensors(Context& context, const Values& operands,
                                      const std::function<Value(const Values&)>& compute,
                                      bool is_in_place);

struct HostReduction {
  OpKind combiner = OpKind::Add;
  DType dtype = DType::F32;  // The elements are converted to it, and so is the result.
  bool averages = false;
};

/// The result lacks the dimensions that are marked in `reduced`.
HostTensor reduce_tensor(Context& context, const HostTensor& x, const std::vector<bool>& reduced,
                         const HostReduction& reduction);

/// `cumsum` or `cumprod`.
HostTensor scan_tensor(Context& context, const HostTensor& x, int dim, OpKind combiner,
                       DType dtype);

/// `count` integers from `begin`, `step` apart.
HostTensor count_up(Context& context, const Expr& begin, const Expr& step, const Expr& count,
                    DType dtype);

/// The warning `TensorOperationInWrapper`, for an operation that the plan runs itself.
void warn_of_host_operation(Host& host);

}  // namespace deuteron::frontend
