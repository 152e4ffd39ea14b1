// What the cost model and the lowering both know of dots that feed each other.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/ir.h"

namespace deuteron::cuda {

/// Whether three or more dots stand directly in a region. They then share one ring, and are started
/// in an order of their own.
bool is_long_chain(const ir::Region& region);

/// Whether each of two warpgroups takes half the columns of a dot, rather than half its rows. That
/// is for rows that are too few to halve, and whose padding would widen another of `dots`.
bool splits_columns(const ir::Op* dot, const std::vector<const ir::Op*>& dots, int64_t rows,
                    int threads);

enum class DotOrigin { None, Straight, Transposed };

/// How a tile lies against the results of dots that it is computed from lane by lane.
DotOrigin dot_origin(const ir::Value* tile);

}  // namespace deuteron::cuda
