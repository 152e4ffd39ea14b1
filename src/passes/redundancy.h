// The steps of `simplify` that avoid computing a value more than once. Each says if it changed
// anything.
#pragma once

#include "ir/ir.h"

namespace deuteron {

/// Replaces an op with an equal one that dominates it, under the same masks and with no write
/// or fence between them that a load could see.
bool merge_equal_ops(ir::Kernel& kernel);

/// Moves ops out of the `For` loops that they do not depend on. A tile along a loop's own axis
/// stays inside it, and so does a load if the loop may not run, may overwrite it or has a fence.
bool hoist_invariants(ir::Kernel& kernel);

}  // namespace deuteron
