// Which tiles get a buffer.
#pragma once

#include <set>
#include <unordered_map>

#include "ir/ir.h"
#include "ir/rewrite.h"

namespace deuteron::cpu {

/// Whether a lane of the result follows from single lanes of the operands.
bool is_lanewise(const ir::Op* op);

/// Rough cycles for one vector of a lanewise op.
int cycles_of(const ir::Op* op);

/// A lanewise op is fused by default: each loop nest that needs its lanes computes them, in
/// registers. Its result is stored in scratch memory instead if that would repeat costly work, or
/// move a load past a store, or if an op reads it by position, as a reshape or a scan does. The
/// results of other ops are always stored.
///
/// The plan does not depend on block sizes, so the cost model can use it too.
class StoragePlan {
 public:
  explicit StoragePlan(const ir::Kernel& kernel);

  bool is_fused(const ir::Value* value) const { return fused_.contains(value); }

  /// How many loop nests compute a value.
  size_t evaluations(const ir::Value* value) const;

  /// Whether a loop's next value can overwrite the carried one.
  bool updates_in_place(ir::Loop loop, size_t carry) const;

 private:
  struct Demand {
    std::set<const ir::Op*> nests;  // Named by the op that each one serves.
    bool repeated = false;          // One nest would compute a lane several times.
    bool needs_buffer = false;
    int depth = 0;  // Of the longest chain of fused ops that it feeds.
  };

  Demand demand_for(const ir::Op* op) const;
  bool loop_separates(const ir::Op* def, const ir::Op* user) const;

  ir::Uses uses_;
  std::unordered_map<const ir::Value*, Demand> fused_;
};

}  // namespace deuteron::cpu
