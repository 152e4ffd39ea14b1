#include "autodiff/deduction.h"

#include <algorithm>
#include <cmath>

#include "autodiff/draft.h"
#include "passes/integer_facts.h"

namespace deuteron::autodiff {

using namespace ir;
using Summand = IndexForm::Summand;

namespace {

double span_of(int64_t low, int64_t high) {
  return static_cast<double>(high) - static_cast<double>(low);
}

bool has_like(const std::vector<Summand>& terms, const Summand& term) {
  return std::ranges::any_of(terms, [&](const Summand& other) { return other.is_like(term); });
}

/// What `value` is wherever it lies from `low` to `high`, without the clamps that are wider.
Value* unclamped(Value* value, int64_t low, int64_t high) {
  while (value->def != nullptr && is_pointwise(value->def->kind)) {
    const Op* op = value->def;
    const auto limit = op->operands.back()->as_int();
    const bool is_wider = limit && ((op->kind == OpKind::Min && *limit > high) ||
                                    (op->kind == OpKind::Max && *limit < low));
    const bool is_exact = op->kind == OpKind::Cast && is_signed_int(op->operands[0]->dtype()) &&
                          size_bytes(value->dtype()) >= 4;
    if (!is_wider && !is_exact) break;
    value = op->operands[0];
  }
  return value;
}

}  // namespace

Deduction::Deduction(const Iterations& iterations, Access access)
    : iterations_(iterations),
      access_(access),
      ranges_(iterations.uses().ranges_around(access.op)) {
  const std::vector<Axis*>& axes = access.value()->type.axes;
  for (size_t dim = 0; dim < axes.size(); ++dim) {
    if (axes[dim]->block == 1) lanes_.insert(static_cast<int64_t>(dim));
  }
  for (const Range& range : ranges_) {
    if (runs_once(range) && range.begin->def == nullptr && range.begin->owner == nullptr)
      assume_iteration(range);
  }
}

bool Deduction::shares_lanes() const { return lanes_.size() == access_.value()->type.axes.size(); }

void Deduction::learn(const Fact& fact) {
  if (std::ranges::count(facts_, fact) == 0) facts_.push_back(fact);
}

/// Gives the comparisons that `condition` implies, each with the factor 1 if it holds and else -1.
void Deduction::collect_conditions(Value* condition, const Ints& dims, bool holds,
                                   std::vector<Summand>& tests) const {
  constexpr size_t kMostTests = 64;
  const Op* op = condition->def;
  if (op == nullptr || tests.size() >= kMostTests) return;
  if (is_comparison(op->kind)) {
    if (is_int(op->operands[0]->dtype())) tests.push_back({condition, dims, holds ? 1 : -1});
  } else if (op->kind == OpKind::Broadcast || op->kind == OpKind::Not ||
             op->kind == (holds ? OpKind::And : OpKind::Or)) {
    for (Value* operand : op->operands) {
      collect_conditions(operand, operand_dims(op, operand, dims),
                         holds != (op->kind == OpKind::Not), tests);
    }
  }
}

void Deduction::assume_conditions() {
  std::vector<Summand> tests;
  collect_conditions(access_.mask(), own_dims(access_.mask()), true, tests);
  const Uses& uses = iterations_.uses();
  for (const Op* op = access_.op; Op* parent = uses.parent(op); op = parent) {
    if (parent->kind != OpKind::If) continue;
    const bool holds = &region_holding(parent, op) == parent->regions.data();
    collect_conditions(parent->operands[0], {}, holds, tests);
  }
  for (const Summand& test : tests) {
    const Op* op = test.atom->def;
    if (op->kind == (test.factor > 0 ? OpKind::Eq : OpKind::Ne)) {
      IndexForm difference(op->operands[0], operand_dims(op, op->operands[0], test.dims));
      difference.add(op->operands[1], operand_dims(op, op->operands[1], test.dims), -1);
      learn({difference, 0, Origin::Condition});
    }
    for (const Summand& other : tests) assume_window(test, other);
  }
}

/// From `low <= x` and `x <= high`, for constants.
void Deduction::assume_window(const Summand& lower, const Summand& upper) {
  const Op* above = lower.atom->def;
  const Op* below = upper.atom->def;
  const auto is_order = [](const Op* op) {
    return op->kind == OpKind::Lt || op->kind == OpKind::Le;
  };
  if (lower.factor < 0 || upper.factor < 0 || !is_order(above) || !is_order(below)) return;
  Value* x = above->operands[1];
  const auto first = above->operands[0]->as_int();
  const auto last = below->operands[1]->as_int();
  if (!first || !last || x != below->operands[0] || lower.dims != upper.dims ||
      std::abs(span_of(*first, *last)) > Axis::kUnbounded) {
    return;
  }
  const int64_t low = *first + (above->kind == OpKind::Lt ? 1 : 0);
  const int64_t high = *last - (below->kind == OpKind::Lt ? 1 : 0);
  learn({IndexForm(unclamped(x, low, high), lower.dims), high - low, Origin::Condition});
}

void Deduction::conclude() {
  const auto knowledge = [&] {
    return facts_.size() + positions_.size() + lanes_.size() + atoms_.size();
  };
  for (size_t before = 0; before != knowledge();) {
    before = knowledge();
    for (size_t i = 0; i < facts_.size(); ++i) solve(Fact(facts_[i]));
    // A quotient tells more once its residue is shared too.
    for (size_t i = 0; i < atoms_.size(); ++i) share_atom(Summand(atoms_[i]), origins_[i]);
  }
}

const Range* Deduction::range_at(const Value* position) const {
  const auto found = std::ranges::find(ranges_, position, &Range::position);
  return found == ranges_.end() ? nullptr : &*found;
}

bool Deduction::is_shared(const Summand& term) const {
  if (term.atom != nullptr && (positions_.contains(term.atom) || has_like(atoms_, term)))
    return true;
  if (!std::ranges::all_of(term.dims, [&](int64_t dim) { return lanes_.contains(dim); }))
    return false;
  return term.atom == nullptr || std::ranges::all_of(ranges_, [&](const Range& range) {
           return shares(range) || !iterations_.varies_with(term.atom, range);
         });
}

bool Deduction::is_loaded(const Value* value) {
  Op* op = value->def;
  if (op == nullptr) return false;
  if (const auto found = loaded_.find(value); found != loaded_.end()) return found->second;
  bool result = false;
  walk(op, [&](const Op* inner) { result |= is_access(inner->kind); });
  result = result || std::ranges::any_of(op->operands, [&](Value* x) { return is_loaded(x); });
  return loaded_[value] = result;
}

Deduction::Unknown Deduction::unknown_position(const Range& range, const Summand& term,
                                               const IndexForm& form) const {
  Unknown unknown{term, &range};
  unknown.span = span_of(known_bounds(range.begin).low, known_bounds(range.end).high) - 1;
  const std::vector<Axis*>& axes = access_.value()->type.axes;
  for (size_t dim = 0; dim < axes.size() && unknown.lane_dim < 0; ++dim) {
    const Summand lane{nullptr, {static_cast<int64_t>(dim)}};
    if (axes[dim] == range.axis && !is_shared(lane) && form.factor_of(lane) == term.factor &&
        iterations_.uses().range_of(range.axis, access_.op)->position == range.position) {
      unknown.lane_dim = static_cast<int>(dim);
    }
  }
  const IndexForm begin(range.begin, {});
  const auto shared = [&](const Summand& part) { return is_shared(part); };
  if (unknown.lane_dim < 0 && std::ranges::all_of(begin.terms, shared)) {
    unknown.gap = static_cast<double>(std::max<int64_t>(range.stride(), 1));
  }
  return unknown;
}

std::vector<Deduction::Unknown> Deduction::unknowns_of(const IndexForm& form) const {
  std::vector<Unknown> unknowns;
  for (const Summand& term : form.terms) {
    if (term.atom == nullptr || is_shared(term)) continue;
    if (const Range* range = range_at(term.atom)) {
      unknowns.push_back(unknown_position(*range, term, form));
    } else {
      const Bounds bounds = known_bounds(term.atom);
      unknowns.push_back({.term = term, .span = span_of(bounds.low, bounds.high)});
    }
  }
  for (const Summand& term : form.terms) {
    if (term.atom != nullptr || is_shared(term)) continue;
    const int dim = static_cast<int>(term.dims[0]);
    if (std::ranges::count(unknowns, dim, &Unknown::lane_dim) > 0) continue;
    const int64_t block = access_.value()->type.axes[dim]->block;
    const double span = block > 0 ? span_of(1, block) : HUGE_VAL;
    unknowns.push_back({.term = term, .lane_dim = dim, .span = span});
  }
  return unknowns;
}

/// A term is shared if the others together cannot make up for a change in it.
void Deduction::solve(const Fact& fact) {
  const std::vector<Unknown> unknowns = unknowns_of(fact.form);
  const auto weight = [](const Unknown& x) { return std::abs(static_cast<double>(x.term.factor)); };
  for (const Unknown& unknown : unknowns) {
    auto rest = static_cast<double>(fact.slack);
    for (const Unknown& other : unknowns) {
      if (&other == &unknown) continue;
      if (unknowns.size() > 2 || fact.slack > 0 || !is_row_start(unknown, other))
        rest += weight(other) * other.span;
    }
    if (weight(unknown) * unknown.gap > rest) share(unknown, fact.origin);
    if (fact.origin != Origin::Condition && unknown.term.atom != nullptr)
      trust(unknown.term.atom, unknown.term.dims);
  }
}

/// In `row * width + column`, where the column is known to lie below the width.
bool Deduction::is_row_start(const Unknown& unknown, const Unknown& other) const {
  const Value* product = unknown.term.atom;
  if (product == nullptr || !product->is(OpKind::Mul) || unknown.term.factor != other.term.factor)
    return false;
  const Value* width = nullptr;
  if (other.range != nullptr && known_bounds(other.range->begin).low >= 0) {
    width = other.range->end;
  } else if (other.term.atom == nullptr) {
    width = access_.value()->type.axes[other.lane_dim]->length;
  }
  return width != nullptr && width->def == nullptr && width->owner == nullptr &&
         std::ranges::count(product->def->operands, width) > 0;
}

void Deduction::share(const Unknown& unknown, Origin origin) {
  if (unknown.range != nullptr) {
    if (!share_position(*unknown.range, origin, unknown.lane_dim >= 0)) return;
  } else if (unknown.term.atom != nullptr) {
    share_atom(unknown.term, origin);
  }
  if (unknown.lane_dim >= 0) lanes_.insert(unknown.lane_dim);
}

/// Two executions are at the same place in the range. Says if that makes them one iteration of it.
bool Deduction::share_position(const Range& range, Origin origin, bool by_lanes) {
  const bool is_ordered = range.position->owner->kind == OpKind::For &&
                          (!by_lanes || (range.stride() > 0 && !iterations_.trusts_tiles));
  if (origin == Origin::Loaded && is_ordered) return false;
  const IndexForm begin(range.begin, {});
  if (const Range* outer = range_at(range.begin); outer != nullptr && outer->stop == range.end) {
    share_position(*outer, origin, by_lanes);
  } else if (const int64_t length = known_length(range).high; length < Axis::kUnbounded) {
    learn({begin, length - 1, Origin::Condition});
  }
  for (const Summand& term : begin.terms) trust(term.atom, {});
  if (!std::ranges::all_of(begin.terms, [&](const Summand& term) { return is_shared(term); }))
    return false;
  assume_iteration(range);
  return true;
}

void Deduction::share_atom(const Summand& term, Origin origin) {
  if (!has_like(atoms_, term)) {
    atoms_.push_back(term);
    origins_.push_back(origin);
  }
  const auto stopped = std::ranges::find(ranges_, term.atom, &Range::stop);
  if (stopped != ranges_.end()) share_position(*stopped, origin);
  const Op* op = term.atom->def;
  const auto form_of = [&](Value* x) { return IndexForm(x, operand_dims(op, x, term.dims)); };
  if (term.atom->is(OpKind::Mod)) {
    const IndexForm dividend = form_of(op->operands[0]);
    double span = 0;
    for (const Unknown& part : unknowns_of(dividend))
      span += std::abs(static_cast<double>(part.term.factor)) * part.span;
    if (span < static_cast<double>(op->operands[1]->as_int().value_or(0)))
      learn({dividend, 0, origin});
  }
  if (op == nullptr || (op->kind != OpKind::FloorDiv && op->kind != OpKind::Mul)) return;
  if (op->kind == OpKind::Mul) {
    for (const int side : {0, 1}) {
      const Value* width = op->operands[side];
      const auto is_extent = [&](const Range& range) {
        return range.end == width && known_bounds(range.begin).low >= 0;
      };
      const auto is_length = [&](const Axis* axis) { return axis->length == width; };
      // Such a parameter is positive wherever the access runs.
      if (width->def == nullptr && width->owner == nullptr &&
          (std::ranges::any_of(ranges_, is_extent) ||
           std::ranges::any_of(access_.value()->type.axes, is_length))) {
        learn({form_of(op->operands[1 - side]), 0, origin});
      }
    }
    return;
  }
  Value* x = op->operands[0];
  const Value* divisor = op->operands[1];
  if (const int64_t number = divisor->as_int().value_or(0); number > 0) {
    learn({form_of(x), shares_residue(x, term.dims, number) ? 0 : number - 1, origin});
  } else if (const Range* range = range_at(x);
             range != nullptr && divisor->is(OpKind::BlockSize) && range->begin->constant) {
    if (divisor->def->get<std::vector<Axis*>>("axis")[0] == range->axis)
      share_position(*range, origin);
  }
}

bool Deduction::shares_residue(Value* value, const Ints& dims, int64_t divisor) const {
  const auto is_residue = [&](const Value* x) {
    if (!x->is(OpKind::Mod)) return false;
    const int64_t modulus = x->def->operands[1]->as_int().value_or(0);
    return modulus > 0 && modulus % divisor == 0;
  };
  if (is_residue(value) && shares_residue(value->def->operands[0], dims, divisor)) return true;
  const auto tells = [&](const Summand& term) {
    return term.atom != nullptr && is_residue(term.atom) && term.dims == dims &&
           term.atom->def->operands[0] == value;
  };
  if (std::ranges::any_of(atoms_, tells)) return true;
  // The residue may itself have been put together from its own quotient and residue.
  return std::ranges::any_of(facts_, [&](const Fact& fact) {
    return fact.slack == 0 && fact.form.terms.size() == 1 && tells(fact.form.terms[0]);
  });
}

/// Takes a value that comes from memory to be shared only if its place there is.
void Deduction::trust(Value* value, const Ints& dims) {
  if (!is_loaded(value) || has_like(trusted_, {value, dims})) return;
  trusted_.push_back({value, dims});
  Op* op = value->def;
  if (op->kind == OpKind::Load) {
    for (const Index& index : indices_of(op)) learn({IndexForm(index, dims), 0, Origin::Loaded});
  } else if (is_pointwise(op->kind) || op->kind == OpKind::Broadcast) {
    for (Value* operand : op->operands) trust(operand, operand_dims(op, operand, dims));
  } else {
    for (const int64_t dim : dims) {
      IndexForm lane;
      lane.add({nullptr, {dim}});
      learn({lane, 0, Origin::Loaded});
    }
    for (const Range& range : ranges_) {
      if (iterations_.varies_with(value, range))
        learn({IndexForm(range.position, {}), 0, Origin::Loaded});
    }
  }
}

}  // namespace deuteron::autodiff
