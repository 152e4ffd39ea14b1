// What the values of a flattened function are computed from.
#pragma once

#include <vector>

#include "triton/ttir.h"

namespace deuteron::triton {

/// The parameters that a pointer or a descriptor may point into.
struct Origin {
  std::vector<int> parameters;
  /// It is one parameter plus a number of elements. Any other pointer is an address in bytes.
  bool is_relative = true;
};

/// One for each value; that of a number means nothing.
std::vector<Origin> find_origins(const Function& function);

/// For each parameter: whether an address, a mask or the bounds of a loop follow from it.
std::vector<bool> find_shaping_parameters(const Function& function);

/// Whether a loop counts in 64 bits, or a pointer is an address.
bool needs_wide_indices(const Function& function);

/// Whether no op depends on the size of a tile, so that tiles of any size can take their place.
bool ignores_sizes(const Function& function);

/// The first op that takes lanes together, or acts for each of them; null if there is none.
const Op* find_lane_user(const Function& function);

}  // namespace deuteron::triton
