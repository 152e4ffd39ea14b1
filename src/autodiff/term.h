// Arithmetic notation for the rules.
#pragma once

#include "ir/builder.h"

namespace deuteron::autodiff {

/// A value of the backward, whose operators append pointwise ops.
struct Term {
  ir::Builder* builder = nullptr;
  ir::Value* value = nullptr;

  Term with(ir::Value* other) const { return {builder, other}; }
  Term number(double n) const { return with(builder->kernel().constant(value->dtype(), n)); }
  Term to(ir::DType dtype) const { return with(builder->cast(value, dtype)); }

  Term apply(ir::OpKind kind) const { return with(builder->pointwise(kind, {value})); }
  Term apply(ir::OpKind kind, const Term& other) const {
    return with(builder->pointwise(kind, {value, other.value}));
  }

  Term operator-() const { return apply(ir::OpKind::Neg); }
  Term operator+(const Term& other) const { return apply(ir::OpKind::Add, other); }
  Term operator-(const Term& other) const { return apply(ir::OpKind::Sub, other); }
  Term operator*(const Term& other) const { return apply(ir::OpKind::Mul, other); }
  Term operator/(const Term& other) const { return apply(ir::OpKind::Div, other); }
  Term operator<(const Term& other) const { return apply(ir::OpKind::Lt, other); }
  Term operator&(const Term& other) const { return apply(ir::OpKind::And, other); }
  Term operator|(const Term& other) const { return apply(ir::OpKind::Or, other); }
  Term operator~() const { return apply(ir::OpKind::Not); }
  Term equals(const Term& other) const { return apply(ir::OpKind::Eq, other); }

  Term operator+(double n) const { return *this + number(n); }
  Term operator-(double n) const { return *this - number(n); }
  Term operator*(double n) const { return *this * number(n); }
  Term operator<(double n) const { return *this < number(n); }
  Term operator>(double n) const { return number(n) < *this; }
  Term equals(double n) const { return equals(number(n)); }

  Term select(const Term& yes, const Term& no) const {
    return with(builder->pointwise(ir::OpKind::Select, {value, yes.value, no.value}));
  }

  Term reduce(ir::OpKind combiner, int dim) const {
    return with(builder->reduce(combiner, value, dim));
  }

  /// Of what a reduction over `dim` of `tile` leaves: the same along that dimension.
  Term along(const Term& tile, int dim) const {
    const ir::Type& type = tile.value->type;
    return with(builder->broadcast(value, type.axes, ir::dims_without(type.rank(), dim)));
  }
};

/// The numbers of the lanes along one dimension of a tile, in the index dtype.
inline Term lanes_along(ir::Builder& builder, const std::vector<ir::Axis*>& axes, int dim) {
  ir::Value* lanes = builder.iota(axes[dim], builder.kernel().index_dtype);
  return {&builder, builder.broadcast(lanes, axes, {dim})};
}

}  // namespace deuteron::autodiff
