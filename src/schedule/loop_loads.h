// The loads of a loop that can start some iterations before they are needed.
#pragma once

#include <set>
#include <vector>

#include "ir/ir.h"
#include "ir/views.h"

namespace deuteron {

/// The ops of a loop that lead to a load in it, which is the last. Nothing if it depends on an
/// earlier iteration, or on the storages that are `written`.
std::vector<ir::Op*> steps_to(ir::Op* load, ir::Loop loop, const std::set<int>& written);

/// The loads that stand directly in `loop`, read memory that the kernel does not write, gather
/// nothing, have elements of 2 bytes or more, and whose place and mask follow by arithmetic from
/// the loop's position. There are none if the loop holds another, is endless, or the kernel has a
/// fence.
std::vector<ir::Op*> predictable_loads(const ir::Kernel& kernel, ir::Op* loop);

}  // namespace deuteron
