#include "autodiff/contributions.h"

#include <algorithm>
#include <cstdlib>

#include "passes/access_facts.h"
#include "passes/integer_facts.h"
#include "passes/simplify.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

bool is_single(const Range& range) {
  const int64_t length = known_length(range).high;
  return length <= std::max<int64_t>(range.stride(), 1);
}

/// The range, among those before a branch, that its condition holds to one valid position.
std::optional<size_t> range_held_by(const Value* condition, const std::vector<Scope>& scopes) {
  if (!condition->is(OpKind::Eq)) return std::nullopt;
  const std::optional<int64_t> number = condition->def->operands[1]->as_int();
  for (size_t i = 0; number && i < scopes.size(); ++i) {
    const Range& range = scopes[i].range;
    if (range.position == condition->def->operands[0] && range.stride() == 1 &&
        range.begin->as_int().value_or(INT64_MAX) <= *number && *number < range.end->as_int()) {
      return i;
    }
  }
  return std::nullopt;
}

bool is_at_most(Value* value, Value* limit) {
  return std::ranges::any_of(extremes_of(value, OpKind::Min), [&](Value* term) {
    return Affine(term).plus(Affine(limit), -1).as_constant().value_or(1) <= 0 ||
           known_bounds(term).high <= limit->as_int();
  });
}

/// Reads each index as a number whose digits are positions and lanes.
class Analysis {
 public:
  Analysis(const Uses& uses, Access access)
      : reach_{access, scopes_of(uses, access.op)},
        indices_(access.indices()),
        axes_(access.value()->type.axes),
        is_known_(reach_.scopes.size()),
        is_lane_known_(axes_.size()) {}

  Reach run() {
    const std::vector<Scope>& scopes = reach_.scopes;
    reach_.fills_box = masks_only_the_outside(reach_.access);
    for (size_t i = 0; i < scopes.size(); ++i) start_with(i);
    for (size_t round = 0; round < indices_.size(); ++round) {
      for (const Index& index : indices_) learn_from(index);
    }
    std::vector<Value*> bases;
    for (const Index& index : indices_) bases.push_back(index.base);
    const Cone cone(bases);
    for (size_t i = 0; i < scopes.size(); ++i) {
      const bool moves = cone.follows(scopes[i]) || has_lanes_of(scopes[i].range.axis);
      reach_.parts.push_back(is_known_[i] ? Part::Apart : moves ? Part::Colliding : Part::Summed);
    }
    reach_.has_lanes_apart = std::ranges::count(is_lane_known_, false) == 0;
    for (const Index& index : indices_) reach_.box.push_back(span_of(index));
    for (size_t i = 0; i < scopes.size(); ++i) {
      reach_.fills_box &= scopes[i].is_branch() || spanned_.contains(i) || is_held_.contains(i) ||
                          (is_single(scopes[i].range) && known_length(scopes[i].range).low > 0);
    }
    reach_.fills_box &=
        reach_.is_exclusive() &&
        std::ranges::all_of(reach_.box, [](const auto& it) { return it.has_value(); });
    return reach_;
  }

 private:
  /// `factor` times a number from `begin` to `end`: a range with its lanes, or a slice.
  struct Digit {
    int64_t factor = 1;
    Affine begin;
    Affine end;
    int scope = -1;
    int lane = -1;
    bool is_dense = true;

    std::optional<int64_t> count() const { return end.plus(begin, -1).as_constant(); }
  };

  struct Number {
    std::vector<Digit> digits;  // By rising factor.
    Affine rest;
  };

  void start_with(size_t i) {
    const Scope& scope = reach_.scopes[i];
    if (!scope.is_branch()) {
      is_known_[i] = is_known_[i] || is_single(scope.range);
      return;
    }
    is_known_[i] = true;
    std::vector<Value*> conditions{scope.op->operands[0]};
    if (scope.side == 0) conditions = extremes_of(conditions[0], OpKind::And);
    for (const Value* condition : conditions) {
      if (scope.side == 0 && holds_inside(condition)) continue;
      const auto held = scope.side == 0 ? range_held_by(condition, reach_.scopes) : std::nullopt;
      reach_.fills_box &= held && is_held_.insert(*held).second;
      if (held) is_known_[*held] = true;
    }
  }

  /// Whether a condition fails only where the whole access would lie past the tensor's end.
  bool holds_inside(const Value* condition) const {
    for (size_t i = 0; condition->is(OpKind::Lt) && i < indices_.size(); ++i) {
      const std::vector<Value*>& sides = condition->def->operands;
      if (sides[0] == indices_[i].base && indices_[i].step > 0 &&
          is_at_least(sides[1], reach_.access.tensor()->sizes[i])) {
        return true;
      }
    }
    return false;
  }

  bool has_lanes_of(const Axis* axis) const {
    return std::ranges::any_of(axes_, [&](const Axis* own) {
      return own == axis || std::ranges::count(own->factors, axis) > 0;
    });
  }

  int innermost_over(const Axis* axis) const {
    for (size_t i = reach_.scopes.size(); i-- > 0;) {
      if (reach_.scopes[i].range.axis == axis) return static_cast<int>(i);
    }
    return -1;
  }

  /// The range whose tile `scope` divides, or that counts its chunks; or -1.
  int outer_of(int scope) const {
    if (reach_.scopes[scope].op->has(kChunked)) return 0;
    const Range& range = reach_.scopes[scope].range;
    for (int i = 0; i < scope; ++i) {
      const Range& outer = reach_.scopes[i].range;
      if (outer.position == range.begin && outer.stop == range.end) return i;
    }
    return -1;
  }

  Digit digit_of(int scope, int64_t factor) const {
    int whole = scope;
    while (outer_of(whole) >= 0 && !reach_.scopes[whole].op->has(kChunked)) whole = outer_of(whole);
    const Range& range = reach_.scopes[whole].range;
    if (!reach_.scopes[whole].op->has(kChunked))
      return {factor, Affine(range.begin), Affine(range.end), scope};
    Digit digit{factor, Affine(range.begin), Affine(range.end), scope};
    const int64_t length = digit.begin.factor_of(reach_.scopes[0].range.position);
    std::erase_if(digit.begin.terms, [](const auto& term) { return !is_given(term.first); });
    digit.end = digit.begin.plus(length * likely_length(reach_.scopes[0].range));
    for (Value* bound : extremes_of(range.end, OpKind::Min)) {
      if (is_given(bound)) digit.end = Affine(bound);
    }
    return digit;
  }

  /// Nothing if the lanes do not continue their range's position.
  std::optional<Number> number_of(const Index& index) const {
    if (!index.base->is_scalar()) return std::nullopt;
    Number number{{}, Affine(index.base)};
    int lanes_scope = -1;
    if (index.dim >= 0) {
      const Axis* axis = axes_[index.dim];
      lanes_scope = innermost_over(axis);
      if (lanes_scope < 0 && (axis->block == 0 || !axis->factors.empty())) return std::nullopt;
      Digit digit{index.step, 0, axis->length != nullptr ? Affine(axis->length) : axis->block};
      if (lanes_scope >= 0) {
        const Value* position = reach_.scopes[lanes_scope].range.position;
        if (number.rest.factor_of(position) != index.step) return std::nullopt;
        digit = digit_of(lanes_scope, index.step);
        number.rest = number.rest.without(position);
      }
      digit.lane = index.dim;
      number.digits.push_back(digit);
    }
    for (size_t i = 0; i < reach_.scopes.size(); ++i) {
      const Range& range = reach_.scopes[i].range;
      const int64_t factor = number.rest.factor_of(range.position);
      if (factor == 0) continue;
      number.digits.push_back(digit_of(static_cast<int>(i), factor));
      number.digits.back().is_dense = range.stride() == 1;
      number.rest = number.rest.without(range.position);
    }
    std::ranges::stable_sort(number.digits, {},
                             [](const Digit& it) { return std::abs(it.factor); });
    return number;
  }

  bool is_settled(Value* value) const {
    const Cone cone({value});
    for (size_t i = 0; i < is_known_.size(); ++i) {
      if (!is_known_[i] && cone.follows(reach_.scopes[i])) return false;
    }
    return true;
  }

  void learn_from(const Index& index) {
    std::optional<Number> number = number_of(index);
    if (!number || index.step == 0) return;
    for (const auto& term : number->rest.terms) {
      if (!is_settled(term.first)) return;
    }
    std::vector<Digit>& digits = number->digits;
    std::erase_if(digits, [&](const Digit& it) { return it.lane < 0 && is_known_[it.scope]; });
    int64_t reach = 0;  // Of the lower digits.
    for (const Digit& digit : digits) {
      if (std::abs(digit.factor) <= reach) return;
      if (&digit == &digits.back()) break;
      if (!digit.count() || !digit.begin.is_given() || *digit.count() > INT32_MAX) return;
      reach += std::abs(digit.factor) * (*digit.count() - 1);
    }
    for (const Digit& digit : digits) {
      if (digit.lane >= 0) is_lane_known_[digit.lane] = true;
      for (int scope = digit.scope; scope >= 0; scope = outer_of(scope)) is_known_[scope] = true;
    }
  }

  std::optional<Span> span_of(const Index& index) {
    const std::optional<Number> number = number_of(index);
    if (!number || !number->rest.is_given()) return std::nullopt;
    Span span{number->rest, number->rest.plus(1)};
    std::optional<int64_t> dense_factor = 1;
    for (const Digit& digit : number->digits) {
      if (digit.factor <= 0 || !digit.begin.is_given() || !digit.end.is_given())
        return std::nullopt;
      span.low = span.low.plus(digit.begin, digit.factor);
      span.high = span.high.plus(digit.end.plus(-1), digit.factor);
      reach_.fills_box &= digit.is_dense && digit.factor == dense_factor;
      dense_factor = digit.count() ? std::optional(digit.factor * *digit.count()) : std::nullopt;
      for (int scope = digit.scope; scope >= 0; scope = outer_of(scope))
        reach_.fills_box &= spanned_.insert(scope).second && !is_held_.contains(scope);
      if (digit.lane >= 0) reach_.fills_box &= spanned_lanes_.insert(digit.lane).second;
    }
    return span;
  }

  Reach reach_;
  std::vector<Index> indices_;
  std::vector<Axis*> axes_;
  std::vector<bool> is_known_;       // Whether an element tells the iteration of a scope,
  std::vector<bool> is_lane_known_;  // and the lane of a dimension.
  std::set<size_t> is_held_;
  std::set<size_t> spanned_;
  std::set<int> spanned_lanes_;
};

/// Makes `a` the union of two boxes, if that is a box.
bool join_boxes(Box& a, const Box& b) {
  std::optional<size_t> differing;
  for (size_t i = 0; i < a.size(); ++i) {
    if (a[i]->low == b[i]->low && a[i]->high == b[i]->high) continue;
    if (differing || a[i]->high != b[i]->low) return false;
    differing = i;
  }
  if (differing) a[*differing]->high = b[*differing]->high;
  return differing.has_value();
}

bool join_some(std::vector<Box>& boxes) {
  for (Box& a : boxes) {
    for (auto b = boxes.begin(); b != boxes.end(); ++b) {
      if (!join_boxes(a, *b)) continue;
      boxes.erase(b);
      return true;
    }
  }
  return false;
}

}  // namespace

bool Reach::has(Part part) const { return std::ranges::count(parts, part) > 0; }

bool Reach::is_exclusive() const {
  return has_lanes_apart && !has(Part::Summed) && !has(Part::Colliding);
}

bool Reach::stays_inside() const {
  const std::vector<Index> indices = access.indices();
  for (size_t i = 0; i < indices.size(); ++i) {
    Value* size = access.tensor()->sizes[i];
    const std::optional<Span>& span = box[i];
    if (span && span->low.as_constant() >= 0 &&
        Affine(size).plus(span->high, -1).as_constant() >= 0) {
      continue;
    }
    const Index& index = indices[i];
    const Bounds bounds = known_bounds(index.base);
    if (bounds.low < 0) return false;
    const auto bounds_it = [&](const Scope& scope) {
      const Range& range = scope.range;
      return range.position == index.base && is_at_most(range.end, size) &&
             (index.dim < 0 ||
              (index.step == 1 && access.value()->type.axes[index.dim] == range.axis));
    };
    const bool is_small = index.dim < 0 && bounds.high < size->as_int();
    if (!is_small && std::ranges::none_of(scopes, bounds_it)) return false;
  }
  return true;
}

Reach reach_of(const Uses& uses, Access access) { return Analysis(uses, access).run(); }

std::vector<Op*> contributions_of(const BoundKernel& bound) {
  std::vector<Op*> ops = ops_of_kind(bound.kernel.root, OpKind::Atomic);
  std::erase_if(
      ops, [&](Op* op) { return bound.buffer_of(Access{op}.tensor()).kind != Buffer::Kind::Sum; });
  return ops;
}

std::vector<Value*> address_of(Access access) {
  const auto first = access.op->operands.begin();
  return {first, first + access.tensor()->rank() + 1};
}

bool have_same_address(Access a, Access b) {
  return a.op->attrs == b.op->attrs && address_of(a) == address_of(b) &&
         a.value()->type == b.value()->type;
}

bool are_disjoint(const Box& a, const Box& b) {
  for (size_t i = 0; i < a.size(); ++i) {
    if (!a[i] || !b[i]) continue;
    if (b[i]->low.plus(a[i]->high, -1).as_constant() >= 0 ||
        a[i]->low.plus(b[i]->high, -1).as_constant() >= 0) {
      return true;
    }
  }
  return false;
}

bool covers(std::vector<Box> boxes, const Tensor* tensor) {
  while (join_some(boxes)) {
  }
  return std::ranges::any_of(boxes, [&](const Box& box) {
    for (size_t i = 0; i < box.size(); ++i) {
      const auto excess = box[i]->high.plus(Affine(tensor->sizes[i]), -1).as_constant();
      if (box[i]->low != Affine() || excess.value_or(-1) < 0) return false;
    }
    return true;
  });
}

void remove_ops(Kernel& kernel, const std::vector<Op*>& ops) {
  const std::unordered_set<const Op*> doomed(ops.begin(), ops.end());
  rewrite(kernel, [&](const Op* op, Builder&, ValueMap&) { return doomed.contains(op); });
  remove_dead_code(kernel);
}

BoundKernel with_only(const BoundKernel& bound, const std::vector<size_t>& places) {
  BoundKernel copy = bound.clone();
  const std::vector<Op*> all = contributions_of(copy);
  std::vector<Op*> others;
  for (size_t i = 0; i < all.size(); ++i) {
    if (std::ranges::count(places, i) == 0) others.push_back(all[i]);
  }
  remove_ops(copy.kernel, others);
  return copy;
}

}  // namespace deuteron::autodiff
