// Integer tiles as sums of scalars and lane numbers with constant factors, and masks as limits on
// such sums.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "ir/builder.h"
#include "passes/integer_facts.h"

namespace deuteron::triton {

/// A sum of scalars. It equals what it was made from exactly: nothing wraps.
struct Sum {
  std::vector<std::pair<ir::Value*, int64_t>> terms;  // In the order in which they were met.
  int64_t constant = 0;

  void add(ir::Value* scalar, int64_t factor);
  void add(const Sum& other, int64_t factor);
  bool has_terms_of(const Sum& other) const;
  Bounds bounds() const;
  /// Of the constant and all the factors; 0 for 0.
  int64_t common_factor() const;
  bool is_multiple_of(int64_t divisor) const;
  /// `*this / divisor`, which must fit `dtype`.
  ir::Value* emit(ir::Builder& builder, ir::DType dtype, int64_t divisor = 1) const;
};

/// Lane `(i, j, ...)` holds `start + steps[0] * i + steps[1] * j + ...`.
struct Affine {
  Sum start;
  ir::Ints steps;
};

/// As a function of `rank` dimensions; those of a tile are the first.
std::optional<Affine> affine_form(ir::Value* value, int rank);

/// The mask `low <= start + lane < high` along one dimension, where `start` has no constant.
struct Limit {
  int dim = 0;
  Sum start;
  std::optional<int64_t> low;
  std::optional<int64_t> high;
};

struct Limits {
  std::vector<Limit> all;
  bool is_whole_mask = true;  // Else the mask has further conditions.
};

/// The limits that a mask implies.
Limits limits_of(ir::Value* mask, int rank);

}  // namespace deuteron::triton
