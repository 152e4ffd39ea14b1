// The derivative of a dot.
#include <algorithm>
#include <utility>

#include "autodiff/masked_gradient.h"
#include "autodiff/sweep.h"
#include "passes/fold.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

Ints swapped_dims(const Value* tile) { return tile->type.rank() == 2 ? Ints{1, 0} : Ints{0, 2, 1}; }

Value* transposed(Builder& builder, Value* tile) {
  std::vector<Axis*> axes = tile->type.axes;
  std::swap(axes.back(), axes[axes.size() - 2]);
  return builder.broadcast(tile, axes, swapped_dims(tile));
}

bool is_transposition(const Value* tile) {
  return tile->is(OpKind::Broadcast) && tile->def->get<Ints>("dims") == swapped_dims(tile);
}

/// Whether it is 0 where an explicit mask hides it, since nothing but a load made it.
bool is_loaded(const Value* tile) {
  while (tile->is(OpKind::Broadcast) || tile->is(OpKind::Cast)) tile = tile->def->operands[0];
  return tile->is(OpKind::Load);
}

/// Takes a scalar factor off a gradient that was loaded in fewer bits, and gives it; or null.
Value* take_scalar(Value*& gradient) {
  if (!gradient->is(OpKind::Mul)) return nullptr;
  Value* tile = gradient->def->operands[0];
  Value* scalar = without_splat(gradient->def->operands[1]);
  if (!tile->is(OpKind::Cast) || tile->is_scalar() || !scalar->is_scalar()) return nullptr;
  gradient = tile;
  return scalar;
}

}  // namespace

Value* Sweeper::operand_as(Builder& builder, Value* operand, DType dtype) const {
  if (is_transposition(operand))
    return transposed(builder, operand_as(builder, operand->def->operands[0], dtype));
  if (draft_.note(operand).is_rescaled) operand = operand->def->operands[0];
  return builder.cast(primals_(operand), dtype);
}

void Sweeper::reverse_dot(Builder& builder, const Op* dot, Gradients& gradients) {
  const Gradient gradient = gradients.of(dot->result());
  add(builder, gradients, dot->operands[2], gradient);
  const DType from = dot->operands[0]->dtype();
  const DType dtype = is_float(from) && !is_fp8(from) ? from : DType::BF16;
  Value* tile = gradient.value;
  Value* scalar = take_scalar(tile);
  Value* g = builder.cast(tile, dtype);
  const int rank = g->type.rank();

  // Whole rows or columns that a select rejects may hold anything in an operand too.
  const auto hide_rejected = [&](Value* x, int side) {
    if (is_loaded(dot->operands[side])) return x;
    MaskedGradient masked = MaskedGradient::of(builder, tile).with({&builder, x});
    std::erase_if(masked.conditions, [&](const Condition& condition) {
      return std::ranges::count(condition.dims, rank - 1 - side) > 0;
    });
    return masked.whole().value;
  };
  for (const int side : {1, 0}) {
    Value* operand = dot->operands[side];
    if (!is_active_(operand)) continue;
    Value* other = hide_rejected(operand_as(builder, dot->operands[1 - side], dtype), 1 - side);
    const bool is_turned = is_transposition(operand);
    if (is_turned) operand = operand->def->operands[0];
    Value* left = is_turned ? transposed(builder, g) : g;
    Value* right = is_turned ? other : transposed(builder, other);
    if (is_turned != (side == 1)) std::swap(left, right);
    Term product{&builder, builder.dot(left, right, filled(builder, gradient_type(operand), 0),
                                       dot->get<std::string>("precision"))};
    if (scalar != nullptr) product = product * product.with(scalar);
    if (!is_turned) product.value = hide_rejected(product.value, side);
    add(builder, gradients, operand,
        {without_skipped(builder, dot, operand, product.value), gradient.factor});
  }
}

}  // namespace deuteron::autodiff
