// Integer scalars of the device as polynomials, so that the bounds of a range can cancel.
#pragma once

#include <vector>

#include "ir/ir.h"

namespace deuteron::frontend {

/// Whether arithmetic in `dtype` is taken not to wrap, as that on indices is.
inline bool is_wide_int(ir::DType dtype) {
  return dtype == ir::DType::I32 || dtype == ir::DType::I64;
}

class Polynomial {
 public:
  /// `factor` times the product of `values`, each of which has one element.
  struct Term {
    int64_t factor = 1;
    std::vector<ir::Value*> values;
  };

  explicit Polynomial(ir::Value* value);

  /// No two have the same values, and none has the factor 0.
  const std::vector<Term>& terms() const { return terms_; }

  /// The factor of the term that is `value` alone.
  int64_t factor_of(const ir::Value* value) const;

  Polynomial operator-(const Polynomial& other) const;

 private:
  Polynomial() = default;

  static Polynomial expand(ir::Value* value, int& budget);
  void add(const Term& term, int64_t factor);

  std::vector<Term> terms_;
};

}  // namespace deuteron::frontend
