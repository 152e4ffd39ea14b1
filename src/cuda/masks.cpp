#include "cuda/masks.h"

#include <algorithm>
#include <cmath>

#include "cuda/lowering.h"
#include "passes/effects.h"
#include "passes/integer_facts.h"
#include "schedule/dot_chains.h"

namespace deuteron::cuda {

using namespace ir;

bool Masks::is_partial(const Axis* axis, const Op* at) const {
  const auto range = uses_.range_of(axis, at);
  return mapping_->lanes(axis) > axis->block || (range && !is_always_full(*range));
}

bool Masks::is_same(const Axis* axis, const Op* a, const Op* b) const {
  return uses_.range_of(axis, a).value_or(Range{}).position ==
         uses_.range_of(axis, b).value_or(Range{}).position;
}

bool Masks::is_carried(const Axis* axis, const Op* at) const {
  const auto range = uses_.range_of(axis, at);
  return range && !range->position->constant &&
         std::ranges::any_of(range->position->owner->results,
                             [&](const Value* result) { return has_axis(result, axis); });
}

Value* Masks::valid(Builder& builder, const Axis* axis, const Op* at) const {
  const auto range = uses_.range_of(axis, at);
  if (!range || is_always_full(*range)) return builder.kernel().constant(DType::I32, axis->block);
  return builder.cast(builder.pointwise(OpKind::Sub, {range->stop, range->position}), DType::I32);
}

Value* Masks::lane_mask(Builder& builder, const std::vector<Axis*>& axes, int dim,
                        const Op* at) const {
  Value* lanes = builder.iota(axes[dim], DType::I32);
  Value* mask = builder.pointwise(OpKind::Lt, {lanes, valid(builder, axes[dim], at)});
  return builder.broadcast(mask, axes, {dim});
}

bool Masks::holds_zeros(const Value* value, int dim, const Op* at) const {
  const Op* def = value->def;
  if (def == nullptr) return false;
  if (def->kind == OpKind::Cast) return holds_zeros(def->operands[0], dim, at);
  if (def->kind == OpKind::Broadcast) {
    const auto& dims = def->get<Ints>("dims");
    const auto source = std::ranges::find(dims, dim);
    return source != dims.end() &&
           holds_zeros(def->operands[0], static_cast<int>(source - dims.begin()), at);
  }
  // Masked scores are -inf, so their weights are 0 unless the whole row is NaN.
  const bool are_weights =
      def->kind == OpKind::LogSumExp && value == def->results[2] && dim == def->get("dim");
  return (are_weights || def->kind == OpKind::Load) && is_same(value->type.axes[dim], def, at);
}

Value* Masks::fill(Builder& builder, Value* value, int dim, Number filler, const Op* at) const {
  if (!is_partial(value->type.axes[dim], at)) return value;
  Kernel& kernel = builder.kernel();
  Value* other = kernel.constant(value->dtype(), filler);
  if (other == kernel.constant(value->dtype(), 0.0) && holds_zeros(value, dim, at)) return value;
  return builder.pointwise(OpKind::Select,
                           {lane_mask(builder, value->type.axes, dim, at), value, other});
}

/// Zeroes the masked lanes that could show in a dot over `k`; with no `k`, in one over any
/// dimension.
Value* Masks::clear(Builder& builder, Value* tile, int k, const Op* dot) const {
  // Packed halves are dear to select from, so what is rounded for the dot is masked before that.
  const bool is_rounded = tile->is(OpKind::Cast) && is_half(tile->dtype()) &&
                          tile->def->operands[0]->dtype() == DType::F32;
  Value* const unmasked = is_rounded ? tile->def->operands[0] : tile;
  Value* value = unmasked;
  for (int dim = 0; dim < value->type.rank(); ++dim) {
    if (k < 0 || dim == k || is_carried(value->type.axes[dim], dot))
      value = fill(builder, value, dim, 0.0, dot);
  }
  return value == unmasked ? tile : builder.cast(value, tile->dtype());
}

Value* Masks::dot_operand(Builder& builder, const Op* dot, int operand) {
  Value* given = dot->operands[operand];
  const auto is_turned = [](const Value* tile) {
    return tile->is(OpKind::Broadcast) && dot_origin(tile) == DotOrigin::Transposed;
  };
  const auto turns_it = [&](const Op* user) {
    return user->kind == OpKind::Broadcast && is_turned(user->result());
  };
  Value* source = is_turned(given) ? given->def->operands[0] : given;
  if (std::ranges::none_of(uses_.of(source), turns_it) || uses_.parent(dot)->kind == OpKind::If)
    return clear(builder, given, given->type.rank() - 1 - operand, dot);
  Value*& cleared = cleared_[{uses_.parent(dot), source}];
  if (cleared == nullptr) cleared = clear(builder, source, -1, dot);
  return source == given ? cleared : builder.broadcast(cleared, given->type.axes, {1, 0});
}

namespace {

/// `mask`, less the lanes that the axes mask at an op.
Value* with_axes(Builder& builder, const Masks& masks, Value* mask, const std::vector<Axis*>& axes,
                 const Op* at) {
  for (int dim = 0; dim < static_cast<int>(axes.size()); ++dim) {
    if (!masks.is_partial(axes[dim], at)) continue;
    Value* lanes = masks.lane_mask(builder, axes, dim, at);
    mask = mask->as_int() == 1 ? lanes : builder.pointwise(OpKind::And, {mask, lanes});
  }
  return mask;
}

void mask_print(Builder& builder, const Masks& masks, Op* print) {
  Value* mask = builder.kernel().constant(DType::Bool, int64_t{1});
  const auto tile = std::ranges::find_if_not(print->operands, &Value::is_scalar);
  if (tile != print->operands.end())
    mask = with_axes(builder, masks, mask, (*tile)->type.axes, print);
  print->operands.push_back(mask);
}

void mask_access(Builder& builder, const Masks& masks, Access access) {
  access.op->attrs["vector"] = vector_width(access, masks.uses());
  access.op->operands[access.tensor()->rank()] =
      with_axes(builder, masks, access.mask(), access.value()->type.axes, access.op);
}

}  // namespace

void apply_masks(Kernel& kernel, Lowering& lowering) {
  Masks masks(kernel, lowering.mapping);
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap&) {
    if (is_access(op->kind)) {
      mask_access(builder, masks, {op});
    } else if (op->kind == OpKind::Print) {
      mask_print(builder, masks, op);
    } else if (op->kind == OpKind::Reduce || op->kind == OpKind::LogSumExp) {
      Value*& x = op->operands[0];
      const OpKind combiner = op->kind == OpKind::Reduce ? combiner_of(op) : OpKind::Max;
      x = masks.fill(builder, x, static_cast<int>(op->get("dim")),
                     identity_of(combiner, x->dtype()), op);
    } else if (op->kind == OpKind::Dot) {
      for (const int i : {0, 1}) op->operands[i] = masks.dot_operand(builder, op, i);
    }
    return false;
  });
}

}  // namespace deuteron::cuda
