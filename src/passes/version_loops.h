#pragma once

#include "ir/ir.h"

namespace deuteron {

/// Where loops in turn load one tensor over one range of run-time length, a range that fits in one
/// tile is loaded once:
///
///   for r in range: f(load(r))      if 0 < length <= block:
///   g()                         =>    for r in range: x = load(r); f(x); g(); h(x)
///   for r in range: h(load(r))      else: the loops as they were
///
/// The loop that is left runs once, and gives the axis its mask. Where `h` computes the weights of
/// a log-sum-exp of `f` again, it takes those.
/// Needs: block sizes bound, and no layouts.
void version_loops(ir::Kernel& kernel);

/// The axis of the first such loops, or null. Block sizes may be open.
const ir::Axis* axis_read_again(const ir::Kernel& kernel);

}  // namespace deuteron
