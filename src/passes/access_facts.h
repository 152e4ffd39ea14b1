// How loads and stores walk through memory.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "ir/ir.h"
#include "ir/rewrite.h"
#include "ir/views.h"

namespace deuteron {

/// The loads, stores and atomics at or under `op`, in program order.
std::vector<ir::Access> accesses_under(ir::Op* op);

/// Whether all lanes of a tile along `dim` are known to be equal. True of scalars.
bool is_uniform_along(const ir::Value* value, int dim);

/// A power of two: along `dim`, a mask is the same within each aligned run of so many lanes.
int64_t equal_run(const ir::Value* mask, int dim);

/// The dimension of the accessed tile whose neighbours are neighbours in memory, or -1.
int contiguous_dim(ir::Access access);

/// For each axis, the element sizes of the accesses that are contiguous along it, added up.
/// Accesses of the highest rank outweigh all others.
std::map<const ir::Axis*, int64_t> contiguity_votes(const ir::Kernel& kernel);

enum class Outside { BothEnds, FarEnd };

/// Whether the access's own mask switches off no lane but some past these ends of the tensor.
bool masks_only_the_outside(ir::Access access, Outside outside = Outside::BothEnds);

/// The other accesses to its storage that can run in the same launch.
std::vector<ir::Access> others_to_its_memory(const ir::Kernel& kernel, const ir::Uses& uses,
                                             ir::Access access);

/// Whether it is a relaxed atomic addition whose result nobody uses. Those may land in any order.
bool only_adds(ir::Access access, const ir::Uses& uses);

/// Whether each iteration of `loop` accesses elements of its own.
bool moves_with(ir::Access access, const ir::Op* loop);

/// Whether two accesses are known to share no element, if the values that both use are the same.
bool lie_apart(ir::Access a, ir::Access b);

}  // namespace deuteron
