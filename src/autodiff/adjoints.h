// The gradients that a sweep has found so far.
#pragma once

#include <unordered_map>
#include <utility>
#include <vector>

#include "ir/builder.h"

namespace deuteron::autodiff {

/// `factor * value`. The factor is applied as late as possible: after dots, and after loops.
struct Gradient {
  ir::Value* value = nullptr;
  double factor = 1;

  /// The tile that gives this gradient when multiplied by `other`.
  ir::Value* over(ir::Builder& builder, double other) const;
  ir::Value* whole(ir::Builder& builder) const { return over(builder, 1); }
};

/// By the forward's values.
class Gradients {
 public:
  /// Its value is null if the gradient is zero.
  Gradient of(const ir::Value* value) const;

  void add(ir::Builder& builder, ir::Value* value, Gradient term);
  /// Keeps the factor.
  void replace(const ir::Value* value, ir::Value* tile) { sums_.at(value).value = tile; }
  void erase(const ir::Value* value) { sums_.erase(value); }

  /// In the order in which they first had a gradient.
  std::vector<std::pair<ir::Value*, Gradient>> all() const;

 private:
  std::unordered_map<const ir::Value*, Gradient> sums_;
  std::vector<ir::Value*> order_;
};

}  // namespace deuteron::autodiff
