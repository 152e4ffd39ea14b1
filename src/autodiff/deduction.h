// What two executions of an access have in common, if they touch the same element.
#pragma once

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "autodiff/index_form.h"
#include "autodiff/iterations.h"

namespace deuteron::autodiff {

/// An execution is an iteration of each range around the access, and a lane of its tile. A quantity
/// is *shared* if it is known to be equal in the two.
///
/// Indices and bounds that were loaded are taken to differ if they were loaded from different
/// places, as in PyTorch's `index_put`; but not in two iterations of an inner loop, where the later
/// write reliably wins, unless some block size would make them two lanes of one.
class Deduction {
 public:
  Deduction(const Iterations& iterations, ir::Access access);

  /// These say what is shared.
  void assume_index(const IndexForm& form) { facts_.push_back({form, 0, Origin::Index}); }
  void assume_iteration(const ir::Range& range) { positions_.insert(range.position); }

  /// Both executions passed the access's mask, and the branches around it.
  void assume_conditions();

  void conclude();

  bool shares(const ir::Range& range) const { return positions_.contains(range.position); }
  bool shares_lanes() const;

 private:
  enum class Origin { Index, Loaded, Condition };

  /// The two values of `form` differ by at most `slack`.
  struct Fact {
    IndexForm form;
    int64_t slack = 0;
    Origin origin = Origin::Index;

    bool operator==(const Fact&) const = default;
  };

  /// A term that is not shared yet, or the sum of a position and a lane.
  struct Unknown {
    IndexForm::Summand term;
    const ir::Range* range = nullptr;
    int lane_dim = -1;
    double gap = 1;   // The least by which two values of it differ,
    double span = 0;  // and the most.
  };

  void learn(const Fact& fact);
  void collect_conditions(ir::Value* condition, const ir::Ints& dims, bool holds,
                          std::vector<IndexForm::Summand>& tests) const;
  void assume_window(const IndexForm::Summand& lower, const IndexForm::Summand& upper);

  const ir::Range* range_at(const ir::Value* position) const;
  bool is_shared(const IndexForm::Summand& term) const;
  bool is_loaded(const ir::Value* value);
  std::vector<Unknown> unknowns_of(const IndexForm& form) const;
  Unknown unknown_position(const ir::Range& range, const IndexForm::Summand& term,
                           const IndexForm& form) const;

  void solve(const Fact& fact);
  bool is_row_start(const Unknown& unknown, const Unknown& other) const;
  void share(const Unknown& unknown, Origin origin);
  bool share_position(const ir::Range& range, Origin origin, bool by_lanes = false);
  void share_atom(const IndexForm::Summand& term, Origin origin);
  bool shares_residue(ir::Value* value, const ir::Ints& dims, int64_t divisor) const;
  void trust(ir::Value* value, const ir::Ints& dims);

  const Iterations& iterations_;
  ir::Access access_;
  std::vector<ir::Range> ranges_;
  std::vector<Fact> facts_;
  std::unordered_set<const ir::Value*> positions_;
  std::unordered_set<int64_t> lanes_;
  std::vector<IndexForm::Summand> atoms_;
  std::vector<Origin> origins_;  // Of `atoms_`.
  std::vector<IndexForm::Summand> trusted_;
  std::unordered_map<const ir::Value*, bool> loaded_;
};

}  // namespace deuteron::autodiff
