// Pointwise operators on numbers and device tensors, with PyTorch's type promotion.
#pragma once

#include <concepts>

#include "frontend/context.h"

namespace deuteron::frontend {

/// PyTorch's `result_type`, except that Python ints alone keep their own width.
DType result_type(Context& context, const Values& operands);

/// The dtype that arithmetic on `dtype` is carried out in.
inline DType compute_type(DType dtype) { return ir::is_narrow_float(dtype) ? DType::F32 : dtype; }

/// The dtype of the quotient, or of a transcendental function, of `dtype`.
inline DType float_type(const Context& context, DType dtype) {
  return ir::is_float(dtype) ? dtype : context.host.options.default_dtype;
}

/// The dtype of a tensor that is made from a Python number of the category of `dtype`.
inline DType default_type(const Context& context, DType dtype) {
  return dtype == DType::Bool ? dtype
         : ir::is_int(dtype)  ? DType::I64
                              : context.host.options.default_dtype;
}

/// As a PyTorch function: on the device, whatever the operands.
Tensor tensor_op(Context& context, OpKind kind, const Values& operands);

/// As a Python operator: on the host if all operands are there.
Value arithmetic(Context& context, OpKind kind, const Values& operands);

/// Refuses a dtype that holds no single number.
void require_numbers(const Context& context, DType dtype);

/// A number or a tensor with C++'s operators, for writing formulas. The other operand of each is a
/// term, a tensor or a literal.
struct Term {
  Context* context;
  Value value;

  Term lift(const Term& other) const { return other; }
  Term lift(const Tensor& other) const { return {context, other}; }
  Term lift(double literal) const { return number(literal); }
  Term lift(std::integral auto literal) const { return {context, integer(literal)}; }
  Term number(double literal) const { return {context, real(literal)}; }

  Tensor tensor() const { return context->tensor(value); }
  DType dtype() const { return tensor().dtype(); }
  Term to(DType dtype) const { return {context, context->tensor(value, dtype)}; }

  /// The same bits in another dtype of the same size.
  Term bits_as(DType dtype) const;

  Term apply(OpKind kind) const { return {context, arithmetic(*context, kind, {value})}; }
  Term apply(OpKind kind, const Term& other) const {
    return {context, arithmetic(*context, kind, {value, other.value})};
  }

  /// Of a condition.
  template <typename A = Term, typename B = Term>
  Term select(const A& a, const B& b) const {
    return {context, arithmetic(*context, OpKind::Select, {value, lift(a).value, lift(b).value})};
  }

  Term abs() const { return apply(OpKind::Abs); }
  Term exp() const { return apply(OpKind::Exp); }
  Term log() const { return apply(OpKind::Log); }
  Term log1p() const { return apply(OpKind::Log1p); }
  Term sqrt() const { return apply(OpKind::Sqrt); }
  Term max(const auto& other) const { return apply(OpKind::Max, lift(other)); }
  Term min(const auto& other) const { return apply(OpKind::Min, lift(other)); }
  Term pow(const auto& other) const { return apply(OpKind::Pow, lift(other)); }
  Term floor_div(const auto& other) const { return apply(OpKind::FloorDiv, lift(other)); }
  Term equals(const auto& other) const { return apply(OpKind::Eq, lift(other)); }
  Term differs(const auto& other) const { return apply(OpKind::Ne, lift(other)); }

  Term operator-() const { return apply(OpKind::Neg); }
  Term operator~() const { return apply(OpKind::Not); }
  Term operator+(const auto& other) const { return apply(OpKind::Add, lift(other)); }
  Term operator-(const auto& other) const { return apply(OpKind::Sub, lift(other)); }
  Term operator*(const auto& other) const { return apply(OpKind::Mul, lift(other)); }
  Term operator/(const auto& other) const { return apply(OpKind::Div, lift(other)); }
  Term operator%(const auto& other) const { return apply(OpKind::Mod, lift(other)); }
  Term operator&(const auto& other) const { return apply(OpKind::And, lift(other)); }
  Term operator|(const auto& other) const { return apply(OpKind::Or, lift(other)); }
  Term operator^(const auto& other) const { return apply(OpKind::Xor, lift(other)); }
  Term operator<<(const auto& other) const { return apply(OpKind::Shl, lift(other)); }
  Term operator>>(const auto& other) const { return apply(OpKind::Shr, lift(other)); }
  Term operator<(const auto& other) const { return apply(OpKind::Lt, lift(other)); }
  Term operator<=(const auto& other) const { return apply(OpKind::Le, lift(other)); }
  Term operator>(const auto& other) const { return lift(other) < *this; }
  Term operator>=(const auto& other) const { return lift(other) <= *this; }
};

}  // namespace deuteron::frontend
