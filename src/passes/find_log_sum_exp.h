// Recognises softmax, online or not, by its algebra.
#pragma once

#include "ir/ir.h"

namespace deuteron {

/// Makes an `ir::LogSumExp` of each maximum whose exponentials are summed:
///
///   top = max(s);  sum(exp(s - top))                                      the whole form
///   for: top = max(old, max(s));  l * exp(old - top) + sum(exp(s - top))  the running form
///
/// Exponents are compared as linear forms, so neither the base nor the place of a constant factor
/// matters. A positive constant factor of the scores goes into the op's `scale`.
///
/// Needs: a simplified kernel. Leaves: dead code.
void find_log_sum_exp(ir::Kernel& kernel);

}  // namespace deuteron
