// Scans and folds of device tensors with any associative function.
#pragma once

#include <functional>

#include "frontend/context.h"

namespace deuteron::frontend {

/// Takes a scalar of each tensor twice, and gives one of each, in its own dtype.
using Combiner = std::function<Tensors(const Tensors& earlier, const Tensors& later)>;

/// The inclusive scans of the valid lanes of `dim`. The tensors have one shape.
Tensors scan(Device& device, const Tensors& tensors, int dim, bool reverse,
             const Combiner& combiner);

/// All lanes of `dim` combined, with `fillers` in the masked ones of a tile. The dimension stays,
/// with the size 1.
Tensors fold_lanes(Device& device, Tensors tensors, int dim, const Tensors& fillers,
                   const Combiner& combiner);

}  // namespace deuteron::frontend
