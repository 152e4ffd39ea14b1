// Pointwise operators on numbers and device tensors, with PyTorch's type promotion.
#pragma once

#include "frontend/context.h"

namespace deuteron::frontend {

/// PyTorch's `result_type`, except that Python ints alone keep their own width.
DType result_type(Context& context, const Values& operands);

/// The dtype that arithmetic on `dtype` is carried out in.
inline DType compute_type(DType dtype) { return ir::is_narrow_float(dtype) ? DType::F32 : dtype; }

/// The dtype of the quotient, or of a transcendental function, of `dtype`.
inline DType float_type(DType dtype) { return ir::is_float(dtype) ? dtype : DType::F32; }

/// As a PyTorch function: on the device, whatever the operands.
Tensor tensor_op(Context& context, OpKind kind, const Values& operands);

/// As a Python operator: on the host if all operands are there.
Value arithmetic(Context& context, OpKind kind, const Values& operands);

/// A number or a tensor with C++'s operators, for writing formulas.
struct Term {
  Context* context;
  Value value;

  Term apply(OpKind kind) const { return {context, arithmetic(*context, kind, {value})}; }
  Term apply(OpKind kind, const Term& other) const {
    return {context, arithmetic(*context, kind, {value, other.value})};
  }
  Term number(double literal) const { return {context, real(literal)}; }

  /// Of a condition.
  Term select(const Term& a, const Term& b) const {
    return {context, arithmetic(*context, OpKind::Select, {value, a.value, b.value})};
  }

  Term operator-() const { return apply(OpKind::Neg); }
  Term operator+(const Term& other) const { return apply(OpKind::Add, other); }
  Term operator-(const Term& other) const { return apply(OpKind::Sub, other); }
  Term operator*(const Term& other) const { return apply(OpKind::Mul, other); }
  Term operator/(const Term& other) const { return apply(OpKind::Div, other); }
  Term operator<(const Term& other) const { return apply(OpKind::Lt, other); }
  Term operator+(double literal) const { return *this + number(literal); }
  Term operator*(double literal) const { return *this * number(literal); }
};

}  // namespace deuteron::frontend
