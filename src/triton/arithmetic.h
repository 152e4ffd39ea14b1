// Triton's arithmetic, spelt in the tile IR's, where signs are in the types and division floors.
#pragma once

#include <vector>

#include "ir/builder.h"
#include "triton/ttir.h"

namespace deuteron::triton {

/// A value, with operators that append ops.
struct Term {
  ir::Builder* builder;
  ir::Value* value;

  DType dtype() const { return value->dtype(); }
  Term with(ir::Value* other) const { return {builder, other}; }
  Term number(ir::Number number) const { return with(builder->kernel().constant(dtype(), number)); }
  Term to(DType dtype) const { return with(builder->cast(value, dtype)); }
  Term bits_as(DType dtype) const { return with(builder->bitcast(value, dtype)); }
  Term apply(OpKind kind) const { return with(builder->pointwise(kind, {value})); }
  Term apply(OpKind kind, const Term& y) const {
    return with(builder->pointwise(kind, {value, y.value}));
  }
  Term apply(OpKind kind, ir::Number y) const { return apply(kind, number(y)); }
  Term select(const Term& yes, const Term& no) const {
    return with(builder->pointwise(OpKind::Select, {value, yes.value, no.value}));
  }

  Term operator+(const Term& y) const { return apply(OpKind::Add, y); }
  Term operator-(const Term& y) const { return apply(OpKind::Sub, y); }
  Term operator*(const Term& y) const { return apply(OpKind::Mul, y); }
  Term operator&(const Term& y) const { return apply(OpKind::And, y); }
  Term operator|(const Term& y) const { return apply(OpKind::Or, y); }
  Term operator<(const Term& y) const { return apply(OpKind::Lt, y); }
  Term operator<=(const Term& y) const { return apply(OpKind::Le, y); }
  Term operator~() const { return apply(OpKind::Not); }
};

using Terms = std::vector<Term>;

/// f32 for the narrow floats.
inline DType compute_type(DType dtype) { return ir::is_narrow_float(dtype) ? DType::F32 : dtype; }

/// An integer as another. The one bit of a bool is its sign, if it has one.
Term resized(const Term& x, DType dtype, bool is_signed);

/// An op on numbers, of a form from `FloatArithmetic` to `Extern`.
Term compute(const Op& op, Terms operands, DType result);

/// A function of libdevice.
Term call_extern(const Op& op, const Terms& operands);

}  // namespace deuteron::triton
