// The loops around an op, and the values that change from one of their iterations to the next.
#pragma once

#include <set>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ir/rewrite.h"

namespace deuteron::autodiff {

/// It describes the kernel as it was when this was made.
class Iterations {
 public:
  explicit Iterations(const ir::Kernel& kernel);

  /// Whether loaded indices are taken to differ between all tiles of an inner loop.
  bool trusts_tiles = false;

  const ir::Uses& uses() const { return uses_; }

  /// Whether `value` may differ between two iterations that differ in `range` alone.
  bool varies_with(const ir::Value* value, const ir::Range& range) const;

  /// Whether `a` comes first in the kernel's text.
  bool stands_before(const ir::Op* a, const ir::Op* b) const {
    return places_.at(a) < places_.at(b);
  }

 private:
  using Values = std::unordered_set<const ir::Value*>;

  void spread(const ir::Region& region, const ir::Range& range, Values& varying) const;

  ir::Uses uses_;
  std::set<int> written_;
  std::unordered_map<const ir::Op*, size_t> places_;
  mutable std::unordered_map<const ir::Value*, Values> varying_;  // By the range's position.
};

/// Whether the range has at most one iteration.
bool runs_once(const ir::Range& range);

}  // namespace deuteron::autodiff
