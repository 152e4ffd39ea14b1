// Drops what matters only to gradients.
#pragma once

#include "ir/ir.h"

namespace deuteron {

/// straight_through(value, like) => value, and removes what computed only `like`. Also drops
/// {first}, which gives the gradient of a maximum or a minimum to the first of tied lanes.
/// Gradients can no longer be derived from the result.
void remove_straight_through(ir::Kernel& kernel);

}  // namespace deuteron
