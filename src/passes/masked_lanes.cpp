#include "passes/masked_lanes.h"

#include <algorithm>

#include "passes/effects.h"
#include "passes/fold.h"
#include "passes/integer_facts.h"

namespace deuteron {

using namespace ir;

std::optional<Range> range_with_visible_mask(const Axis* axis, const Op* op, const Uses& uses) {
  const std::optional<Range> range = uses.range_of(axis, op);
  if (!range || range->position->owner == nullptr) return std::nullopt;
  const bool is_carried = std::ranges::any_of(range->position->owner->results,
                                              [&](const Value* x) { return has_axis(x, axis); });
  return is_carried && !is_always_full(*range) ? range : std::nullopt;
}

Ints skipped_dims(const Op* op, const Value* tile) {
  if (!reads_masks(op)) return {};
  if (works_along_dim(op))
    return tile->type.rank() == op->operands[0]->type.rank() ? Ints{op->get("dim")} : Ints{};
  Ints dims = dims_without(tile->type.rank(), -1);
  if (op->kind != OpKind::Extract) return dims;
  const Value* source = op->operands.back();
  const std::vector<Index> indices = indices_of(op);
  for (int i = 0; i < source->type.rank(); ++i) {
    const Index& index = indices[i];
    if (index.dim >= 0 && index.step == 1 && is_constant(index.base, 0) &&
        op->result()->type.axes[index.dim] == source->type.axes[i]) {
      std::erase(dims, tile == source ? i : index.dim);
    }
  }
  return dims;
}

Value* lane_mask(Builder& builder, const Range& range) {
  Value* count = builder.pointwise(OpKind::Sub, {range.stop, range.position});
  return builder.pointwise(OpKind::Lt, {builder.iota(range.axis, count->dtype()), count});
}

void zero_skipped_lanes(Kernel& kernel) {
  const Uses uses(kernel);
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap& map) {
    if (op->kind != OpKind::Scan && op->kind != OpKind::Sort && op->kind != OpKind::Extract)
      return false;
    const std::vector<Axis*>& axes = op->result()->type.axes;
    std::vector<Value*> masks;
    for (const int64_t dim : skipped_dims(op, op->result())) {
      if (const std::optional<Range> range = range_with_visible_mask(axes[dim], op, uses))
        masks.push_back(builder.broadcast(lane_mask(builder, *range), axes, {dim}));
    }
    if (masks.empty()) return false;
    clone(builder, op, map);
    for (Value* result : op->results) {
      Value* zero = kernel.constant(result->dtype(), int64_t{0});
      for (Value* mask : masks) {
        map.set(result, builder.pointwise(OpKind::Select, {mask, map(result), zero}));
      }
    }
    return true;
  });
}

}  // namespace deuteron
