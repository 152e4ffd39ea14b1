// The input and the dimensions of one call of a reduction.
#pragma once

#include <vector>

#include "frontend/device_builtins.h"

namespace deuteron::frontend {

/// Reduced dimensions stay, with the size 1, until `finish`.
class Reduction {
 public:
  /// `dims` is an int or a sequence of them; None and an empty sequence mean all.
  Reduction(Call& call, const Value& input, const Value& dims);

  DType dtype() const { return input_.dtype(); }
  const Shape& shape() const { return input_.shape; }
  const std::vector<int>& dims() const { return dims_; }

  /// The input, converted to `dtype` and then to what that accumulates in.
  Term input(DType dtype) const;

  Term combine(OpKind combiner, const Term& x) const;

  /// The number of lanes that are reduced, masked ones included.
  Term count() const;

  Term mean(const Term& x) const { return combine(OpKind::Add, x) / count(); }

  Value finish(const Term& x, DType dtype, const Value& keepdim) const;

 private:
  void warn_if_partial(const ir::Axis* axis) const;

  Context& context_;
  Tensor input_;
  std::vector<int> dims_;
};

}  // namespace deuteron::frontend
