// What encloses an op, and what a value is computed from.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ir/rewrite.h"

namespace deuteron::autodiff {

/// A range of the root, a loop, or one side of a branch.
struct Scope {
  ir::Op* op = nullptr;
  ir::Range range;  // Empty for a branch.
  int side = 0;     // The region of `op`.

  bool is_branch() const { return op->kind == ir::OpKind::If; }
  bool is_root() const { return op->kind == ir::OpKind::Parallel; }
  /// Whether its iterations are tiles that may have several lanes.
  bool is_tiled() const { return range.axis != nullptr && range.axis->block != 1; }
  ir::Region& region() const { return op->regions[side]; }
};

/// The outermost comes first.
std::vector<Scope> scopes_of(const ir::Uses& uses, const ir::Op* op);

/// A constant or a parameter.
inline bool is_given(const ir::Value* value) {
  return value->def == nullptr && value->owner == nullptr;
}
inline bool has_given_bounds(const ir::Range& range) {
  return is_given(range.begin) && is_given(range.end);
}

/// Whether the backward may give the axis any block size.
bool is_free(const ir::Axis* axis);

/// The length of a range, or a guess at it.
int64_t likely_length(const ir::Range& range);

/// The length of a slice: a constant or a parameter.
ir::Value* slice_length(const ir::Kernel& kernel, const ir::Axis* axis);

/// The values that `op` and its regions take from outside.
std::vector<ir::Value*> free_values(ir::Op* op);

/// All that some values are computed from. It ends at the arguments of the regions round them.
class Cone {
 public:
  explicit Cone(const std::vector<ir::Value*>& values);

  /// Each comes after those that it uses.
  const std::vector<ir::Op*>& ops() const { return ops_; }
  bool has(const ir::Op* op) const { return members_.contains(op); }
  /// Looks into regions too.
  bool has(ir::OpKind kind) const { return kinds_.contains(kind); }
  bool uses(const ir::Value* value) const { return inputs_.contains(value); }
  bool has_axis(const ir::Axis* axis) const { return axes_.contains(axis); }
  bool has_carries() const { return has_carries_; }

  /// Whether the values may differ between the iterations of a range round them.
  bool follows(const Scope& scope) const;

 private:
  void add(ir::Op* op);

  std::vector<ir::Op*> ops_;
  std::unordered_set<const ir::Op*> members_;
  std::set<ir::OpKind> kinds_;
  std::unordered_set<const ir::Value*> inputs_;
  std::unordered_set<const ir::Axis*> axes_;
  bool has_carries_ = false;
};

/// Appends what is needed to compute `value` under the stand-ins of `map`, and gives its copy.
ir::Value* recompute(ir::Builder& builder, ir::Value* value, ir::ValueMap& map);

/// `constant + sum(factor * atom)`, of integers that do not wrap.
struct Affine {
  std::vector<std::pair<ir::Value*, int64_t>> terms;
  int64_t constant = 0;

  Affine(int64_t constant = 0) : constant(constant) {}
  explicit Affine(ir::Value* value);

  Affine plus(const Affine& other, int64_t factor = 1) const;
  int64_t factor_of(const ir::Value* atom) const;
  Affine without(const ir::Value* atom) const;
  std::optional<int64_t> as_constant() const;
  bool is_given() const;

  bool operator==(const Affine& other) const { return plus(other, -1).as_constant() == 0; }

  /// In the index dtype, with the atoms that `stand_in` gives.
  ir::Value* emit(ir::Builder& builder,
                  const std::function<ir::Value*(ir::Value*)>& stand_in) const;
};

/// The operands of nested `Min` or `Max` ops.
std::vector<ir::Value*> extremes_of(ir::Value* value, ir::OpKind kind);

/// Makes each lane of `axis` under `op` stand for the one `offset` further on, in the accesses and
/// the lane indices. `moved` is `position + offset`, and serves where just that is needed.
void shift_lanes(ir::Kernel& kernel, ir::Region& region, const ir::Axis* axis, ir::Value* offset,
                 const ir::Value* position, ir::Value* moved);

}  // namespace deuteron::autodiff
