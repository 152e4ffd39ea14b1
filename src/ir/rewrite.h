// Walking, copying and rewriting regions.
#pragma once

#include <functional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ir/builder.h"
#include "ir/ir.h"

namespace deuteron::ir {

/// Visits `op`, then the ops of its regions, in program order.
void walk(Op* op, const std::function<void(Op*)>& visit);

/// Whether `op`, or any op under it, passes `test`.
bool contains(Op* op, const std::function<bool(Op*)>& test);

/// The ops of one kind at or under `op`, in program order.
std::vector<Op*> ops_of_kind(Op* op, OpKind kind);

/// Whether the op itself is a store, an atomic, a print or assembly that is not pure.
bool acts_on_the_world(const Op* op);

/// Visits every operand and yield at or under `op`; `visit` may change it.
void for_each_use(Op* op, const std::function<void(Value*&)>& visit);

/// Adds to `values` the results of each op of `region` that depends on one of them.
void add_dependents(const Region& region, std::unordered_set<const Value*>& values);

/// Stand-ins for values; a value without one stands for itself.
class ValueMap {
 public:
  void set(Value* from, Value* to) { map_[from] = to; }
  void set(const std::vector<Value*>& from, const std::vector<Value*>& to);
  bool contains(Value* value) const { return map_.contains(value); }
  Value* operator()(Value* value) const;
  std::vector<Value*> operator()(std::vector<Value*> values) const;

 private:
  std::unordered_map<Value*, Value*> map_;
};

/// Appends a deep copy of `op` that uses `map`'s stand-ins, and adds its values to `map`.
Op* clone(Builder& builder, const Op* op, ValueMap& map);
/// The same, but `copy_inner` appends what stands for each op of its regions.
Op* clone(Builder& builder, const Op* op, ValueMap& map,
          const std::function<void(Builder&, Op*)>& copy_inner);

void replace_uses(Op* under, const ValueMap& map);

/// In the types of the values made at or under `under`. Loops keep the axes that they run over.
void replace_axis(Op* under, Axis* from, Axis* to);

/// Replaces the ops of `region` with what `visit` appends for each, in order. The region keeps its
/// old ops until the end, so `visit` may ask about the whole kernel, but must not change that list.
void rebuild(Kernel& kernel, Region& region, const std::function<void(Op*, Builder&)>& visit);

/// Rebuilds every region of the kernel in program order. For each op, with its operands already
/// replaced and its own regions already rebuilt, `rule` either returns false, which keeps the op
/// after whatever `rule` appended, or returns true after setting a stand-in for each used result.
/// As in `rebuild`, the regions around the op still hold their old ops.
void rewrite(Kernel& kernel, const std::function<bool(Op*, Builder&, ValueMap&)>& rule);

/// Who uses and who encloses what. It describes the kernel as it was when this was made.
class Uses {
 public:
  explicit Uses(const Kernel& kernel);

  /// One entry a use. A yield counts as a use by the op that owns the region.
  const std::vector<Op*>& of(const Value* value) const;

  /// The op whose region holds `op`; null for the root.
  Op* parent(const Op* op) const;

  bool is_inside(const Op* op, const Op* ancestor) const;

  /// Those of the root and the loops around `op`, outermost first.
  std::vector<Range> ranges_around(const Op* op) const;

  /// The innermost loop over `axis` around `op`, which gives the axis its mask there. A
  /// slice with a `length` counts as a loop that runs once, from the constant 0.
  std::optional<Range> range_of(const Axis* axis, const Op* op) const;

 private:
  Value* zero_;
  std::unordered_map<const Value*, std::vector<Op*>> users_;
  std::unordered_map<const Op*, Op*> parents_;
};

}  // namespace deuteron::ir
