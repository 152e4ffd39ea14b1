// The loads of a loop that can start some iterations before they are needed.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "ir/builder.h"
#include "ir/ir.h"
#include "ir/views.h"

namespace deuteron {

/// The ops of a loop that lead to `values`, unless those depend on an earlier iteration, or on the
/// storages that are `written`.
std::optional<std::vector<ir::Op*>> steps_to(const std::vector<ir::Value*>& values, ir::Loop loop,
                                             const std::set<int>& written);

/// The same for a load in the loop, which is then the last; else it is empty.
std::vector<ir::Op*> steps_to(ir::Op* load, ir::Loop loop, const std::set<int>& written);

/// `from + length`, or `end` if that is less. It cannot overflow.
ir::Value* reach(ir::Builder& builder, ir::Value* from, ir::Value* length, ir::Value* end);

/// The loads that stand directly in `loop`, read memory that the kernel does not write, gather
/// nothing, have elements of 2 bytes or more, and whose place and mask follow by arithmetic from
/// the loop's position. There are none if the loop holds another, is endless, or the kernel has a
/// fence.
std::vector<ir::Op*> predictable_loads(const ir::Kernel& kernel, ir::Op* loop);

}  // namespace deuteron
