// Checks the rules of ir/op_kind.h and ir/views.h.
#pragma once

#include "ir/ir.h"

namespace deuteron::ir {

/// Throws `Code::InvalidIr` at the first op that is malformed, is ill typed, or uses a value that
/// does not dominate it. Lowered ops are checked for dominance and ownership only.
void verify(const Kernel& kernel);

}  // namespace deuteron::ir
