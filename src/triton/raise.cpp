#include "triton/raise.h"

#include <algorithm>
#include <array>

#include "ir/rewrite.h"
#include "passes/access_facts.h"
#include "passes/pass_runner.h"
#include "passes/simplify.h"
#include "triton/affine.h"
#include "triton/join_halves.h"
#include "triton/unwrap_rows.h"

namespace deuteron::triton {
namespace {

using namespace ir;

constexpr int kAlignmentBytes = 16;
constexpr int64_t kLargestStride = 1 << 28;  // Its products with an index must leave room for sums.

/// One dimension of the tensor that is found.
struct Side {
  Sum start;
  int64_t size = 0;
  int64_t stride = 0;
  bool may_start_before = false;
  bool may_end_after = false;
};

bool is_flat_tile(Access access) {
  const Tensor* tensor = access.tensor();
  return tensor->rank() == 1 && tensor->strides[0]->as_int() == 1 && !tensor->is_address_space &&
         tensor->alignment_bytes >= kAlignmentBytes && access.value()->type.rank() == 2;
}

std::optional<Side> side_along(int dim, int64_t block, int64_t stride, const Limits& limits) {
  std::optional<Limit> merged;
  for (const Limit& limit : limits.all) {
    if (limit.dim != dim) continue;
    if (!merged) merged = limit;
    if (!merged->start.has_terms_of(limit.start)) return std::nullopt;
    merged->low = std::max(merged->low, limit.low);
    if (limit.high) merged->high = std::min(merged->high.value_or(INT64_MAX), *limit.high);
  }
  Side side{merged ? merged->start : Sum{}};
  const Bounds starts = side.start.bounds();
  const int64_t first = std::max(starts.low, merged ? merged->low.value_or(INT64_MIN) : INT64_MIN);
  const int64_t end =
      std::min(starts.high + block, merged ? merged->high.value_or(INT64_MAX) : INT64_MAX);
  side = {side.start, end - first, stride, first > starts.low, end < starts.high + block};
  side.start.constant = -first;
  // Lanes beyond the largest i32 become negative, which masks them too.
  const bool fits = starts.low - first >= INT32_MIN &&
                    starts.high - first <= INT32_MAX - (side.may_start_before ? 0 : block) &&
                    side.size <= INT32_MAX && stride < kLargestStride;
  return block > 0 && stride > 0 && side.size > 0 && fits ? std::optional(side) : std::nullopt;
}

/// The tile's two dimensions, and then what remains of its offset.
std::optional<std::vector<Side>> sides_of(Access access) {
  const Index index = access.indices()[0];
  std::optional<Affine> offset = affine_form(index.base, 2);
  const Limits limits = limits_of(access.mask(), 2);
  if (!offset || !limits.is_whole_mask) return std::nullopt;
  if (index.dim >= 0) offset->steps[index.dim] += index.step;
  if (std::ranges::count(offset->steps, 1) != 1) return std::nullopt;
  const int64_t unit = kAlignmentBytes / size_bytes(access.tensor()->dtype);
  std::vector<Side> sides;
  for (const int dim : {0, 1}) {
    const Axis* axis = access.value()->type.axes[dim];
    const auto side =
        side_along(dim, axis->length == nullptr ? axis->block : 0, offset->steps[dim], limits);
    if (!side || !(side->stride == 1 ? side->start.is_multiple_of(unit) : side->stride % unit == 0))
      return std::nullopt;
    offset->start.add(side->start, -side->stride);
    sides.push_back(*side);
  }
  const Bounds rest = offset->start.bounds();
  const int64_t stride = offset->start.common_factor();
  if (stride == 0) return sides;
  if (rest.low < 0 || rest.high / stride >= INT32_MAX || stride % unit != 0) return std::nullopt;
  sides.push_back({offset->start, rest.high / stride + 1, stride});
  return sides;
}

Value* mask_of(Builder& builder, const std::vector<Side>& sides, const std::vector<Index>& indices,
               const std::vector<Axis*>& axes) {
  const Kernel& kernel = builder.kernel();
  Value* mask = kernel.constant(DType::Bool, int64_t{1});
  for (const int dim : {0, 1}) {
    Value* lanes =
        builder.pointwise(OpKind::Add, {builder.iota(axes[dim], DType::I32), indices[dim].base});
    const auto require = [&](OpKind kind, Value* a, Value* b) {
      mask = builder.pointwise(
          OpKind::And, {mask, builder.broadcast(builder.pointwise(kind, {a, b}), axes, {dim})});
    };
    if (sides[dim].may_start_before)
      require(OpKind::Le, kernel.constant(DType::I32, int64_t{0}), lanes);
    if (sides[dim].may_end_after)
      require(OpKind::Lt, lanes, kernel.constant(DType::I32, sides[dim].size));
  }
  return mask;
}

/// Appends a tensor for the access, and makes the access use it.
void move_to_matrix(Builder& builder, Access access, const std::vector<Side>& sides) {
  Kernel& kernel = builder.kernel();
  Tensor matrix = *access.tensor();
  matrix.sizes = matrix.strides = {};
  std::vector<Index> indices;
  for (const Side& side : sides) {
    const bool is_rest = indices.size() == 2;
    indices.push_back({side.start.emit(builder, DType::I32, is_rest ? side.stride : 1),
                       is_rest ? -1 : static_cast<int>(indices.size())});
    matrix.sizes.push_back(kernel.constant(DType::I32, side.size));
    matrix.strides.push_back(kernel.constant(DType::I64, side.stride));
  }
  std::vector<Value*> operands;
  Ints dims;
  for (const Index& index : indices) {
    operands.push_back(index.base);
    dims.push_back(index.dim);
  }
  operands.push_back(mask_of(builder, sides, indices, access.value()->type.axes));
  Op* op = access.op;
  operands.insert(operands.end(), op->operands.begin() + 2, op->operands.end());
  op->operands = std::move(operands);
  op->attrs["steps"] = Ints(dims.size(), 1);
  op->attrs["dims"] = std::move(dims);
  op->attrs["tensor"] = kernel.add_tensor(std::move(matrix));
}

}  // namespace

std::vector<int> raise_accesses(Kernel& kernel) {
  std::vector<int> origins;
  if (ops_of_kind(kernel.root, OpKind::Dot).empty() ||
      std::ranges::none_of(accesses_under(kernel.root), is_flat_tile))
    return origins;
  const PassRunner run{kernel};
  run("unwrap_rows", unwrap_rows);
  run("join_halves", join_halves);
  run("simplify", simplify);
  run("raise_accesses", [&](Kernel&) {
    rewrite(kernel, [&](Op* op, Builder& builder, ValueMap&) {
      const auto sides = is_access(op->kind) && is_flat_tile({op}) ? sides_of({op}) : std::nullopt;
      if (!sides) return false;
      const auto flat = std::ranges::find(kernel.tensors, Access{op}.tensor());
      origins.push_back(static_cast<int>(flat - kernel.tensors.begin()));
      move_to_matrix(builder, {op}, *sides);
      return false;
    });
  });
  run("simplify", simplify);
  return origins;
}

}  // namespace deuteron::triton
