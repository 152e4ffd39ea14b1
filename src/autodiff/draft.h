// The copy of a forward kernel that is prepared for the reverse sweep, and then read by it.
#pragma once

#include <unordered_map>
#include <vector>

#include "autodiff/bound_kernel.h"
#include "ir/rewrite.h"

namespace deuteron::autodiff {

/// What is known of a value of the draft.
struct Note {
  ir::Value* twin = nullptr;   // The equal value of the forward, if there is one.
  ir::Value* known = nullptr;  // An earlier value of the draft that is equal, and cheaper.
  bool is_constant = false;    // No gradient passes through it.
  bool is_statistic = false;   // It is saved wherever that is possible.
  bool is_reloaded = false;    // A load of what the forward has left in a tensor.
  /// A `Select` of -inf whose gradient is 0 in those lanes anyway.
  bool is_transparent = false;
  /// A cast whose rounding was that of other numbers, because it is now at another scale.
  bool is_rescaled = false;
};

/// The forward, the draft and the backward are three roots in one kernel, so that they share its
/// axes and parameters.
struct Draft {
  explicit Draft(const BoundKernel& original);

  ir::Kernel& kernel() { return bound.kernel; }
  const Note& note(const ir::Value* value) const;

  /// Says of `copy`, its results and its arguments what has been said of those of `original`.
  void inherit(const ir::Op* copy, const ir::Op* original);

  BoundKernel bound;
  ir::Op* forward = nullptr;
  ir::Op* root = nullptr;
  std::unordered_map<const ir::Value*, Note> notes;
  std::unordered_map<const ir::Op*, ir::Op*> twins;  // The forward's loops and branches.
};

/// The region of `parent` that holds `op`.
ir::Region& region_holding(ir::Op* parent, const ir::Op* op);

/// A tile, or a scalar, that is `number` in every lane.
ir::Value* filled(ir::Builder& builder, const ir::Type& type, double number);

}  // namespace deuteron::autodiff
