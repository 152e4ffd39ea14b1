#include <algorithm>

#include "cuda/lowering.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

/// Whether a take's tile is a part of a panel, and the loop walks along that panel's rows.
bool walks_along_rows(const Op* take, Loop loop, const Uses& uses) {
  if (take->kind != OpKind::RingTake || take->results.size() != 1 || take->operands.empty())
    return false;
  const Range range = loop.range();
  const Type& type = take->result()->type;
  const int dim = type.layout->slots[0].dim;
  const int64_t panel = panel_columns(type.dtype);
  const auto is_fixed = [&](const Value* value) {
    return value->owner != loop.op &&
           (value->def == nullptr || !uses.is_inside(value->def, loop.op));
  };
  const auto reads_own_part = [&](const Op* user) {
    return user->kind == OpKind::FromShared &&
           user->result()->type.layout->extent(dim) == range.stride();
  };
  return take->operands[0] == range.position && range.stride() < panel &&
         panel % range.stride() == 0 &&
         std::all_of(take->operands.begin() + 1, take->operands.end(), is_fixed) &&
         std::ranges::all_of(uses.of(take->result()), reads_own_part);
}

/// Puts the loop into one that steps by a panel, and moves `takes` there. Gives that loop.
Loop wrap(Builder& builder, Loop loop, const std::vector<Op*>& takes, const Uses& uses) {
  const Range range = loop.range();
  const Loop outer =
      builder.loop({range.begin, range.end, nullptr, panel_columns(takes[0]->result()->dtype())},
                   {loop.op->operands.begin() + 2, loop.op->operands.end()});
  outer.range().position->name = range.position->name + "_panel";
  loop.op->operands = outer.body().args;
  outer.body().ops = takes;
  outer.body().ops.push_back(loop.op);
  outer.body().yields = loop.op->results;

  const std::vector<Op*> rest = std::exchange(loop.body().ops, {});
  Value* column =
      builder.inside(loop.body()).pointwise(OpKind::Sub, {range.position, outer.range().position});
  for (Op* op : rest) {
    if (std::ranges::count(takes, op) == 0) loop.body().ops.push_back(op);
  }
  for (Op* take : takes) {
    take->operands[0] = outer.range().position;
    for (Op* read : uses.of(take->result())) read->operands.push_back(column);
  }
  return outer;
}

}  // namespace

void share_slots(Kernel& kernel, Lowering& lowering) {
  if (lowering.rings.empty()) return;
  const Uses uses(kernel);
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap& map) {
    if (op->kind != OpKind::For || std::ranges::count(lowering.flat_loops, op) > 0) return false;
    const Loop loop{op};
    std::vector<Op*> takes;
    for (Op* take : loop.body().ops) {
      if (walks_along_rows(take, loop, uses) &&
          (takes.empty() || take->result()->dtype() == takes[0]->result()->dtype()))
        takes.push_back(take);
    }
    if (takes.empty() || !ops_of_kind(op, OpKind::Break).empty()) return false;
    const int64_t stride = loop.range().stride();
    const Loop outer = wrap(builder, loop, takes, uses);
    for (const Op* take : takes)
      lowering.rings[take->get("ring")].period = static_cast<int>(outer.range().step / stride);
    map.set(op->results, outer.op->results);
    return true;
  });
}

}  // namespace deuteron::cuda
