#include "autodiff/skipped_work.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "autodiff/index_form.h"
#include "passes/access_facts.h"
#include "passes/effects.h"
#include "passes/integer_facts.h"

namespace deuteron::autodiff {

using namespace ir;
using Summand = IndexForm::Summand;

namespace {

constexpr int kMostSteps = 2048;  // Shared subexpressions could otherwise take exponential time.

bool is_order(const Op* op) {
  return (op->kind == OpKind::Lt || op->kind == OpKind::Le) && is_int(op->operands[0]->dtype());
}

/// `a - b - gap`, of operands of an op whose dimensions run along `dims`.
IndexForm excess(Value* a, Value* b, int64_t gap, const Ints& dims = {}) {
  IndexForm form(a, a->is_scalar() ? Ints{} : dims);
  form.add(b, b->is_scalar() ? Ints{} : dims, -1);
  form.constant -= gap;
  return form;
}

/// What is not negative just where an `is_order` op gives `wanted`.
IndexForm margin_of(const Op* op, bool wanted, const Ints& dims = {}) {
  return excess(op->operands[wanted ? 1 : 0], op->operands[wanted ? 0 : 1],
                wanted == (op->kind == OpKind::Lt) ? 1 : 0, dims);
}

/// Tells what holds in all valid lanes, if some forms of scalars are not negative. Along `narrowed`
/// only the first lane counts.
class Prover {
 public:
  Prover(const Iterations& iterations, int& steps_left, std::vector<IndexForm> facts = {},
         const Axis* narrowed = nullptr)
      : iterations_(iterations),
        steps_left_(steps_left),
        facts_(std::move(facts)),
        narrowed_(narrowed) {}

  bool keeps_carries(Loop loop) const {
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      if (!equals(loop.next(i), loop.carried(i))) return false;
    }
    return true;
  }

  bool writes_nothing(const Region& region) const {
    const auto writes = [&](Op* op) {
      if (!has_effect(op)) return false;
      const Access access{op};
      return !is_access(op->kind) ||
             !(holds(access.mask(), false) ||
               (only_adds(access, iterations_.uses()) && is_filled(access.value(), 0)));
    };
    return std::ranges::none_of(region.ops, [&](Op* op) { return contains(op, writes); });
  }

  /// Whether `side` would do the same as the other side, wherever that is taken.
  bool can_stand_in(const Op* branch, int side) const {
    const Region& own = branch->regions[side];
    const Region& other = branch->regions[1 - side];
    return std::ranges::none_of(other.ops, contains_effect) &&
           in_each_case(branch->operands[0], side == 1, [&](const Prover& there) {
             return there.writes_nothing(own) &&
                    std::ranges::equal(own.yields, other.yields,
                                       [&](Value* a, Value* b) { return there.equals(a, b); });
           });
  }

  bool holds(Value* condition, bool wanted) const {
    using enum OpKind;
    const Op* op = condition->def;
    if (op == nullptr || --steps_left_ < 0) return condition->as_int() == (wanted ? 1 : 0);
    const std::vector<Value*>& x = op->operands;
    if (op->kind == Broadcast || op->kind == Not) return holds(x[0], wanted != (op->kind == Not));
    if (op->kind == (wanted ? And : Or)) return holds(x[0], wanted) && holds(x[1], wanted);
    if (op->kind == (wanted ? Or : And)) return holds(x[0], wanted) || holds(x[1], wanted);
    const Ints dims = own_dims(condition);
    if (is_order(op)) return follows(margin_of(op, wanted, dims), op);
    return op->kind == (wanted ? Ne : Eq) && is_int(x[0]->dtype()) &&
           (follows(excess(x[0], x[1], 1, dims), op) || follows(excess(x[1], x[0], 1, dims), op));
  }

 private:
  bool in_each_case(Value* condition, bool wanted,
                    const std::function<bool(const Prover&)>& test) const {
    if (--steps_left_ < 0) return false;
    if (condition->is(OpKind::Not)) return in_each_case(condition->def->operands[0], !wanted, test);
    if (condition->is(wanted ? OpKind::Or : OpKind::And)) {
      return std::ranges::all_of(condition->def->operands,
                                 [&](Value* part) { return in_each_case(part, wanted, test); });
    }
    Prover there = *this;
    there.assume(condition, wanted);
    return test(there);
  }

  void assume(const Value* condition, bool wanted) {
    const Op* op = condition->def;
    if (op == nullptr || --steps_left_ < 0) return;
    if (is_order(op)) facts_.push_back(margin_of(op, wanted));
    if (op->kind == OpKind::Not || op->kind == (wanted ? OpKind::And : OpKind::Or)) {
      for (const Value* part : op->operands) assume(part, wanted != (op->kind == OpKind::Not));
    }
  }

  /// Whether `test` holds of what a select or a branch gives.
  bool holds_of_choice(const Value* value, const std::function<bool(Value*)>& test) const {
    const Op* op = value->def;
    const bool is_select = op->kind == OpKind::Select;
    const auto place = std::ranges::find(op->results, value) - op->results.begin();
    const auto passes = [&](int side) {
      return test(is_select ? op->operands[1 + side] : op->regions[side].yields[place]);
    };
    const auto prevails = [&](int side) {
      return holds(op->operands[0], side == 0) || (!is_select && can_stand_in(op, side));
    };
    const bool first = passes(0);
    const bool second = passes(1);
    return first && second ? true : (first || second) && prevails(first ? 0 : 1);
  }

  bool equals(Value* value, Value* other) const {
    using enum OpKind;
    Op* op = value->def;
    if (value == other || op == nullptr || --steps_left_ < 0) return value == other;
    const std::vector<Value*>& x = op->operands;
    const auto but_for = [&](double identity) {
      return (equals(x[0], other) && is_filled(x[1], identity)) ||
             (op->kind != Sub && equals(x[1], other) && is_filled(x[0], identity));
    };
    // clang-format off
    switch (op->kind) {
      case Add: case Sub: return but_for(0);
      case Mul: return but_for(1);
      case Max: return but_for(-HUGE_VAL);
      case Dot: return equals(x[2], other) && (is_filled(x[0], 0) || is_filled(x[1], 0));
      case Select: case If: return holds_of_choice(value, [&](Value* it) { return equals(it, other); });
      case For: return keeps_carries({op}) && equals(Loop{op}.init(std::ranges::find(op->results, value) - op->results.begin()), other);
      default: return false;
    }
    // clang-format on
  }

  /// `filler` is 0, 1 or -inf. What scales -inf is taken to be positive.
  bool is_filled(Value* value, double filler) const {
    using enum OpKind;
    if (value->dtype() == DType::Bool) return filler >= 0 && holds(value, filler == 1);
    Op* op = value->def;
    if (op == nullptr || --steps_left_ < 0) return value->as_float() == filler;
    const auto has = [&](int i) { return is_filled(op->operands[i], filler); };
    const bool is_zero = filler == 0;
    // clang-format off
    switch (op->kind) {
      case Broadcast: case StraightThrough: return has(0);
      case Cast: return (filler >= 0 || !is_fp8(value->dtype())) && has(0);
      case Select: case If: return holds_of_choice(value, [&](Value* it) { return is_filled(it, filler); });
      case Load: return is_zero && holds(Access{op}.mask(), false);
      case Exp: case Exp2: return is_zero && is_filled(op->operands[0], -HUGE_VAL);
      case Neg: case Abs: case Tanh: return is_zero && has(0);
      case Add: return is_zero ? has(0) && has(1) : filler < 0 && (has(0) || has(1));
      case Sub: return filler <= 0 && has(0) && (!is_zero || has(1));
      case Mul: return filler <= 0 && (has(0) || has(1));
      case Div: return filler <= 0 && has(0);
      case Max: return has(1) && (has(0) || is_filled(op->operands[0], -HUGE_VAL));
      case Min: return has(0) && has(1);
      case Reduce: return filler <= 0 && combiner_of(op) == (is_zero ? Add : Max) && has(0);
      case Dot: return filler <= 0 && has(2) && (!is_zero || has(0) || has(1));
      default: return false;
    }
    // clang-format on
  }

  /// Whether a fact shows that `form`, in the lanes of `op`, is not negative.
  bool follows(const IndexForm& form, const Op* op) const {
    return std::ranges::any_of(facts_, [&](const IndexForm& fact) {
      IndexForm rest = form;
      rest.add(fact, -1);
      return is_never_negative(rest, op);
    });
  }

  /// The term to take apart next: the latest, since no part of another can cancel it.
  const Summand* compound_of(const IndexForm& form) const {
    const Summand* latest = nullptr;
    for (const Summand& term : form.terms) {
      const Value* atom = term.atom;
      if (atom == nullptr) continue;
      const int64_t divisor =
          atom->is(OpKind::FloorDiv) ? atom->def->operands[1]->as_int().value_or(0) : 0;
      const bool is_compound = atom->is(OpKind::Min) || atom->is(OpKind::Max) ||
                               atom->is(OpKind::Abs) || (divisor > 0 && term.factor % divisor == 0);
      if (is_compound &&
          (latest == nullptr || iterations_.stands_before(latest->atom->def, atom->def)))
        latest = &term;
    }
    return latest;
  }

  bool is_never_negative(const IndexForm& form, const Op* op) const {
    if (--steps_left_ < 0) return false;
    const Summand* term = compound_of(form);
    if (term == nullptr) return least_of(form, op) >= 0;
    const Op* compound = term->atom->def;
    const auto holds_with = [&](int operand, int64_t factor, int64_t offset = 0) {
      Value* part = compound->operands[operand];
      IndexForm simpler = form;
      simpler.add({term->atom, term->dims, -term->factor});
      simpler.add(part, operand_dims(compound, part, term->dims), factor);
      simpler.constant += factor * offset;
      return is_never_negative(simpler, op);
    };
    if (compound->kind == OpKind::FloorDiv) {
      const int64_t divisor = compound->operands[1]->as_int().value();
      return holds_with(0, term->factor / divisor, term->factor > 0 ? 1 - divisor : 0);
    }
    if (compound->kind == OpKind::Abs) {
      return term->factor > 0 ? holds_with(0, term->factor) || holds_with(0, -term->factor)
                              : holds_with(0, term->factor) && holds_with(0, -term->factor);
    }
    if ((compound->kind == OpKind::Min) == (term->factor > 0))
      return holds_with(0, term->factor) && holds_with(1, term->factor);
    return holds_with(0, term->factor) || holds_with(1, term->factor);
  }

  double least_of(IndexForm form, const Op* op) const {
    for (const Summand& term : std::vector(form.terms)) {
      if (term.atom != nullptr || term.factor > 0) continue;
      const Axis* axis = op->result()->type.axes[term.dims[0]];
      if (axis == narrowed_) continue;
      if (const std::optional<Range> range = iterations_.uses().range_of(axis, op)) {
        form.add(excess(range->stop, range->position, 1), term.factor);
      } else if (axis->block > 0) {
        form.constant += term.factor * (axis->block - 1);
      } else {
        return -HUGE_VAL;
      }
    }
    auto least = static_cast<double>(form.constant);
    for (const Summand& term : form.terms) {
      if (term.atom == nullptr) continue;
      Bounds bounds = known_bounds(term.atom);
      // Masked lanes may wrap, so `known_bounds` says less of a quotient of indices.
      if (const Op* def = term.atom->def; term.atom->is(OpKind::FloorDiv) &&
                                          def->operands[1]->as_int() > 0 &&
                                          least_of({def->operands[0], term.dims}, op) >= 0) {
        bounds.low = std::max<int64_t>(bounds.low, 0);
      }
      least += static_cast<double>(term.factor) *
               static_cast<double>(term.factor > 0 ? bounds.low : bounds.high);
    }
    return least;
  }

  const Iterations& iterations_;
  int& steps_left_;
  std::vector<IndexForm> facts_;
  const Axis* narrowed_;
};

}  // namespace

bool is_idle_beyond(const Iterations& iterations, Loop loop, Value* bound, bool is_begin) {
  const Range range = loop.range();
  const IndexForm fact = !is_begin               ? excess(range.position, bound, 0)
                         : range.axis == nullptr ? excess(bound, range.position, 1)
                                                 : excess(bound, range.stop, 0);
  int steps_left = kMostSteps;
  const Prover prover(iterations, steps_left, {fact});
  return prover.writes_nothing(loop.body()) && prover.keeps_carries(loop);
}

bool is_shortcut(const Iterations& iterations, Op* branch) {
  int steps_left = kMostSteps;
  const Prover prover(iterations, steps_left);
  return prover.can_stand_in(branch, 0) || prover.can_stand_in(branch, 1);
}

bool holds_at_first(const Iterations& iterations, Loop loop, Value* condition, bool wanted) {
  const Range range = loop.range();
  int steps_left = kMostSteps;
  return Prover(iterations, steps_left, {excess(range.begin, range.position, 0)}, range.axis)
      .holds(condition, wanted);
}

}  // namespace deuteron::autodiff
