#include "triton/join_halves.h"

#include <algorithm>
#include <cstdlib>

#include "ir/rewrite.h"
#include "passes/effects.h"
#include "support/strides.h"
#include "triton/affine.h"

namespace deuteron::triton {
namespace {

using namespace ir;

constexpr int kMostDepth = 8;

/// The matrix that `half` is that half of the columns of; or null.
Value* matrix_of(const Value* half, int64_t number) {
  if (!half->is(OpKind::Extract) || !Extract{half->def}.source()->is(OpKind::Reshape))
    return nullptr;
  const Value* split = Extract{half->def}.source();
  Value* matrix = split->def->operands[0];
  const std::vector<Index> at = indices_of(half->def);
  const auto is_whole = [&](size_t i, int dim) {
    return at[i].base->as_int() == 0 && at[i].dim == dim && at[i].step == 1 &&
           half->type.axes[dim] == split->type.axes[i];
  };
  const bool is_half = at.size() == 3 && is_whole(0, 0) && is_whole(2, 1) && at[1].dim < 0 &&
                       at[1].base->as_int() == number && split->type.axes[1]->block == 2 &&
                       matrix->type.rank() == 2 && matrix->type.axes[0] == half->type.axes[0];
  return is_half ? matrix : nullptr;
}

/// The tile whose halves they are; or null.
Value* joined(Builder& builder, Value* left, Value* right, int depth = 0) {
  if (left->is_scalar() || right->is_scalar()) return left == right ? left : nullptr;
  if (Value* matrix = matrix_of(left, 0)) return matrix == matrix_of(right, 1) ? matrix : nullptr;
  const Op* op = left->def;
  if (op == nullptr || !is_pointwise(op->kind) || !right->is(op->kind) ||
      left->type != right->type || depth > kMostDepth)
    return nullptr;
  std::vector<Value*> operands;
  Type type;
  for (size_t i = 0; i < op->operands.size(); ++i) {
    Value* operand =
        operands.emplace_back(joined(builder, op->operands[i], right->def->operands[i], depth + 1));
    if (operand == nullptr ||
        (!operand->is_scalar() && !type.is_scalar() && operand->type.axes != type.axes))
      return nullptr;
    if (!operand->is_scalar()) type = operand->type.with(left->dtype());
  }
  return type.is_scalar() ? nullptr : builder.value(op->kind, operands, type, op->attrs);
}

std::optional<Affine> offsets_of(Access store) {
  const Index index = store.indices()[0];
  std::optional<Affine> form = affine_form(index.base, 2);
  if (form && index.dim >= 0) form->steps[index.dim] += index.step;
  return form;
}

/// Whether `right` goes on where `left` ends, under the same limits, and overwrites none of it.
bool are_adjacent(Access left, Access right) {
  const int64_t width = left.value()->type.axes[1]->block;
  const std::optional<Affine> a = offsets_of(left);
  const std::optional<Affine> b = offsets_of(right);
  if (!a || !b || a->steps != b->steps || !a->start.has_terms_of(b->start) ||
      b->start.constant != a->start.constant + width * a->steps[1])
    return false;
  const Limits own = limits_of(left.mask(), 2);
  const Limits next = limits_of(right.mask(), 2);
  Ints sizes{left.value()->type.axes[0]->block, 2 * width};
  // A row may be longer than its stride where the mask cuts it short.
  for (const Limit& limit : own.all) {
    const int64_t first = limit.start.bounds().low;
    if (limit.high && first >= 0)
      sizes[limit.dim] = std::min(sizes[limit.dim], std::max(*limit.high, first + 1) - first);
  }
  if (strides_may_overlap(sizes, Ints{std::abs(a->steps[0]), std::abs(a->steps[1])})) return false;
  return own.is_whole_mask && next.is_whole_mask &&
         std::ranges::equal(own.all, next.all, [&](const Limit& x, const Limit& y) {
           const auto moved = [&](std::optional<int64_t> end) {
             return end ? std::optional(*end - (x.dim == 1 ? width : 0)) : end;
           };
           return x.dim == y.dim && x.start.has_terms_of(y.start) && moved(x.low) == y.low &&
                  moved(x.high) == y.high;
         });
}

/// Appends the store of `whole` that `left` is the first half of.
void store_whole(Builder& builder, Access left, Value* whole) {
  const auto number = [&](int64_t n) { return builder.kernel().constant(DType::I64, n); };
  const auto lanes = [&](int dim) {
    return builder.broadcast(builder.iota(whole->type.axes[dim], DType::I64), whole->type.axes,
                             {dim});
  };
  const Affine form = offsets_of(left).value();
  Value* offsets = form.start.emit(builder, DType::I64);
  for (const int dim : {0, 1})
    offsets = builder.pointwise(
        OpKind::Add,
        {offsets, builder.pointwise(OpKind::Mul, {lanes(dim), number(form.steps[dim])})});
  Value* mask = builder.kernel().constant(DType::Bool, int64_t{1});
  for (const Limit& limit : limits_of(left.mask(), 2).all) {
    Value* index =
        builder.pointwise(OpKind::Add, {lanes(limit.dim), limit.start.emit(builder, DType::I64)});
    Value* holds = limit.high ? builder.pointwise(OpKind::Lt, {index, number(*limit.high)})
                              : builder.pointwise(OpKind::Le, {number(limit.low.value()), index});
    mask = builder.pointwise(OpKind::And, {mask, holds});
  }
  builder.store(left.tensor(), {{offsets}}, whole, mask);
}

bool stores_matrix(Op* op) {
  return op->kind == OpKind::Store && Access{op}.tensor()->rank() == 1 &&
         Access{op}.value()->type.rank() == 2;
}

void join_in(Kernel& kernel, Region& region) {
  Op* left = nullptr;  // The last op that touches memory, if it may store a first half.
  for (Op* op : std::exchange(region.ops, {})) {
    for (Region& inner : op->regions) join_in(kernel, inner);
    Builder builder(kernel, region.ops, op->loc);
    const bool follows = left != nullptr && stores_matrix(op) &&
                         Access{left}.tensor() == Access{op}.tensor() && are_adjacent({left}, {op});
    if (Value* whole =
            follows ? joined(builder, Access{left}.value(), Access{op}.value()) : nullptr) {
      std::erase(region.ops, left);
      store_whole(builder, {std::exchange(left, nullptr)}, whole);
      continue;
    }
    builder.append(op);
    if (is_access(op->kind) || has_effect(op) || !op->regions.empty())
      left = stores_matrix(op) ? op : nullptr;
  }
}

}  // namespace

void join_halves(Kernel& kernel) { join_in(kernel, kernel.body()); }

}  // namespace deuteron::triton
