#include "autodiff/bound_kernel.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "ir/plan_arithmetic.h"
#include "ir/rewrite.h"

namespace deuteron::autodiff {
namespace {

template <typename T>
size_t place_of(const std::vector<T*>& items, const T* item) {
  const auto found = std::find(items.begin(), items.end(), item);
  expect(found != items.end(), "a derived kernel lacks a parameter");
  return found - items.begin();
}

/// Removes the items that are not `used`, and their meanings.
template <typename T, typename Meaning>
void keep_used(std::vector<T*>& items, std::vector<Meaning>& meanings,
               const std::unordered_set<const void*>& used) {
  for (size_t i = items.size(); i-- > 0;) {
    if (used.contains(items[i])) continue;
    items.erase(items.begin() + static_cast<ptrdiff_t>(i));
    meanings.erase(meanings.begin() + static_cast<ptrdiff_t>(i));
  }
}

void mark_axis(const ir::Axis* axis, std::unordered_set<const void*>& used) {
  if (axis == nullptr || !used.insert(axis).second) return;
  used.insert(axis->length);
  for (const ir::Axis* factor : axis->factors) mark_axis(factor, used);
}

void mark_parts(const ir::Op* op, std::unordered_set<const void*>& used) {
  for (const ir::Value* result : op->results) {
    for (const ir::Axis* axis : result->type.axes) mark_axis(axis, used);
  }
  for (const auto& entry : op->attrs) {
    if (const auto* axes = std::get_if<std::vector<ir::Axis*>>(&entry.second)) {
      for (const ir::Axis* axis : *axes) mark_axis(axis, used);
    } else if (const auto* tensor = std::get_if<ir::Tensor*>(&entry.second)) {
      used.insert(*tensor);
      used.insert((*tensor)->sizes.begin(), (*tensor)->sizes.end());
      used.insert((*tensor)->strides.begin(), (*tensor)->strides.end());
    }
  }
}

}  // namespace

Buffer BoundKernel::buffer_of(const ir::Tensor* tensor) const {
  return tensors[place_of(kernel.tensors, tensor)];
}

plan::Expr BoundKernel::expr_of(const ir::Value* value) const {
  if (const std::optional<int64_t> number = value->as_int()) return plan::integer(*number);
  return scalars[place_of(kernel.scalars, value)];
}

ir::Value* BoundKernel::value_of(const plan::Expr& expr) {
  if (const std::optional<int64_t> number = plan::as_int(expr)) return kernel.index(*number);
  for (size_t i = 0; i < scalars.size(); ++i) {
    if (scalars[i] == expr && kernel.scalars[i]->dtype() == kernel.index_dtype)
      return kernel.scalars[i];
  }
  int64_t multiple = 1;
  int64_t hint = 0;
  if (expr.kind == plan::ExprKind::Apply && expr.op == ir::OpKind::Mul) {
    hint = 1;
    for (const plan::Expr& operand : expr.operands) {
      const ir::Value* factor = value_of(operand);
      const int64_t number = factor->as_int().value_or(factor->multiple_of);
      multiple = std::clamp<int64_t>(multiple * (number & -number), 1, 16);
      hint = std::min(hint * factor->as_int().value_or(factor->hint), ir::Axis::kUnbounded);
    }
  }
  ir::Value* value = kernel.add_scalar("size", kernel.index_dtype);
  value->multiple_of = multiple;
  value->hint = hint;
  scalars.push_back(expr);
  return value;
}

ir::Tensor* BoundKernel::tensor_for(Buffer buffer, const ir::Tensor* like, ir::DType dtype) {
  const auto found = std::find(tensors.begin(), tensors.end(), buffer);
  if (found != tensors.end()) return kernel.tensors[found - tensors.begin()];
  ir::Tensor tensor = *like;
  tensor.dtype = dtype;
  if (buffer.kind != Buffer::Kind::Before && buffer.kind != Buffer::Kind::After) {
    if (buffer.kind != Buffer::Kind::Scratch) tensor.name = "d_" + tensor.name;
    // Running gradients of tensors that overlap do so too.
    constexpr int kStoragesOfKind = 1 << 16;
    const int storage = buffer.kind == Buffer::Kind::Running ? like->storage : buffer.index;
    tensor.storage = static_cast<int>(buffer.kind) * kStoragesOfKind + storage % kStoragesOfKind;
    // A saved tensor keeps the number that it had before unused ones were dropped.
    while (buffer.kind == Buffer::Kind::Scratch &&
           std::ranges::count(kernel.tensors, tensor.storage, &ir::Tensor::storage) > 0)
      ++tensor.storage;
  }
  tensors.push_back(buffer);
  return kernel.add_tensor(std::move(tensor));
}

ir::Tensor* BoundKernel::tensor_for(int index, const Scratch& scratch) {
  ir::Tensor tensor{.name = scratch.name, .alignment_bytes = 16};
  plan::Expr stride = plan::integer(1);
  for (auto size = scratch.sizes.rbegin(); size != scratch.sizes.rend(); ++size) {
    tensor.sizes.insert(tensor.sizes.begin(), value_of(*size));
    tensor.strides.insert(tensor.strides.begin(), value_of(stride));
    stride = stride * *size;
  }
  return tensor_for({Buffer::Kind::Scratch, index}, &tensor, scratch.dtype);
}

void BoundKernel::drop_unused() {
  std::unordered_set<const void*> used;
  ir::walk(kernel.root, [&](const ir::Op* op) { mark_parts(op, used); });
  ir::for_each_use(kernel.root, [&](ir::Value*& value) { used.insert(value); });
  keep_used(kernel.tensors, tensors, used);
  keep_used(kernel.scalars, scalars, used);
  std::erase_if(kernel.axes, [&](const ir::Axis* axis) { return !used.contains(axis); });
}

}  // namespace deuteron::autodiff
