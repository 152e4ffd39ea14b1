// Bounds the slices of run-time length that a derived kernel cannot turn into loops.
#pragma once

#include <vector>

#include "ir/plan.h"

namespace deuteron::autodiff {

/// A backward may carry a slice through a loop where its forward did not. Such a slice gets the
/// power of two that holds its length under `scalars`, which are the slots of `inputs`.
///
/// Gives the conditions under which the plan is then valid. Throws an `Error` if a length does not
/// follow from those inputs.
std::vector<plan::Expr> bound_slices(plan::Plan& plan, const std::vector<plan::Input>& inputs,
                                     const std::vector<ir::Number>& scalars);

}  // namespace deuteron::autodiff
