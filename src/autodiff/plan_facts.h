// What the tensors of a launch plan are, when they are written, and which depend on wanted inputs.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/plan.h"

namespace deuteron::autodiff {

using plan::TensorSlot;

/// A tensor that is no view.
struct Base {
  enum class Kind { Input, Allocation, Yielded, Variable, Object };

  Kind kind = Kind::Allocation;
  ir::DType dtype = ir::DType::F32;
  std::vector<plan::Expr> sizes;  // A variable has none: it is only ever viewed.
  std::vector<plan::Expr> strides;
  bool is_viewed = false;
};

/// A tensor as a statement names it.
struct Operand {
  TensorSlot base = -1;
  std::optional<plan::View> view;
};

/// Visits the tensors and objects within a result.
void for_each_tensor(const plan::Result& result, const std::function<void(TensorSlot)>& visit);

/// The parts of a yield that have a tensor slot, depth first.
std::vector<const plan::Yield*> filled_by(const plan::Yield& yield);

/// Statements are known by their addresses, so `body` must outlive this. Throws if memory is shared
/// or reached in a way that would lose a gradient.
class PlanFacts {
 public:
  PlanFacts(const plan::Plan& plan, const plan::Block& body, const std::vector<ir::Kernel>& kernels,
            const std::vector<int>& wanted);

  Operand operand(TensorSlot slot) const;
  const Base& base(TensorSlot slot) const { return bases_.at(slot); }
  const std::map<TensorSlot, Base>& bases() const { return bases_; }

  /// The same number for a variable and all that it may stand for.
  TensorSlot family(TensorSlot base) const { return root_of(families_, base); }
  bool has_relatives(TensorSlot base) const { return with_relatives_.contains(family(base)); }
  /// The same number for all that may overlap.
  TensorSlot memory(TensorSlot base) const { return root_of(memories_, base); }

  /// Whether it may depend on a wanted input.
  bool varies_before(TensorSlot base, const plan::Statement& statement) const;
  bool varies_after(TensorSlot base, const plan::Statement& statement) const;

  bool writes(const plan::Statement& statement, TensorSlot base) const {
    return places_[numbers_.at(&statement)].written.contains(base);
  }

  /// Whether a later statement may write it, or with `inclusive` this one.
  bool changes_after(TensorSlot base, const plan::Statement& statement, bool inclusive) const;

  /// The bases that the statements under a loop or a branch name, and that are older than it.
  std::set<TensorSlot> named_under(const plan::Statement& statement) const;

  /// Those whose gradient a `Return` is given: what it returns, and the inputs that are written.
  std::set<TensorSlot> outputs_of(const plan::Statement& statement) const;

 private:
  struct Place {
    const plan::Statement* statement = nullptr;
    int last = 0;            // Of the statements under it.
    std::vector<int> loops;  // Round it, the outermost first.
    std::set<TensorSlot> named;
    std::set<TensorSlot> written;
  };

  static TensorSlot root_of(const std::map<TensorSlot, TensorSlot>& links, TensorSlot slot);
  static void link(std::map<TensorSlot, TensorSlot>& links, TensorSlot a, TensorSlot b);

  void read(const plan::Block& block, const std::vector<int>& loops);
  void read(const plan::Launch& launch, Place& place);
  void read(const plan::Callback& callback, int at);
  void define(TensorSlot slot, Base base, int at);
  int made_at(TensorSlot base, int at) const;
  int earliest_meeting(TensorSlot base, int at) const;
  bool mark_varied(TensorSlot base, int at);
  bool spread(int at);
  void check(int at) const;
  void check_inputs() const;

  const plan::Plan& plan_;
  const std::vector<ir::Kernel>& kernels_;
  std::map<TensorSlot, Base> bases_;
  /// The statements that make each base: several, if it follows a branch that may return.
  std::map<TensorSlot, std::vector<int>> makers_;
  std::map<TensorSlot, plan::View> views_;
  std::map<TensorSlot, TensorSlot> families_;
  std::map<TensorSlot, TensorSlot> memories_;
  std::set<TensorSlot> with_relatives_;
  std::vector<Place> places_;  // In program order.
  std::unordered_map<const plan::Statement*, int> numbers_;
  bool wants_empty_input_ = false;
  std::map<TensorSlot, int> varied_at_;  // By family: the first statement that it varies after.
};

/// Whether a call back runs under `torch.no_grad()` in the kernel's source.
bool stops_gradients(const plan::Callback& callback);

/// Whether a call back is just `member` of a tensor, as in "requires_grad" or "detach_()".
bool is_about_operand(const plan::Callback& callback, std::string_view member);

}  // namespace deuteron::autodiff
