#include "autodiff/overlap.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "autodiff/deduction.h"
#include "autodiff/draft.h"
#include "passes/integer_facts.h"

namespace deuteron::autodiff {

using namespace ir;
using Summand = IndexForm::Summand;

namespace {

bool is_of_root(const Range& range) { return range.position->owner->kind == OpKind::Parallel; }

/// One for each dimension of the tensor. Along one that repeats its elements, all indices are the
/// same.
std::vector<IndexForm> forms_of(Access access) {
  std::vector<IndexForm> forms;
  for (const Index& index : access.indices()) {
    const Tensor* tensor = access.tensor();
    const bool repeats =
        tensor->strides[forms.size()]->as_int() == 0 && tensor->sizes[forms.size()]->as_int() != 1;
    forms.push_back(repeats ? IndexForm() : IndexForm(index, own_dims(access.value())));
  }
  return forms;
}

/// Adds the most that `term` can be, if that is known.
bool add_known_extreme(const Summand& term, IndexForm& bound) {
  const Bounds bounds = known_bounds(term.atom);
  const int64_t extreme = term.factor > 0 ? bounds.high : bounds.low;
  if (extreme < -Axis::kUnbounded || extreme > Axis::kUnbounded) return false;
  bound.constant += term.factor * extreme;
  return true;
}

/// The extreme values of an access's indices, while the first `held` ranges around it stand still.
class Extremes {
 public:
  Extremes(const Iterations& iterations, Access access, size_t held)
      : iterations_(iterations),
        access_(access),
        moving_(iterations.uses().ranges_around(access.op)) {
    moving_.erase(moving_.begin(), moving_.begin() + static_cast<ptrdiff_t>(held));
  }

  /// An upper bound of `sign * form`, in terms that stand still.
  std::optional<IndexForm> most(const IndexForm& form, int sign) const {
    IndexForm bound;
    bound.add(form, sign);
    for (size_t i = moving_.size(); i-- > 0;) remove_range(moving_[i], bound);
    for (const Summand& term : std::vector(bound.terms)) {
      if (!is_moving(term)) continue;
      bound.add({term.atom, term.dims, -term.factor});
      if (!add_extreme(term, bound)) return std::nullopt;
    }
    return bound;
  }

 private:
  bool is_moving(const Summand& term) const {
    return !term.dims.empty() || std::ranges::any_of(moving_, [&](const Range& range) {
      return iterations_.varies_with(term.atom, range);
    });
  }

  void remove_range(const Range& range, IndexForm& bound) const {
    const int64_t factor = bound.factor_of({range.position});
    if (factor == 0) return;
    bound.add({range.position, {}, -factor});
    bound.add(factor > 0 ? range.end : range.begin, {}, factor);
    if (factor > 0) bound.constant -= factor;
    const std::vector<Axis*>& axes = access_.value()->type.axes;
    const auto along = std::ranges::find(axes, range.axis);
    const Summand lane{nullptr, {along - axes.begin()}, -factor};
    if (along != axes.end() && bound.factor_of(lane) == factor &&
        iterations_.uses().range_of(range.axis, access_.op)->position == range.position) {
      bound.add(lane);
    }
  }

  bool add_extreme(const Summand& term, IndexForm& bound) const {
    if (term.atom == nullptr) {
      const Axis* axis = access_.value()->type.axes[term.dims[0]];
      if (term.factor < 0) return true;
      if (axis->length != nullptr) bound.add(axis->length, {}, term.factor);
      bound.constant += term.factor * (axis->length != nullptr ? -1 : axis->block - 1);
      return axis->block > 0;
    }
    return add_known_extreme(term, bound);
  }

  const Iterations& iterations_;
  Access access_;
  std::vector<Range> moving_;
};

/// Whether each value of `a` lies below each value of `b`.
bool lies_below(const Extremes& of_a, const IndexForm& a, const Extremes& of_b,
                const IndexForm& b) {
  std::optional<IndexForm> excess = of_a.most(a, 1);
  const std::optional<IndexForm> other = of_b.most(b, -1);
  if (!excess || !other) return false;
  excess->add(*other, 1);
  const auto is_bounded = [&](const Summand& term) { return add_known_extreme(term, *excess); };
  return std::ranges::all_of(excess->terms, is_bounded) && excess->constant < 0;
}

/// As 2 * i and 2 * j + 1 do.
bool interleave(const IndexForm& a, const IndexForm& b) {
  int64_t period = 0;
  for (const IndexForm* form : {&a, &b}) {
    for (const Summand& term : form->terms) period = std::gcd(period, term.factor);
  }
  return period > 1 && (a.constant - b.constant) % period != 0;
}

bool are_apart(const Iterations& iterations, Access a, Access b, size_t held) {
  const Extremes of_a(iterations, a, held);
  const Extremes of_b(iterations, b, held);
  const std::vector<IndexForm> first = forms_of(a);
  const std::vector<IndexForm> second = forms_of(b);
  for (size_t i = 0; i < first.size(); ++i) {
    if (interleave(first[i], second[i]) || lies_below(of_a, first[i], of_b, second[i]) ||
        lies_below(of_b, second[i], of_a, first[i])) {
      return true;
    }
  }
  return false;
}

/// The innermost op around both, if that is a branch with one of them on each side.
Op* branch_between(const Uses& uses, const Op* a, const Op* b) {
  while (!uses.is_inside(b, uses.parent(a))) a = uses.parent(a);
  Op* parent = uses.parent(a);
  while (uses.parent(b) != parent) b = uses.parent(b);
  return &region_holding(parent, a) != &region_holding(parent, b) ? parent : nullptr;
}

/// What the indices that two accesses have in common tell.
Deduction deduce_from_equal_indices(const Iterations& iterations, Access a, Access b,
                                    bool is_one_block) {
  Deduction deduction(iterations, a);
  for (const Range& range : iterations.uses().ranges_around(a.op)) {
    if (is_one_block && is_of_root(range)) deduction.assume_iteration(range);
  }
  const auto has_same_lanes = [&](const Summand& term) {
    return std::ranges::all_of(term.dims, [&](int64_t dim) {
      return a.value()->type.axes[dim] == b.value()->type.axes[dim];
    });
  };
  const std::vector<IndexForm> first = forms_of(a);
  const std::vector<IndexForm> second = forms_of(b);
  for (size_t i = 0; i < first.size() && a.tensor() == b.tensor(); ++i) {
    if (first[i] == second[i] && std::ranges::all_of(first[i].terms, has_same_lanes))
      deduction.assume_index(first[i]);
  }
  deduction.conclude();
  return deduction;
}

Overlap overlap_of(const Iterations& iterations, Access a, Access b, bool is_one_block) {
  std::vector<Range> common = iterations.uses().ranges_around(a.op);
  std::erase_if(common, [&](const Range& range) {
    return !iterations.uses().is_inside(b.op, range.position->owner);
  });
  const Deduction deduction = deduce_from_equal_indices(iterations, a, b, is_one_block);
  const auto open =
      std::ranges::find_if(common, [&](const Range& range) { return !deduction.shares(range); });
  if (const Op* branch = branch_between(iterations.uses(), a.op, b.op)) {
    const auto agrees = [&](const Range& range) {
      return deduction.shares(range) || !iterations.varies_with(branch->operands[0], range);
    };
    if (std::ranges::all_of(common, agrees)) return Overlap::None;
  }
  if (a.tensor() == b.tensor()) {
    if (are_apart(iterations, a, b, 0) || are_apart(iterations, a, b, open - common.begin()))
      return Overlap::None;
  }
  if (open == common.end()) return Overlap::InOneIteration;
  return is_of_root(*open) ? Overlap::Anywhere : Overlap::InOneBlock;
}

}  // namespace

Overlap overlap_with_itself(const Iterations& iterations, Access access) {
  Deduction deduction(iterations, access);
  for (const IndexForm& form : forms_of(access)) deduction.assume_index(form);
  deduction.assume_conditions();
  deduction.conclude();
  Overlap overlap = Overlap::None;
  for (const Range& range : iterations.uses().ranges_around(access.op)) {
    if (deduction.shares(range)) continue;
    if (is_of_root(range)) return Overlap::Anywhere;
    overlap = Overlap::InOneBlock;
    deduction.assume_iteration(range);
  }
  deduction.conclude();
  return deduction.shares_lanes() ? overlap : Overlap::Anywhere;
}

Overlap overlap_of(const Iterations& iterations, Access a, Access b) {
  return overlap_of(iterations, a, b, false);
}

bool may_precede(const Iterations& iterations, Access a, Access b) {
  const Overlap overlap = overlap_of(iterations, a, b, true);
  return overlap == Overlap::InOneIteration ? iterations.stands_before(a.op, b.op)
                                            : overlap != Overlap::None;
}

}  // namespace deuteron::autodiff
