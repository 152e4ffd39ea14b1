#pragma once

#include <vector>

#include "ir/ir.h"

namespace deuteron::triton {

/// In a kernel with dots, finds the matrices that tiles of offsets walk through, so that TMA can
/// move them:
///
///   load x[(%i + m) * 512 + %k + k] if %i + m < 300  =>  load x_tiles[%i + m, %k + k] if ...
///
/// Each becomes a tensor of its own, whose sizes are those that the mask implies. Whatever else the
/// offsets add, such as a batch's start, goes to one more dimension. An access stays as it is
/// unless its strides and limits are constants, nothing in it can wrap, and no index can be
/// negative.
///
/// Needs: a simplified kernel. Gives, for each tensor that it appends, the number of the one whose
/// address it must be passed.
std::vector<int> raise_accesses(ir::Kernel& kernel);

}  // namespace deuteron::triton
