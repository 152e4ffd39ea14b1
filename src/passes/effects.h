// What an op depends on, and changes, apart from its operands and results.
#pragma once

#include <set>
#include <vector>

#include "ir/ir.h"

namespace deuteron {

/// Whether the op itself must run even if nothing uses its results. Its regions are not searched.
bool has_effect(const ir::Op* op);

/// Whether `op`, or an op under it, has an effect.
bool contains_effect(ir::Op* op);

/// Whether any memory may look different after `op`, because an atomic with an order, or assembly
/// that is not pure, is at or under it. No access moves across such an op.
bool has_fence(ir::Op* op);

/// The `Tensor::storage` numbers that may be written at or under `op`.
std::set<int> storages_written(ir::Op* op);

/// Whether the op skips masked lanes, so that it means something else in another loop.
bool reads_masks(const ir::Op* op);

/// Whether the op works along the dimension {dim} of its first operand.
bool works_along_dim(const ir::Op* op);

/// The axes of the op's operands and results, each once.
std::vector<ir::Axis*> axes_of(const ir::Op* op);

/// Whether an operand or a result has a layout. Rules that would have to make one up leave such an
/// op alone.
bool has_layout(const ir::Op* op);

bool has_axis(const ir::Value* value, const ir::Axis* axis);
bool has_axis(const ir::Op* op, const ir::Axis* axis);

}  // namespace deuteron
