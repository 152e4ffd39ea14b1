// The derivatives of ops that touch no memory and have no loop.
#pragma once

#include <functional>
#include <vector>

#include "ir/builder.h"

namespace deuteron::autodiff {

/// What a rule may ask of the sweep. A gradient has its value's axes, and its `sum_dtype`. Its
/// masked lanes hold anything, even NaN, so they must not reach a valid lane, unless they count.
struct Sweep {
  ir::Builder& builder;
  std::function<ir::Value*(ir::Value*)> primal;  // The backward's copy of a forward value.
  std::function<bool(const ir::Value*)> is_active;
  std::function<ir::Value*(const ir::Value*)> gradient;  // Null if it is zero.
  std::function<void(ir::Value*, ir::Value*)> add;       // To the gradient of a forward value.
  /// How many lanes of an axis are valid here, in the index dtype; null if it has no mask.
  std::function<ir::Value*(const ir::Axis*)> valid_lanes;
  /// Whether the masked lanes of an axis reach a result here, and so have gradients like any other.
  std::function<bool(const ir::Axis*)> counts_masked_lanes;
  /// A gradient whose sum along a dimension takes in the masked lanes, if they count.
  std::function<ir::Value*(ir::Value*, int)> with_masked_lanes;
};

/// Whether a gradient passes from the results of such an op to its operand `index`. True also
/// where it should and cannot, so that `pull_back` gets to refuse.
bool passes_gradient(const ir::Op* op, size_t index);

/// Whether the result `index` can depend differentiably on an operand.
bool takes_gradient(const ir::Op* op, size_t index);

/// Adds to the gradients of the active operands of `op`: anything but an access, a dot, a running
/// log-sum-exp, a loop or a branch. Some result has a gradient. Throws an `Error` with
/// `Code::Gradient` if there is no rule.
///
/// A log-sum-exp whose top is not active measures its weights from a constant. The scalars that the
/// region of a scan or a fold takes from outside count as operands.
void pull_back(const ir::Op* op, Sweep& sweep);

}  // namespace deuteron::autodiff
