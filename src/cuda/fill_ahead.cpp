// TMA rings without producers.
#include <algorithm>
#include <set>

#include "cuda/lowering.h"
#include "passes/effects.h"
#include "passes/simplify.h"
#include "schedule/loop_loads.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

/// A take that stands directly in a loop, and whose coordinates follow from the loop's position.
class Lookahead {
 public:
  Lookahead(Op* take, Loop loop, std::vector<Op*> steps)
      : take_(take), loop_(loop), steps_(std::move(steps)) {}

  /// Appends the first fills, which precede the loop, and turns the take to later ones.
  void build(Builder& outside) const {
    using enum OpKind;
    Kernel& kernel = outside.kernel();
    const Range range = loop_.range();
    Value* stride = kernel.index(range.stride());
    Value* lead = outside.value(RingLead, {}, {kernel.index_dtype}, {{"ring", take_->get("ring")}});
    lead->name = "lead";
    Value* distance = outside.pointwise(Mul, {lead, stride});

    const Loop first = outside.loop(
        {range.begin, reach(outside, range.begin, distance, range.end), nullptr, range.stride()});
    first.range().position->name = range.position->name;
    Builder builder = outside.inside(first.body());
    builder.op(RingFill, coordinates_at(builder, first.range().position), take_->attrs);

    std::vector<Op*> ops;
    builder = Builder(kernel, ops, take_->loc);
    Value* ahead = reach(builder, range.position, distance, range.end);
    Value* exists = builder.pointwise(Lt, {ahead, range.end});
    // The steps may load, so they are given an iteration that there is.
    ahead = builder.pointwise(Select, {exists, ahead, range.position});
    ahead->name = range.position->name + "_ahead";
    take_->operands = coordinates_at(builder, ahead);
    take_->operands.push_back(exists);
    take_->attrs["ahead"] = int64_t{1};
    std::vector<Op*>& body = loop_.body().ops;
    body.insert(std::ranges::find(body, take_), ops.begin(), ops.end());
  }

 private:
  std::vector<Value*> coordinates_at(Builder& builder, Value* position) const {
    const Range range = loop_.range();
    Value* stop = reach(builder, position, builder.kernel().index(range.stride()), range.end);
    ValueMap map;
    map.set({range.position, range.stop}, {position, stop});
    for (const Op* op : steps_) clone(builder, op, map);
    return map(take_->operands);
  }

  Op* take_;
  Loop loop_;
  std::vector<Op*> steps_;
};

bool fetches(const Op* op) { return op->kind == OpKind::RingTake && op->has("maps"); }

/// The ring that an op fills, if that is all that it does; else -1.
int64_t filled_ring(Op* op) {
  const Op* last =
      op->kind == OpKind::For && !op->regions[0].ops.empty() ? op->regions[0].ops.back() : op;
  const bool has_takes = !ops_of_kind(op, OpKind::RingTake).empty();
  return last->kind == OpKind::RingFill && last->has("maps") && !has_takes ? last->get("ring") : -1;
}

bool moves_cursors(Op* op, int64_t ring) {
  return contains(op, [&](const Op* inner) {
    return inner->has("ring") && inner->kind != OpKind::RingLead && inner->get("ring") == ring;
  });
}

/// Coordinates come from no memory that the kernel writes, so their loads may move too.
bool is_movable(const Op* op) {
  return (is_pointwise(op->kind) || op->kind == OpKind::Load || op->kind == OpKind::RingLead) &&
         op->result()->is_scalar();
}

/// Moves the last of `ops` up, with the scalars that it needs. Fills keep their order.
void hoist_last(std::vector<Op*>& ops, int64_t ring) {
  std::set<const Op*> moving;
  const auto add = [&](Op* op) {
    moving.insert(op);
    for_each_use(op, [&](Value*& use) { moving.insert(use->def); });
  };
  add(ops.back());
  auto first = ops.end() - 1;
  for (; first != ops.begin(); --first) {
    Op* op = first[-1];
    const bool is_needed = moving.contains(op);
    if (is_needed ? !is_movable(op) : moves_cursors(op, ring) || filled_ring(op) >= 0) break;
    if (is_needed) add(op);
  }
  std::stable_partition(first, ops.end(), [&](const Op* op) { return moving.contains(op); });
}

void hoist_in(Kernel& kernel, Region& region) {
  for (Op* op : std::exchange(region.ops, {})) {
    const int64_t ring = filled_ring(op);
    if (ring < 0) {
      for (Region& inner : op->regions) hoist_in(kernel, inner);
    }
    if (fetches(op) && !op->has("ahead")) {
      Builder(kernel, region.ops, op->loc)
          .op(OpKind::RingFill, std::exchange(op->operands, {}), op->attrs);
      hoist_last(region.ops, op->get("ring"));
    }
    region.ops.push_back(op);
    if (ring >= 0) hoist_last(region.ops, ring);
  }
}

}  // namespace

void fill_ahead(Kernel& kernel, Lowering& lowering) {
  if (lowering.schedule.producers) return;
  const std::set<int> written = storages_written(kernel.root);
  for (Op* take : ops_of_kind(kernel.root, OpKind::RingTake)) take->attrs["effect"] = int64_t{1};
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap&) {
    if (op->kind != OpKind::For) return false;
    for (Op* take : std::vector(op->regions[0].ops)) {
      if (!fetches(take)) continue;
      if (auto steps = steps_to(take->operands, {op}, written))
        Lookahead(take, {op}, std::move(*steps)).build(builder);
    }
    return false;
  });
  remove_dead_code(kernel);
}

void hoist_fills(Kernel& kernel, Lowering& lowering) {
  if (!lowering.schedule.producers) hoist_in(kernel, kernel.body());
}

}  // namespace deuteron::cuda
