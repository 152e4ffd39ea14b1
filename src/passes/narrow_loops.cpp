#include "passes/narrow_loops.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "ir/rewrite.h"
#include "passes/access_facts.h"
#include "passes/carries.h"
#include "passes/effects.h"
#include "passes/fold.h"
#include "passes/integer_facts.h"

namespace deuteron {

using namespace ir;

namespace {

constexpr int kMostDepth = 8;
// So few numbers of this size cannot overflow 32 bits, however they are added up.
constexpr int kMostLeaves = 8;
constexpr int64_t kSmall = 1 << 26;

/// A tile has a certain value wherever `condition` differs from `live`.
struct Mask {
  Value* condition;
  bool live;

  bool operator==(const Mask&) const = default;
};

using Masks = std::vector<Mask>;

Masks common(Masks a, const Masks& b) {
  std::erase_if(a, [&](const Mask& mask) { return std::ranges::count(b, mask) == 0; });
  return a;
}

/// Finds the masks that each make a value 0, or -inf.
class MaskFinder {
 public:
  Masks of(Value* value, double filler) {
    using enum OpKind;
    const Op* op = value->def;
    if (op == nullptr || --steps_left_ < 0) return {};
    const auto inner = [&](int i) { return of(op->operands[i], filler); };
    if (op->kind == Select) {
      if (op->operands[2]->as_float() == filler) return {{op->operands[0], true}};
      if (op->operands[1]->as_float() == filler) return {{op->operands[0], false}};
    }
    if (op->kind == Broadcast || (op->kind == Cast && !is_fp8(value->dtype()))) return inner(0);
    if (op->kind == Mul && op->operands[1]->as_float() > 0.0) return inner(0);
    if (filler != 0) return op->kind == Sub ? inner(0) : Masks{};
    if (op->kind == Exp || op->kind == Exp2) return of(op->operands[0], -HUGE_VAL);
    if (op->kind == Neg || (op->kind == Reduce && combiner_of(op) == Add)) return inner(0);
    if (op->kind == Mul || (op->kind == Dot && is_constant(op->operands[2], 0)))
      return of_product(op);
    return op->kind == Add || op->kind == Sub ? common(inner(0), inner(1)) : Masks{};
  }

  Masks of_product(const Op* op) {
    Masks masks = of(op->operands[0], 0);
    for (const Mask& mask : of(op->operands[1], 0)) masks.push_back(mask);
    return masks;
  }

 private:
  int steps_left_ = 256;  // Shared subexpressions could otherwise take exponential time.
};

/// The masks without each of which an iteration changes nothing.
Masks masks_of(Loop loop, const Uses& uses) {
  const auto carries = carries_beside_effects(loop);
  if (!carries) return {};
  std::optional<Masks> masks;
  const auto require = [&](const Masks& some) { masks = masks ? common(*masks, some) : some; };
  for (const Carry& carry : *carries) {
    if (carry.log_sum_exp != nullptr)
      require(MaskFinder().of(LogSumExp{carry.log_sum_exp}.scores(), -HUGE_VAL));
    for (Value* term : carry.terms) {
      if (carry.combiner != OpKind::Add) return {};
      require(term->is(OpKind::Dot) ? MaskFinder().of_product(term->def)
                                    : MaskFinder().of(term, 0));
    }
  }
  for (Op* op : loop.body().ops) {
    if (!contains_effect(op)) continue;
    if (op->kind != OpKind::Atomic || !only_adds({op}, uses)) return {};
    require(MaskFinder().of(Access{op}.value(), 0));
  }
  return masks.value_or(Masks{});
}

class Narrower {
 public:
  Narrower(Builder& builder, Loop loop, const Uses& uses)
      : builder_(builder), loop_(loop), range_(loop.range()), uses_(uses) {}

  void narrow(const Mask& mask) {
    using enum OpKind;
    Window window = live(mask.condition, mask.live, 0);
    const auto is_given = [](const Value* bound) {
      return bound->def == nullptr && bound->owner == nullptr;
    };
    if (!is_given(range_.begin) || window.is_fixed) window.first = nullptr;
    if (!is_given(range_.end)) window.last = nullptr;
    if (window.first == nullptr && window.last == nullptr) return;

    Value* step =
        range_.axis != nullptr ? builder_.block_size(range_.axis, index()) : number(range_.step);
    Value* begin = checked(range_.begin);
    Value* end = checked(range_.end);
    // The start of the tile that holds a position.
    const auto tile_of = [&](Value* position) {
      Value* offset = make(Max, make(Sub, position, begin), number(0));
      return make(Add, begin, make(Mul, make(FloorDiv, offset, step), step));
    };
    Value* first = begin;
    if (window.first != nullptr) {
      first = tile_of(make(Sub, make(Min, make(Add, window.first, step), end), number(1)));
      loop_.op->operands[0] = if_small(first, range_.begin);
    }
    if (window.last != nullptr) {
      Value* stop = make(Add, make(Max, tile_of(window.last), first), step);
      loop_.op->operands[1] = if_small(make(Min, stop, end), range_.end);
    }
  }

 private:
  /// The positions at which some lane can be live. A null end is open.
  struct Window {
    Value* first = nullptr;
    Value* last = nullptr;
    bool is_fixed = false;  // It holds all positions or none, which one end is enough to say.
  };

  /// No lane of a sum exceeds `most + slope * position`.
  struct Sum {
    Value* most;
    int slope = 0;
    int leaves = 0;
  };

  DType index() const { return builder_.kernel().index_dtype; }
  Value* number(int64_t value) const { return builder_.kernel().index(value); }
  Value* make(OpKind kind, Value* a, Value* b) { return builder_.pointwise(kind, {a, b}); }

  /// A scalar as an index. Nothing is narrowed unless it turns out to be small.
  Value* checked(Value* scalar) {
    const Bounds bounds = known_bounds(scalar);
    const auto limit = [&](int64_t value) {
      return builder_.kernel().constant(scalar->dtype(), value);
    };
    if (bounds.low < -kSmall) tests_.push_back(make(OpKind::Le, limit(-kSmall), scalar));
    if (bounds.high > kSmall) tests_.push_back(make(OpKind::Le, scalar, limit(kSmall)));
    return builder_.cast(scalar, index());
  }

  Value* if_small(Value* narrowed, Value* bound) {
    for (Value* test : tests_)
      narrowed = builder_.pointwise(OpKind::Select, {test, narrowed, bound});
    return narrowed;
  }

  bool is_outside(const Value* value) const {
    const Op* op = value->def != nullptr ? value->def : value->owner;
    return op != loop_.op && !uses_.is_inside(op, loop_.op);
  }

  /// Adds `sign * value`.
  bool add(Sum& sum, Value* value, int sign, int depth) {
    if (depth > kMostDepth || (value->dtype() != DType::I32 && value->dtype() != DType::I64))
      return false;
    const Op* op = value->def;
    const bool is_leaf = value == range_.position || value->is(OpKind::Iota) ||
                         (value->is_scalar() && is_outside(value));
    if (is_leaf && ++sum.leaves > kMostLeaves) return false;
    if (value == range_.position) {
      sum.slope += sign;
    } else if (value->is(OpKind::Iota)) {
      Axis* axis = value->type.axes[0];
      if (axis->length != nullptr) return false;
      if (sign > 0)
        sum.most = make(OpKind::Add, sum.most,
                        make(OpKind::Sub, builder_.block_size(axis, index()), number(1)));
    } else if (is_leaf) {
      sum.most = make(sign > 0 ? OpKind::Add : OpKind::Sub, sum.most, checked(value));
    } else if (value->is(OpKind::Add) || value->is(OpKind::Sub)) {
      return add(sum, op->operands[0], sign, depth + 1) &&
             add(sum, op->operands[1], value->is(OpKind::Add) ? sign : -sign, depth + 1);
    } else {
      return (value->is(OpKind::Broadcast) || value->is(OpKind::Cast)) &&
             add(sum, op->operands[0], sign, depth + 1);
    }
    return true;
  }

  Window live(const Value* condition, bool wanted, int depth) {
    using enum OpKind;
    const Op* op = condition->def;
    if (op == nullptr || depth > kMostDepth) return {};
    if (op->kind == Broadcast || op->kind == Not)
      return live(op->operands[0], wanted == (op->kind == Broadcast), depth + 1);
    if (op->kind == And || op->kind == Or) {
      Window a = live(op->operands[0], wanted, depth + 1);
      Window b = live(op->operands[1], wanted, depth + 1);
      const bool both = wanted == (op->kind == And);
      const bool is_fixed = a.is_fixed && b.is_fixed;
      if (both && !is_fixed && (a.is_fixed || b.is_fixed)) (a.is_fixed ? a : b).first = nullptr;
      const auto join = [&](OpKind kind, Value* x, Value* y) -> Value* {
        if (x != nullptr && y != nullptr) return make(kind, x, y);
        return !both ? nullptr : x != nullptr ? x : y;
      };
      return {join(both ? Max : Min, a.first, b.first), join(both ? Min : Max, a.last, b.last),
              is_fixed};
    }
    if (op->kind != Lt && op->kind != Le) return {};
    // A lane is live where this sum is not negative.
    Sum sum{number(wanted == (op->kind == Lt) ? -1 : 0)};
    const int sign = wanted ? 1 : -1;
    if (!add(sum, op->operands[1], sign, 0) || !add(sum, op->operands[0], -sign, 0)) return {};
    if (sum.slope == 1) return {make(Sub, number(0), sum.most), nullptr};
    if (sum.slope == -1) return {nullptr, sum.most};
    if (sum.slope != 0) return {};
    Value* holds = make(Le, number(0), sum.most);
    Value* last = builder_.pointwise(Select, {holds, number(kSmall), number(-kSmall)});
    return {make(Sub, number(0), last), last, true};
  }

  Builder& builder_;
  Loop loop_;
  Range range_;
  const Uses& uses_;
  std::vector<Value*> tests_;
};

}  // namespace

void narrow_loops(Kernel& kernel) {
  const Uses uses(kernel);
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap&) {
    if (op->kind != OpKind::For) return false;
    for (const Mask& mask : masks_of({op}, uses)) Narrower(builder, {op}, uses).narrow(mask);
    return false;
  });
}

}  // namespace deuteron
