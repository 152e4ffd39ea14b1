// The step of `simplify` that finds strided accesses among gathers and scatters.
#pragma once

#include "ir/builder.h"

namespace deuteron {

/// Moves a term `step * iota` out of each index tile and into the index's `dim` and `step`:
///
///   x[start + 2 * iota(n)]   =>   x[start + 2*n]
///
/// What is left of the index is often a scalar. `builder` stands just before the access. Says if it
/// changed anything.
bool make_indices_affine(ir::Access access, ir::Builder& builder);

}  // namespace deuteron
