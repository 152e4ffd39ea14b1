// The text form of the tile IR, which docs/ir.md describes.
#pragma once

#include <string>

#include "ir/ir.h"

namespace deuteron::ir {

/// Text that `parse_kernel` reads back as the same kernel, but for source locations. It accepts a
/// kernel that does not verify, so that one can be looked at.
std::string print(const Kernel& kernel);

/// As in `f32[m, n]`, followed by the layout if there is one.
std::string to_text(const Type& type);

}  // namespace deuteron::ir
