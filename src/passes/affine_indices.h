// The arithmetic of `ir::Index`: finds strided accesses among gathers and scatters, and moves them.
#pragma once

#include "ir/builder.h"

namespace deuteron {

/// Moves a term `step * iota` out of each index tile and into the index's `dim` and `step`:
///
///   x[start + 2 * iota(n)]   =>   x[start + 2*n]
///
/// What is left of the index is often a scalar. `builder` stands just before `op`, an access or an
/// extract. Says if it changed anything.
bool make_indices_affine(ir::Op* op, ir::Builder& builder);

/// `base + step * lanes`, in the kernel's index dtype if that holds both, or else in i64.
ir::Value* advance_index(ir::Builder& builder, ir::Value* base, ir::Value* lanes, int64_t step);

}  // namespace deuteron
