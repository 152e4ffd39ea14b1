// The step of `simplify` that spares a back end from moving lanes about.
#pragma once

#include "ir/ir.h"

namespace deuteron {

/// Takes lanes from where they came from, and not from the tile that they ended up in:
///
///   y = exp(load(x, 0 + n))
///   extract(y, 4 + k)          =>   exp(load(x, 4 + k))
///
/// An extract of a broadcast, an iota or an affine extract folds, and so does one that only
/// renames dimensions. One of a load does if it is affine, is known to stay within the valid lanes,
/// and no write comes between. One of a pointwise op does if no extract is left in its place. Says
/// if it changed anything.
bool fold_extracts(ir::Kernel& kernel);

}  // namespace deuteron
