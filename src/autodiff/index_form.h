// Indices as sums of integer multiples, so that two can be compared.
#pragma once

#include <vector>

#include "ir/views.h"

namespace deuteron::autodiff {

/// An integer that depends on the lane of an access: `constant + sum(factor * term)`. Indices are
/// taken not to wrap.
struct IndexForm {
  /// A value that is no sum, whose dimension `i` runs along the access's `dims[i]`. Without an
  /// atom, it is the number of the lane along `dims[0]`.
  struct Summand {
    ir::Value* atom = nullptr;
    ir::Ints dims;
    int64_t factor = 1;

    bool is_like(const Summand& other) const { return atom == other.atom && dims == other.dims; }
    bool operator==(const Summand&) const = default;
  };

  IndexForm() = default;

  /// Of a scalar, or of a tile whose dimensions run along `dims`.
  IndexForm(ir::Value* value, const ir::Ints& dims) { add(value, dims, 1); }
  IndexForm(const ir::Index& index, const ir::Ints& dims);

  void add(ir::Value* value, const ir::Ints& dims, int64_t factor);
  void add(const Summand& term);
  void add(const IndexForm& other, int64_t factor);

  /// 0 if there is no such term.
  int64_t factor_of(const Summand& term) const;

  bool operator==(const IndexForm& other) const;

  std::vector<Summand> terms;  // No two are alike, and none has the factor 0.
  int64_t constant = 0;

 private:
  bool add_parts(const ir::Op* op, const ir::Ints& dims, int64_t factor);

  int steps_left_ = 256;  // Shared subexpressions could otherwise take exponential time.
};

/// Where the dimensions of an operand of a pointwise op or a broadcast run, if its result's run
/// along `dims`.
ir::Ints operand_dims(const ir::Op* op, const ir::Value* operand, const ir::Ints& dims);

/// 0, 1, ..., for the dimensions of `value`.
ir::Ints own_dims(const ir::Value* value);

}  // namespace deuteron::autodiff
