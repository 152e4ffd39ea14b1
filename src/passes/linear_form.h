// Float expressions as sums of scaled terms, so that two spellings of one can be compared.
#pragma once

#include <vector>

#include "ir/ir.h"

namespace deuteron {

/// `constant + sum(factor * atom)`, where an atom is any value that is not itself a sum, a constant
/// multiple or a broadcast. Terms that cancel are kept, as infinite atoms would not cancel.
class LinearForm {
 public:
  LinearForm() = default;
  explicit LinearForm(const ir::Value* value);

  /// Adds `factor * value`, whose dimension i runs along the form's `dims[i]`.
  void add(const ir::Value* value, const ir::Ints& dims, double factor);

  /// 0 if `atom` is no term.
  double factor_of(const ir::Value* atom) const;

  /// Equality, up to the rounding of constants to `dtype`.
  bool is_close_to(const LinearForm& other, ir::DType dtype) const;

 private:
  struct Term {
    const ir::Value* atom;
    ir::Ints dims;
    double factor;
  };

  bool add_parts(const ir::Op* op, const ir::Ints& dims, double factor);

  std::vector<Term> terms_;
  double constant_ = 0;
  int steps_left_ = 256;  // Shared subexpressions could otherwise take exponential time.
};

/// Whether two products of constants differ only by their rounding to `dtype`.
bool is_close(double a, double b, ir::DType dtype);

/// The finite, nonzero `c` for which `op` is `c * op->operands[0]`; or else 0.
double constant_factor(const ir::Op* op);

}  // namespace deuteron
