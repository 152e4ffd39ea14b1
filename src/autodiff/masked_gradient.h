// Keeps the zeros of a gradient exact.
#pragma once

#include <vector>

#include "autodiff/rules.h"
#include "autodiff/term.h"

namespace deuteron::autodiff {

/// A bool that has some of a tile's dimensions, and what it must be.
struct Condition {
  ir::Value* value = nullptr;
  ir::Ints dims;  // Its dimension `i` is the tile's `dims[i]`.
  bool holds = true;

  bool operator==(const Condition&) const = default;

  /// Whether it is met: a scalar, or a tile of `axes`.
  Term met(ir::Builder& builder, const std::vector<ir::Axis*>& axes) const;
};

/// A gradient that is `inner` where all conditions are met, and 0 elsewhere.
///
/// A lane that a select rejects may hold anything, and so may the derivatives of what computed it:
/// jagged and reshaped axes are masked that way. So rules multiply `inner`, and select afterwards:
///
///   select(c, g, 0) / x   =>   select(c, g / x, 0)
struct MaskedGradient {
  Term inner;
  std::vector<Condition> conditions;

  /// Reads the conditions off the ops that made `gradient`.
  static MaskedGradient of(ir::Builder& builder, ir::Value* gradient);

  /// The same conditions on another tile of the same axes.
  MaskedGradient with(const Term& other) const { return {other, conditions}; }

  /// The gradient after `move`, a linear map that leaves the dimension `i` as `dims[i]`, or mixes
  /// its lanes if that is -1. The conditions along such dimensions are applied first.
  template <typename Move>
  MaskedGradient moved(const ir::Ints& dims, const Move& move) const {
    MaskedGradient before{inner};
    MaskedGradient after;
    split(dims, before.conditions, after.conditions);
    after.inner = move(before.whole());
    return after;
  }

  /// Summed over the dimensions that `dims` lacks; the dimension `dims[i]` becomes `i`. With a
  /// `sweep`, the masked lanes that count are summed too.
  MaskedGradient summed_to(const ir::Ints& dims, const Sweep* sweep = nullptr) const;

  Term whole() const;

 private:
  void split(const ir::Ints& dims, std::vector<Condition>& mixed,
             std::vector<Condition>& kept) const;
};

}  // namespace deuteron::autodiff
