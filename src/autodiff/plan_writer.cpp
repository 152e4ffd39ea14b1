#include "autodiff/plan_writer.h"

#include <utility>

#include "autodiff/reverse_kernel.h"
#include "autodiff/side_kernels.h"
#include "ir/plan_arithmetic.h"

namespace deuteron::autodiff {

using plan::Expr;

BoundKernel empty_kernel(std::string name, const Expr& elements, Loc loc) {
  constexpr int64_t kMostNarrowIndex = int64_t{1} << 30;
  BoundKernel bound;
  bound.kernel.name = std::move(name);
  bound.kernel.loc = std::move(loc);
  if (plan::as_int(elements).value_or(INT64_MAX) > kMostNarrowIndex)
    bound.kernel.index_dtype = ir::DType::I64;
  return bound;
}

ir::Tensor* add_parameter(BoundKernel& bound, Buffer buffer, std::string name,
                          const Strided& tensor) {
  ir::Tensor made{
      .name = std::move(name), .alignment_bytes = tensor.alignment_bytes, .storage = buffer.index};
  for (const Expr& size : tensor.sizes) made.sizes.push_back(bound.value_of(size));
  for (const Expr& stride : tensor.strides) made.strides.push_back(bound.value_of(stride));
  return bound.tensor_for(buffer, &made, tensor.dtype);
}

Expr span_of(const std::vector<Expr>& sizes, const std::vector<Expr>& strides) {
  Expr span = plan::integer(1);
  for (size_t i = 0; i < sizes.size(); ++i)
    span = span + (sizes[i] - plan::integer(1)) * strides[i];
  return choose(equal(product(sizes), plan::integer(0)), plan::integer(0), span);
}

void PlanWriter::emit(decltype(plan::Statement::action) action) const {
  block->push_back({std::move(action), loc});
}

Strided PlanWriter::allocate(ir::DType dtype, std::vector<Expr> sizes, std::vector<Expr> strides) {
  if (strides.empty()) strides = contiguous_strides(sizes);
  emit(plan::Allocate{slots_.tensors, dtype, sizes, strides});
  return {slots_.tensors++, dtype, std::move(sizes), std::move(strides)};
}

plan::TensorSlot PlanWriter::view(plan::TensorSlot base, std::vector<Expr> sizes,
                                  std::vector<Expr> strides, Expr offset) {
  emit(plan::View{slots_.tensors, base, std::move(sizes), std::move(strides), std::move(offset)});
  return slots_.tensors++;
}

void PlanWriter::launch(BoundKernel bound, std::vector<plan::TensorSlot> tensors) {
  for (ir::Axis* axis : bound.kernel.axes) {
    if (axis->tunable != kFreeAxis) continue;
    axis->tunable = -1;
    if (axis->block != 0) continue;
    axis->tunable = static_cast<int>(plan_.tunables.size());
    plan_.tunables.push_back({axis->name});
  }
  emit(plan::Launch{static_cast<int>(plan_.kernels.size()), std::move(tensors),
                    std::move(bound.scalars)});
  plan_.kernels.push_back(std::move(bound.kernel));
}

void PlanWriter::fill_with_zeros(const Strided& target) {
  if (as_int(product(target.sizes)) == 0) return;
  BoundKernel bound =
      empty_kernel(plan_.name + "_clear", span_of(target.sizes, target.strides), loc);
  ir::Tensor* tensor = add_parameter(bound, {}, "target", target);
  const Place place = over_elements(bound, tensor->sizes);
  ir::Builder builder(bound.kernel, bound.kernel.body().ops, loc);
  place.fill(builder, tensor);
  for (ir::Axis* axis : bound.kernel.axes) axis->tunable = -1;
  launch(std::move(bound), {target.slot});
}

void PlanWriter::copy(const Strided& target, const Strided& source) {
  if (as_int(product(target.sizes)) == 0) return;
  const Expr elements =
      larger(span_of(target.sizes, target.strides), span_of(source.sizes, source.strides));
  BoundKernel bound = empty_kernel(plan_.name + "_copy", elements, loc);
  ir::Tensor* to = add_parameter(bound, {Buffer::Kind::After, 0}, "target", target);
  ir::Tensor* from = add_parameter(bound, {Buffer::Kind::After, 1}, "source", source);
  const Place place = over_elements(bound, to->sizes);
  ir::Builder builder(bound.kernel, bound.kernel.body().ops, loc);
  builder.store(to, place.indices, builder.cast(place.load(builder, from), target.dtype));
  for (ir::Axis* axis : bound.kernel.axes) axis->tunable = -1;
  launch(std::move(bound), {target.slot, source.slot});
}

}  // namespace deuteron::autodiff
