// A derived kernel, together with what each of its parameters stands for.
#pragma once

#include <string>
#include <vector>

#include "ir/plan.h"

namespace deuteron::autodiff {

/// Memory that a derived kernel names. All but scratch is told by a tensor of the forward kernel,
/// and has that tensor's sizes.
struct Buffer {
  enum class Kind {
    Before,    // The tensor as the forward launch found it.
    After,     // As it left it. In the forward kernel itself, all tensors are of this kind.
    Incoming,  // The gradient of After, which is only loaded.
    Sum,       // The gradient of Before, which takes only relaxed atomic adds with unused results.
    Running,   // Comes as the gradient of After, and must be left as that of Before.
    Scratch,   // Contiguous and uninitialised; `index` is its place in a list of `Scratch`.
  };

  Kind kind = Kind::After;
  int index = 0;

  bool operator==(const Buffer&) const = default;
};

struct Scratch {
  std::string name;
  ir::DType dtype = ir::DType::F32;
  std::vector<plan::Expr> sizes;
};

struct BoundKernel {
  ir::Kernel kernel;
  std::vector<Buffer> tensors;      // One for each of `kernel.tensors`.
  std::vector<plan::Expr> scalars;  // One for each of `kernel.scalars`.

  BoundKernel clone() const { return {kernel.clone(), tensors, scalars}; }

  Buffer buffer_of(const ir::Tensor* tensor) const;

  /// Of a constant or a parameter.
  plan::Expr expr_of(const ir::Value* value) const;

  /// A constant or a parameter of the index dtype that holds an integer.
  ir::Value* value_of(const plan::Expr& expr);

  /// The parameter for `buffer`, which is made if there is none. `like` is the forward kernel's
  /// tensor, as this kernel has it. The strides and the storage of a gradient are settled later.
  ir::Tensor* tensor_for(Buffer buffer, const ir::Tensor* like, ir::DType dtype);
  ir::Tensor* tensor_for(int index, const Scratch& scratch);

  /// Removes the parameters and axes that nothing uses.
  void drop_unused();
};

/// What gradients of `dtype` are computed and summed in: f64 for f64, and otherwise f32.
constexpr ir::DType sum_dtype(ir::DType dtype) {
  return dtype == ir::DType::F64 ? dtype : ir::DType::F32;
}

}  // namespace deuteron::autodiff
