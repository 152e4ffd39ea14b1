// Whether a bound or a condition only skips what a mask on lane indices rules out anyway.
#pragma once

#include "autodiff/iterations.h"

namespace deuteron::autodiff {

// In all of these, 0 times anything counts as 0, and integers do not wrap.

/// Whether an iteration that lay wholly beyond `bound` would change nothing. That is below it if
/// `is_begin`, and else above.
///
///   for j = 0 to i_stop: sum += select(j + lane <= i + lane, x, 0)
bool is_idle_beyond(const Iterations& iterations, ir::Loop loop, ir::Value* bound, bool is_begin);

/// Whether one side of the branch would do for all cases.
///
///   if i < j_stop: yield select(j + lane <= i + lane, x, 0)  else: yield x
bool is_shortcut(const Iterations& iterations, ir::Op* branch);

/// Whether `condition` is `wanted` for the first element that the loop visits.
///
///   for j = 0 to i_stop: j + lane <= i + lane
bool holds_at_first(const Iterations& iterations, ir::Loop loop, ir::Value* condition, bool wanted);

}  // namespace deuteron::autodiff
