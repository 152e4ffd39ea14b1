#include "schedule/dot_chains.h"

#include <algorithm>
#include <set>
#include <utility>

#include "schedule/gpu.h"
#include "support/math.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

bool is_dot(const Op* op) { return op->kind == OpKind::Dot || op->kind == OpKind::Wgmma; }

}  // namespace

bool is_long_chain(const Region& region) { return std::ranges::count_if(region.ops, is_dot) >= 3; }

bool splits_columns(const Op* dot, const std::vector<const Op*>& dots, int64_t rows, int threads) {
  const auto has_them_as_columns = [&](const Op* other) {
    return other != dot && other->result()->type.axes.back() == dot->result()->type.axes[0];
  };
  return threads == 2 * kWarpgroupThreads && ceil_div(rows, kWgmmaRows) % 2 != 0 &&
         is_half(dot->operands[0]->dtype()) && std::ranges::any_of(dots, has_them_as_columns);
}

DotOrigin dot_origin(const Value* tile) {
  DotOrigin origin = DotOrigin::None;
  std::set<std::pair<const Value*, bool>> seen;
  for (std::vector pending{std::pair(tile, false)}; !pending.empty();) {
    const auto [next, is_transposed] = pending.back();
    pending.pop_back();
    const Op* op = next->def;
    if (op == nullptr || next->type.rank() != 2 || !seen.emplace(next, is_transposed).second)
      continue;
    if (is_dot(op)) {
      if (is_transposed) return DotOrigin::Transposed;
      origin = DotOrigin::Straight;
    } else if (op->kind == OpKind::If) {
      const size_t i = std::ranges::find(op->results, next) - op->results.begin();
      for (const Region& region : op->regions)
        pending.emplace_back(region.yields[i], is_transposed);
    } else if (is_pointwise(op->kind) || op->kind == OpKind::Broadcast) {
      for (const Value* operand : op->operands)
        pending.emplace_back(operand, is_transposed != (op->kind == OpKind::Broadcast));
    }
  }
  return origin;
}

}  // namespace deuteron::cuda
