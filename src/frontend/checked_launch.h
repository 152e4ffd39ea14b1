#pragma once

#include "frontend/context.h"

namespace deuteron::frontend {

/// `device.launch()`. If its code has assertions, the plan then waits for it, and raises the one
/// that has failed.
void launch_checked(Context& context, Device& device);

}  // namespace deuteron::frontend
