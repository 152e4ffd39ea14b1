#include <algorithm>

#include "cuda/lowering.h"
#include "passes/effects.h"
#include "passes/simplify.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

// A warp to a ring, as far as they go, so that a full ring does not hold up the others.
constexpr int64_t kMostProducers = kWarpgroupThreads / kWarpThreads;

/// Leaves no effect in a copy of the program but the fills of one producer's rings.
void keep_fills(Region& region, int64_t producer, int64_t producers, Kernel& kernel) {
  rebuild(kernel, region, [&](Op* op, Builder& builder) {
    for (Region& inner : op->regions) keep_fills(inner, producer, producers, kernel);
    if (op->kind == OpKind::RingTake && op->has("maps") &&
        op->get("ring") % producers == producer) {
      builder.op(OpKind::RingFill, op->operands, op->attrs);
    }
    if (!has_effect(op) || !op->regions.empty()) builder.append(op);
  });
}

}  // namespace

void assign_roles(Kernel& kernel, Lowering& lowering) {
  if (lowering.produced_rings() == 0) return;
  const std::vector<Op*> program = std::exchange(kernel.body().ops, {});
  Op* roles = Builder(kernel, kernel.body().ops, kernel.loc).op(OpKind::Roles, {});
  // Without TMA, the whole warpgroup copies for each ring in turn.
  const int64_t producers =
      lowering.target.is_hopper() ? std::min(lowering.produced_rings(), kMostProducers) : 1;
  roles->regions.resize(1 + producers);
  for (int64_t producer = 0; producer < producers; ++producer) {
    Region& region = roles->regions[1 + producer];
    Builder builder(kernel, region.ops);
    ValueMap map;
    for (const Op* op : program) clone(builder, op, map);
    keep_fills(region, producer, producers, kernel);
  }
  remove_dead_code(kernel);

  roles->regions[0].ops = program;
  for (Op* take : ops_of_kind(roles, OpKind::RingTake)) {
    take->operands.clear();
    take->attrs["effect"] = int64_t{1};
  }
  remove_dead_code(kernel);
}

}  // namespace deuteron::cuda
