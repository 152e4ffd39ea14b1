// Appends allocations, views and launches to a derived plan.
#pragma once

#include <string>
#include <vector>

#include "autodiff/bound_kernel.h"

namespace deuteron::autodiff {

/// The slots that a forward and its backward number together.
struct Slots {
  int scalars = 0;
  int tensors = 0;
};

/// A tensor in a slot. Its first element is aligned to `alignment_bytes`.
struct Strided {
  plan::TensorSlot slot = -1;
  ir::DType dtype = ir::DType::F32;
  std::vector<plan::Expr> sizes;
  std::vector<plan::Expr> strides;
  int alignment_bytes = 16;
};

/// A kernel with no root yet, whose indices can count `elements`.
BoundKernel empty_kernel(std::string name, const plan::Expr& elements, Loc loc);

/// Adds a parameter for `tensor`, which stands for `buffer`.
ir::Tensor* add_parameter(BoundKernel& bound, Buffer buffer, std::string name,
                          const Strided& tensor);

/// From a tensor's first element to just after its last.
plan::Expr span_of(const std::vector<plan::Expr>& sizes, const std::vector<plan::Expr>& strides);

class PlanWriter {
 public:
  PlanWriter(plan::Plan& plan, Slots& slots) : plan_(plan), slots_(slots) {}

  plan::Block* block = nullptr;
  Loc loc;

  Slots& slots() const { return slots_; }
  void emit(decltype(plan::Statement::action) action) const;

  /// Contiguous unless there are strides.
  Strided allocate(ir::DType dtype, std::vector<plan::Expr> sizes,
                   std::vector<plan::Expr> strides = {});
  plan::TensorSlot view(plan::TensorSlot base, std::vector<plan::Expr> sizes,
                        std::vector<plan::Expr> strides, plan::Expr offset);

  /// `tensors` has the slot of each of the kernel's. Its free axes become tunables of the plan.
  void launch(BoundKernel bound, std::vector<plan::TensorSlot> tensors);

  void fill_with_zeros(const Strided& target);
  /// The two have the same sizes.
  void copy(const Strided& target, const Strided& source);

 private:
  plan::Plan& plan_;
  Slots& slots_;
};

}  // namespace deuteron::autodiff
