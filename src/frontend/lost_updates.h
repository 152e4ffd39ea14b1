// A warning for in-place operators that are meant to reach a tensor through another name.
#pragma once

#include <string>

#include "frontend/context.h"

namespace deuteron::frontend {

/// `name` is a parameter or a loop's variable that holds `value` when `body` starts. Warns if the
/// last that `body` does with it is to change it in place: that rebinds only the name.
void warn_of_lost_update(Context& context, const Node& body, const std::string& name,
                         const Value& value);

}  // namespace deuteron::frontend
