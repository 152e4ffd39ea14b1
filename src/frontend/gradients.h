// What `detach`, `torch.no_grad` and PyTorch's conventions say of gradients. All of it is spelt in
// `straight_through` ops, so none of it changes the code that runs.
#pragma once

#include <functional>

#include "frontend/arithmetic.h"

namespace deuteron::frontend {

/// Of a device tensor, or a host tensor.
Value detach(Context& context, const Value& x);

/// `value`, with the gradient of `like`. It stays as it is unless it is a tensor of floats.
Term with_gradient_of(const Term& value, const std::function<Term()>& like);

/// `value`, whose derivative with respect to `x` is `slope`.
Term with_slope(const Term& value, const Term& x, const Term& slope);

/// What an operator gives. Under `torch.no_grad()` it is detached, unless it is one of `operands`.
Value computed_from(Context& context, const Values& operands,
                    const std::function<Value()>& compute);

/// The new value of a tensor that is changed in place. Under `torch.no_grad()` it keeps its
/// gradient.
Value changed_in_place(Context& context, const Value& result, const Value& old);

/// `loaded`, which was read from `tensor`.
ir::Value* read_through(Device& device, const HostTensor& tensor, ir::Value* loaded);

/// `value`, which is about to be written to `tensor`. `old` gives what it replaces.
ir::Value* written_through(Device& device, const HostTensor& tensor, ir::Value* value,
                           const std::function<ir::Value*()>& old);

}  // namespace deuteron::frontend
