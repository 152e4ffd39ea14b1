// The gradients of masked lanes, in a loop whose axis is also that of values outside it.
//
// They usually hold anything, and end with their loop. But all lanes of an outer value are valid,
// so its gradient is masked on the way out. And if a carry has the axis, masked lanes reach the
// results: then they have gradients of their own, and get 0 from each op that skips them.
#include <algorithm>

#include "autodiff/sweep.h"
#include "autodiff/term.h"
#include "passes/effects.h"
#include "passes/integer_facts.h"
#include "passes/masked_lanes.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

/// One with the same lanes, and no mask.
Axis* unmasked(Kernel& kernel, Axis* axis) {
  const auto known = std::ranges::find(kernel.axes, std::vector{axis}, &Axis::factors);
  if (known != kernel.axes.end()) return *known;
  axis->observable = true;
  return kernel.add_axis({.name = axis->name + "_all", .observable = true, .factors = {axis}});
}

Term along(const Term& tile, Value* mask, int64_t dim) {
  return tile.with(tile.builder->broadcast(mask, tile.value->type.axes, {dim}));
}

/// A gradient of 0 meets an infinite slope in many a masked lane, as that of a logarithm.
Term without_masked_nans(const Term& g, Value* mask, int64_t dim) {
  return (along(g, mask, dim) | g.equals(g)).select(g, g.number(0));
}

}  // namespace

Gradients Sweeper::sweep_tile(Builder builder, Loop loop, const std::vector<Gradient>& seeds) {
  const Axis* axis = loop.range().axis;
  if (axis == nullptr || is_always_full(loop.range())) return sweep(builder, loop.body(), seeds);
  Value* mask = lane_mask(builder, ranges_.back());
  const bool is_carried = std::ranges::any_of(
      active_carries(loop), [&](size_t place) { return has_axis(loop.carried(place), axis); });
  if (is_carried) carried_masks_[axis] = mask;
  Gradients terms = sweep(builder, loop.body(), seeds);
  carried_masks_.erase(axis);
  for (const auto& [value, gradient] : terms.all()) {
    Term g{&builder, gradient.value};
    for (int dim = 0; dim < value->type.rank(); ++dim) {
      if (value->type.axes[dim] != axis) continue;
      g = is_carried ? without_masked_nans(g, mask, dim)
                     : along(g, mask, dim).select(g, g.number(0));
    }
    terms.replace(value, g.value);
  }
  return terms;
}

Value* Sweeper::without_skipped(Builder& builder, const Op* op, const Value* operand,
                                Value* gradient) const {
  if (gradient == nullptr) return nullptr;
  Term g{&builder, gradient};
  for (const int64_t dim : skipped_dims(op, operand)) {
    const auto mask = carried_masks_.find(operand->type.axes[dim]);
    if (mask == carried_masks_.end()) continue;
    g = g.with(builder.broadcast(mask->second, operand->type.axes, {dim})).select(g, g.number(0));
  }
  return g.value;
}

Value* Sweeper::with_masked_lanes(Builder& builder, Value* gradient, int dim) const {
  std::vector<Axis*> axes = gradient->type.axes;
  const auto mask = carried_masks_.find(axes[dim]);
  if (mask == carried_masks_.end()) return gradient;
  axes[dim] = unmasked(builder.kernel(), axes[dim]);
  return builder.reshape(without_masked_nans({&builder, gradient}, mask->second, dim).value, axes);
}

}  // namespace deuteron::autodiff
