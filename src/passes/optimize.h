// The target-free pipeline.
#pragma once

#include "ir/ir.h"

namespace deuteron {

/// Takes a kernel as a front end leaves it, and gives what every back end starts from. Block sizes
/// stay symbolic.
void optimize(ir::Kernel& kernel);

}  // namespace deuteron
