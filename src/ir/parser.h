// Reads the text form of the tile IR, which docs/ir.md describes.
#pragma once

#include <string_view>

#include "ir/ir.h"

namespace deuteron::ir {

/// The verified kernel that `text` spells; its ops are located in `text`. Throws a located `Error`.
Kernel parse_kernel(std::string_view text);

}  // namespace deuteron::ir
