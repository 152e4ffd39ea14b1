// Reshapes that move nothing.
#pragma once

#include <optional>
#include <vector>

#include "cuda/mapping.h"

namespace deuteron::cuda {

/// The layout over `to` that puts every element where `layout` over `from` has it, if there is one.
std::optional<ir::Layout> reshaped(const ir::Layout& layout, const std::vector<ir::Axis*>& from,
                                   const std::vector<ir::Axis*>& to, const Mapping& mapping);

}  // namespace deuteron::cuda
