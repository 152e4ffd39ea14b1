// The loops inside a kernel's root that several blocks can share.
#pragma once

#include <vector>

#include "ir/ir.h"

namespace deuteron {

/// The loops, each directly in the one before and the first in the root, whose iterations are as
/// independent as the root's and so can be work items too. Their bounds may be loaded, and may
/// follow from the root's positions, as those of groups and jagged batches do.
std::vector<ir::Op*> independent_loops(const ir::Kernel& kernel);

/// The one loop with dots, if it stands in the root, before any effect, reads nothing that the
/// kernel writes, and its carries can be combined; else null. The blocks of a cluster can each take
/// a part of its range.
ir::Op* splittable_loop(const ir::Kernel& kernel);

/// Whether an iteration of the root may wait for an earlier one. Then each needs a block of its
/// own, and they must start in row-major order.
bool may_spin(const ir::Kernel& kernel);

}  // namespace deuteron
