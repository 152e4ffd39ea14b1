#include "autodiff/softmax.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <unordered_set>

#include "autodiff/nests.h"
#include "autodiff/overlap.h"
#include "autodiff/shifts.h"
#include "autodiff/skipped_work.h"
#include "autodiff/term.h"
#include "passes/access_facts.h"
#include "passes/effects.h"
#include "passes/fold.h"
#include "passes/linear_form.h"
#include "passes/spell_log_sum_exp.h"

namespace deuteron::autodiff {

using namespace ir;
using Kind = Response::Kind;

namespace {

// Beside a top as large as this, an f32 has too few bits left for the logarithm of the total.
constexpr double kLargeScore = 1e4;
// The searches through the scores go this deep.
constexpr int kMostDepth = 12;

/// Whether a large finite number, as in an additive mask, may be part of the scores. A scalar
/// factor that is known only at run time may make one of a mask, but is taken to suit a dot.
bool may_be_large(const Value* value, bool is_scaled = false, int depth = 0) {
  if (value->constant) {
    const double number =
        std::visit([](auto n) { return static_cast<double>(n); }, *value->constant);
    return std::isfinite(number) && std::abs(number) >= kLargeScore;
  }
  if (value->dtype() == DType::Bool) return is_scaled;
  if (value->is(OpKind::Tanh)) return false;
  const Op* op = value->def;
  if (op == nullptr) return value->owner == nullptr || is_float(value->dtype());
  if (op->kind == OpKind::Load || depth > kMostDepth) return true;
  const std::vector<Value*>& x = op->operands;
  const auto is_large = [&](const Value* part) { return may_be_large(part, is_scaled, depth + 1); };
  if (op->kind == OpKind::Dot) return is_large(x[2]);
  if (op->kind == OpKind::Select)
    return (is_scaled && x[1]->is_scalar() && x[2]->is_scalar()) || is_large(x[1]) ||
           is_large(x[2]);
  for (size_t side = 0; (op->kind == OpKind::Mul || op->kind == OpKind::Div) && side < 2; ++side) {
    if (x[side]->is_scalar() && !x[side]->constant && !value->is_scalar())
      return may_be_large(x[1 - side], true, depth + 1);
  }
  // Bounds, indices and conditions are no part of a result.
  const auto is_large_part = [&](const Value* part) {
    return (op->kind <= OpKind::Reshape || part->dtype() == value->dtype()) && is_large(part);
  };
  return std::ranges::any_of(x, is_large_part) ||
         std::ranges::any_of(op->regions, [&](const Region& region) {
           return op->kind == OpKind::If && std::ranges::any_of(region.yields, is_large_part);
         });
}

/// Whether no mask is part of the scores.
bool is_moderate(Value* value) {
  const auto may_be_infinite = [](const Op* op) {
    return op->kind == OpKind::Log || op->kind == OpKind::Log2 ||
           std::ranges::any_of(
               op->operands, [](const Value* x) { return std::isinf(x->as_float().value_or(0)); });
  };
  return !may_be_large(value) && !std::isinf(value->as_float().value_or(0)) &&
         std::ranges::none_of(Cone({value}).ops(), may_be_infinite);
}

/// A row's value in each lane of a tile.
Term by_rows(const Term& row, const Type& tile) {
  Ints dims;
  for (const Axis* axis : row.value->type.axes) {
    dims.push_back(std::ranges::find(tile.axes, axis) - tile.axes.begin());
  }
  return row.with(row.builder->broadcast(row.value, tile.axes, dims));
}

Value* without_broadcast(Value* value) {
  return value->is(OpKind::Broadcast) ? value->def->operands[0] : value;
}

/// A division of a weighted sum by the total.
struct Quotient {
  Op* op = nullptr;
  Value* sum = nullptr;
  Op* store = nullptr;      // Set if the quotient is only stored.
  bool is_guarded = false;  // An empty row gives 0, and not NaN.
};

/// Puts the ops that sum the normalised weights after those of a running softmax, in their place.
class Normaliser {
 public:
  Normaliser(Draft& draft, const Iterations& iterations, const Softmax& softmax)
      : draft_(draft),
        iterations_(iterations),
        uses_(iterations.uses()),
        softmax_(softmax),
        gain_(softmax.steps[0].gain()),
        builder_(draft.kernel(), added_, softmax.last->loc) {
    const std::vector<Op*>& ops = softmax.region->ops;
    const auto end = std::ranges::find(ops, softmax.last) + 1;
    span_.assign(std::ranges::find(ops, softmax.first), end);
    tail_.assign(end, ops.end());
    for (Op* op : span_) {
      for (const Op* dot : ops_of_kind(op, OpKind::Dot)) {
        dot_bytes_ = std::max(dot_bytes_, size_bytes(dot->operands[0]->dtype()));
      }
    }
  }

  const std::vector<Op*>& span() const { return span_; }

  void run() {
    for (const LogSumExp step : softmax_.steps) {
      make_fills_infinite(step);
      mark_transparent(step.scores(), 0);
    }
    std::vector<Quotient> quotients;
    for (Op* op : tail_) {
      if (const std::optional<Quotient> quotient = as_quotient(op)) quotients.push_back(*quotient);
    }
    const auto is_large = [](LogSumExp step) { return may_be_large(step.scores()); };
    if (dot_bytes_ > 0 && dot_bytes_ <= 2 && starts_empty() &&
        std::ranges::none_of(softmax_.steps, is_large)) {
      keep_one_statistic();
    } else {
      keep_two_statistics();
    }
    ValueMap known;
    for (Value* result : softmax_.last->results) {
      if (is_scaled(result)) known.set(result, normalised(result, quotients));
    }
    for (Op* op : span_) copy(builder_, op);
    for (Value* result : softmax_.last->results) {
      if (is_scaled(result)) draft_.notes[map_(result)].known = known(result);
    }
    redirect_tail(quotients);
    std::vector<Op*>& ops = softmax_.region->ops;
    ops.insert(std::ranges::find(ops, softmax_.last) + 1, added_.begin(), added_.end());
  }

 private:
  Term term(Value* value) { return {&builder_, value}; }
  Kind kind_of(const Value* value) const { return softmax_.response_of(value).kind; }
  bool is_scaled(const Value* value) const { return kind_of(value) == Kind::Scaled; }

  Term statistic(const Term& value, const char* name) {
    Note& note = draft_.notes[value.value];
    note.is_constant = note.is_statistic = true;
    value.value->name = name;
    return value;
  }

  /// Whether the sums hold nothing before the first step.
  bool starts_empty() const {
    if (softmax_.first->kind != OpKind::For) return is_constant(softmax_.start, -HUGE_VAL);
    const Loop loop{softmax_.first};
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      if (!is_scaled(loop.carried(i)) || is_constant(loop.init(i), 0)) continue;
      if (!softmax_.response_of(loop.carried(i)).is_total ||
          !without_splat(loop.init(i))->constant || !is_constant(softmax_.start, -HUGE_VAL)) {
        return false;
      }
    }
    return without_splat(softmax_.start)->constant.has_value();
  }

  /// The log-sum-exp in base 2. An empty row has +inf, which makes all its weights 0.
  void keep_one_statistic() {
    const Term top = term(softmax_.top);
    const Term total = term(softmax_.total);
    const Term sum = top * (gain_ * std::numbers::log2e) + total.apply(OpKind::Log2);
    shift_ = statistic(sum.equals(-HUGE_VAL).select(sum.number(HUGE_VAL), sum), "log_sum_exp");
    is_empty_ = shift_.equals(HUGE_VAL);
    top_ = is_empty_.select(top.number(-HUGE_VAL), shift_ * (std::numbers::ln2 / gain_));
  }

  void keep_two_statistics() {
    top_ = statistic(term(softmax_.top), "top");
    total_ = statistic(term(softmax_.total), "total");
    is_empty_ = total_.equals(0);
    shift_ = top_.equals(-HUGE_VAL).select(top_.number(0), top_);
    inverse_ = is_empty_.select(total_.number(0), total_.number(1) / total_);
  }

  /// exp(gain * (scale * x - lse))
  Term weights_of(const Term& x, double scale) const {
    const auto rows = [&](const Term& row) { return by_rows(x.with(row.value), x.value->type); };
    if (total_.value == nullptr)
      return (x * (scale * gain_ * std::numbers::log2e) - rows(shift_)).apply(OpKind::Exp2);
    return ((x * scale - rows(shift_)) * gain_).apply(OpKind::Exp) * rows(inverse_);
  }

  /// What the sums are multiplied by between the start and the end.
  Term start_weight() {
    const Term weight = weights_of(term(softmax_.start), 1);
    if (total_.value == nullptr) return weight;
    return top_.equals(-HUGE_VAL).select(inverse_, weight);
  }

  /// A fill such as -1e9 has a weight only in a row that has nothing else. So it is as good as -inf
  /// if all masks let the loop's first element through, as a causal one does.
  void make_fills_infinite(LogSumExp step) {
    const Loop loop{uses_.parent(step.op)};
    const std::vector<Axis*>& axes = step.scores()->type.axes;
    if (loop.op->kind != OpKind::For || &loop.body() == softmax_.region ||
        loop.range().axis != axes[step.dim()] || std::ranges::count(axes, axes[step.dim()]) > 1) {
      return;
    }
    std::vector<Value**> fills;
    if (!find_fills(loop, step.scores(), step.scale() * gain_, fills, 0)) return;
    for (Value** fill : fills) *fill = draft_.kernel().constant((*fill)->dtype(), -HUGE_VAL);
  }

  /// Says if the first element is moderate. `factor` makes an exponent of `value`.
  bool find_fills(Loop loop, Value* value, double factor, std::vector<Value**>& fills,
                  int depth) const {
    using enum OpKind;
    if (is_moderate(value)) return true;
    Op* op = value->def;
    if (op == nullptr || depth > kMostDepth || uses_.of(value).size() != 1) return false;
    const auto find_in = [&](Value* part) {
      return find_fills(loop, part, factor, fills, depth + 1);
    };
    std::vector<Value*>& x = op->operands;
    for (int arm = 1; op->kind == Select && arm < 3; ++arm) {
      if (x[3 - arm]->as_float().value_or(0) * factor <= -kLargeScore) {
        fills.push_back(&x[3 - arm]);
        return holds_at_first(iterations_, loop, x[0], arm == 1) && find_in(x[arm]);
      }
    }
    if (op->kind == Dot) return find_in(x[2]);
    if (op->kind == If) {
      const size_t place = std::ranges::find(op->results, value) - op->results.begin();
      return find_in(op->regions[0].yields[place]) && find_in(op->regions[1].yields[place]);
    }
    if (op->kind == Add || op->kind == Broadcast || op->kind == Cast)
      return !is_fp8(x[0]->dtype()) && std::ranges::all_of(x, find_in);
    return constant_factor(op) > 0 &&
           find_fills(loop, x[0], factor * constant_factor(op), fills, depth + 1);
  }

  void mark_transparent(Value* value, int depth) {
    Op* op = value->def;
    if (op == nullptr || depth > kMostDepth || uses_.of(value).size() != 1) return;
    if (op->kind == OpKind::If) {
      const size_t place = std::ranges::find(op->results, value) - op->results.begin();
      for (const Region& region : op->regions) mark_transparent(region.yields[place], depth + 1);
    } else if (op->kind == OpKind::Select) {
      for (const int arm : {1, 2}) {
        if (!is_constant(op->operands[3 - arm], -HUGE_VAL) ||
            op->operands[arm]->type != value->type) {
          continue;
        }
        if (is_tame(op->operands[arm], false, 0)) draft_.notes[value].is_transparent = true;
        mark_transparent(op->operands[arm], depth + 1);
      }
    } else if (constant_factor(op) > 0) {
      mark_transparent(op->operands[0], depth + 1);
    }
  }

  /// Whether the derivatives of what made a score are finite even where it is masked. A tile may
  /// hold NaN there, which matters if it is part of a slope.
  static bool is_tame(const Value* value, bool is_in_slope, int depth) {
    const Op* op = value->def;
    if (!is_float(value->dtype())) return true;
    // The gradient of a product spreads a NaN of its operands in any case.
    if (value->is(OpKind::Dot))
      return depth <= kMostDepth && is_tame(op->operands[2], is_in_slope, depth + 1);
    if (op == nullptr || op->kind == OpKind::Load) return !is_in_slope || value->is_scalar();
    using enum OpKind;
    const OpKind kind = op->kind;
    const bool is_smooth = kind == Add || kind == Sub || kind == Mul || kind == Tanh ||
                           kind == Cast || kind == Broadcast || kind == Select ||
                           constant_factor(op) != 0;
    const auto is_given = [](const Value* x) { return x->def == nullptr && x->owner == nullptr; };
    is_in_slope |= kind == Tanh || (kind == Mul && std::ranges::none_of(op->operands, is_given));
    return is_smooth && depth <= kMostDepth && std::ranges::all_of(op->operands, [&](Value* x) {
             return is_tame(x, is_in_slope, depth + 1);
           });
  }

  /// `x`, of `is_empty ? constant : x`; that constant is `fallback`.
  Value* unguarded(Value* value, std::optional<double>& fallback) const {
    const Op* op = value->def;
    if (value->is(OpKind::Max) && op->operands[1]->constant) {
      fallback = op->operands[1]->as_float();
      return op->operands[0];
    }
    if (!value->is(OpKind::Select)) return value;
    const int emptiness = softmax_.response_of(op->operands[0]).emptiness;
    if (emptiness == 0 || !op->operands[emptiness > 0 ? 1 : 2]->constant) return value;
    fallback = op->operands[emptiness > 0 ? 1 : 2]->as_float();
    return op->operands[emptiness > 0 ? 2 : 1];
  }

  std::optional<Quotient> as_quotient(Op* op) const {
    if ((op->kind != OpKind::Div && op->kind != OpKind::Mul) || !starts_empty())
      return std::nullopt;
    const size_t side = op->kind == OpKind::Mul && op->operands[0]->def != softmax_.last ? 1 : 0;
    Quotient quotient{op, op->operands[side]};
    if (quotient.sum->def != softmax_.last || !is_scaled(quotient.sum) ||
        quotient.sum == softmax_.total || quotient.sum->type != op->result()->type) {
      return std::nullopt;
    }
    std::optional<double> fallback;
    Value* divisor = unguarded(without_broadcast(op->operands[1 - side]), fallback);
    if (op->kind == OpKind::Mul) {
      if (!divisor->is(OpKind::Div) || !is_constant(divisor->def->operands[0], 1))
        return std::nullopt;
      divisor = divisor->def->operands[1];
      if (fallback) fallback = std::isfinite(*fallback) ? 1 : 0;
      if (!fallback) divisor = unguarded(divisor, fallback);
    }
    quotient.is_guarded = std::abs(fallback.value_or(0)) > 0;
    quotient.store = only_store_of(op->result());
    // Other ops must see the NaN of an empty row.
    if (divisor != softmax_.total || (!quotient.is_guarded && quotient.store == nullptr))
      return std::nullopt;
    return quotient;
  }

  Op* only_store_of(const Value* value) const {
    if (uses_.of(value).size() != 1) return nullptr;
    Op* user = uses_.of(value)[0];
    if (user->kind == OpKind::Cast && is_float(user->result()->dtype()) &&
        !value->is(OpKind::Cast)) {
      return only_store_of(user->result());
    }
    return user->kind == OpKind::Store ? user : nullptr;
  }

  /// Whether the backward can read the quotient from the tensor that it was stored to.
  bool can_reload(const Quotient& quotient) const {
    if (quotient.store == nullptr) return false;
    const Access store{quotient.store};
    const int wanted_bytes = dot_bytes_ > 0 ? dot_bytes_ : size_bytes(quotient.sum->dtype());
    const auto replaces = [&](Access other) {
      return other.writes() && other.op != store.op &&
             other.tensor()->storage == store.tensor()->storage &&
             overlap_of(iterations_, store, other) != Overlap::None;
    };
    return size_bytes(store.tensor()->dtype) >= std::max(wanted_bytes, 2) && !store.has_mask() &&
           std::ranges::count(tail_, store.op) > 0 &&
           std::ranges::all_of(store.indices(),
                               [&](const Index& index) { return can_move_up(index.base, 0); }) &&
           overlap_with_itself(iterations_, store) == Overlap::None &&
           std::ranges::none_of(accesses_under(draft_.root), replaces);
  }

  bool is_in_tail(const Value* value) const { return std::ranges::count(tail_, value->def) > 0; }

  bool can_move_up(const Value* value, int depth) const {
    if (!is_in_tail(value)) return kind_of(value) == Kind::Same;
    const OpKind kind = value->def->kind;
    return depth <= kMostDepth && kind < OpKind::Load &&
           std::ranges::all_of(value->def->operands,
                               [&](const Value* x) { return can_move_up(x, depth + 1); });
  }

  Value* moved_up(Value* value) {
    if (!is_in_tail(value)) return value;
    ValueMap operands;
    for (Value* operand : value->def->operands) operands.set(operand, moved_up(operand));
    return clone(builder_, value->def, operands)->result();
  }

  /// A result of the last op, divided by the total.
  Value* normalised(Value* sum, const std::vector<Quotient>& quotients) {
    if (sum == softmax_.total) return filled(builder_, sum->type, 1);
    const Term is_empty = by_rows(is_empty_, sum->type);
    for (const Quotient& quotient : quotients) {
      if (quotient.sum != sum || !can_reload(quotient)) continue;
      const Access store{quotient.store};
      std::vector<Index> indices = store.indices();
      for (Index& index : indices) index.base = moved_up(index.base);
      Value* stored = builder_.load(store.tensor(), indices, sum->type.axes);
      draft_.notes[stored] = {.is_constant = true, .is_reloaded = true};
      const Term loaded = term(stored).to(sum->dtype());
      return (quotient.is_guarded ? loaded : is_empty.select(loaded.number(0), loaded)).value;
    }
    const Term total = term(softmax_.total).to(sum_dtype(sum->dtype()));
    const Term inverse = total.equals(0).select(total.number(0), total.number(1) / total);
    const Term average = term(sum).to(total.value->dtype()) * by_rows(inverse, sum->type);
    const Term result = average.to(sum->dtype());
    // The weights of a last step that stands outside the loops are quadratic in size.
    if (softmax_.last->kind != OpKind::LogSumExp) statistic(result, "average");
    return result.value;
  }

  void copy(Builder& builder, Op* op) {
    builder.loc = op->loc;
    if (std::ranges::count(softmax_.steps, op, &LogSumExp::op) > 0) return copy_step(builder, {op});
    for (size_t side = 0; op->kind == OpKind::Mul && side < 2; ++side) {
      if (kind_of(op->operands[side]) != Kind::Rescale) continue;
      return map_.set(op->result(), map_(op->operands[1 - side]));
    }
    std::vector<Value*> operands = map_(op->operands);
    if (op == softmax_.first) weigh_starts({op}, operands);
    Op* made = clone(builder, op, map_, [&](Builder& inside, Op* inner) { copy(inside, inner); });
    made->operands = operands;
    draft_.inherit(made, op);
    for (size_t i = 0; i < op->results.size(); ++i) {
      if (kind_of(op->results[i]) == Kind::Same) continue;
      draft_.notes[made->results[i]] = {.is_rescaled = op->kind == OpKind::Cast};
    }
  }

  void weigh_starts(Loop loop, std::vector<Value*>& operands) {
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      if (!is_scaled(loop.carried(i)) || is_constant(loop.init(i), 0)) continue;
      const Term weight = by_rows(start_weight(), loop.init(i)->type);
      const Term init = term(loop.init(i)).to(weight.value->dtype());
      operands[2 + i] = (init * weight).to(loop.init(i)->dtype()).value;
    }
  }

  void copy_step(Builder& builder, LogSumExp step) {
    const Term weights = weights_of({&builder, map_(step.scores())}, step.scale());
    weights.value->name = "weights";
    Term old_total{&builder, map_(step.old_total())};
    Value* rescale = filled(builder, step.top()->type, 1);
    if (step.op == softmax_.first) {
      rescale = start_weight().value;
      old_total = old_total * old_total.with(rescale);
    }
    const Term total = old_total + weights.reduce(OpKind::Add, step.dim());
    map_.set(step.op->results, {map_(step.old_top()), total.value, weights.value, rescale});
  }

  /// What the ops after the softmax see in place of a result of its ops.
  Value* stand_in(Value* value) {
    if (kind_of(value) == Kind::Shifted) return top_.value;
    if (!is_scaled(value)) return map_(value);
    Term sum = term(map_(value));
    if (total_.value != nullptr) {
      const Term total = by_rows(total_, value->type);
      sum = (sum.to(total.value->dtype()) * total).to(value->dtype());
    }
    return by_rows(is_empty_, value->type).select(sum.number(0), sum).value;
  }

  void redirect_tail(const std::vector<Quotient>& quotients) {
    ValueMap stand_ins;
    for (const Op* op : span_) {
      for (Value* result : op->results) stand_ins.set(result, stand_in(result));
    }
    for (Op* op : tail_) replace_uses(op, stand_ins);
    softmax_.region->yields = stand_ins(softmax_.region->yields);
    for (const Quotient& quotient : quotients) {
      const Term total = by_rows(term(map_(softmax_.total)), quotient.sum->type);
      quotient.op->kind = OpKind::Div;
      quotient.op->operands = {map_(quotient.sum), total.value};
    }
    // These now have the values that they would have at another top.
    for (Op* op : tail_) {
      walk(op, [&](const Op* inner) {
        for (const Value* result : inner->results) {
          if (kind_of(result) != Kind::Same) draft_.notes[result].twin = nullptr;
        }
      });
    }
  }

  Draft& draft_;
  const Iterations& iterations_;
  const Uses& uses_;
  const Softmax& softmax_;
  double gain_;
  int dot_bytes_ = 0;
  std::vector<Op*> span_;  // From the softmax's first op to its last.
  std::vector<Op*> tail_;  // The rest of their region.
  std::vector<Op*> added_;
  Builder builder_;
  ValueMap map_;
  Term top_;
  Term total_;  // With one statistic there is none: it is 1.
  Term inverse_;
  Term shift_;
  Term is_empty_;
};

void spell_running_steps(Draft& draft, const std::unordered_set<const Op*>& constant) {
  rewrite(draft.kernel(), [&](Op* op, Builder& builder, ValueMap& map) {
    const LogSumExp step{op};
    if (op->kind != OpKind::LogSumExp || !step.is_running() || constant.contains(op)) return false;
    const Term scaled{&builder, spell_scaled(builder, step, step.scores())};
    const Term highest = scaled.reduce(OpKind::Max, step.dim());
    if (op->has("first")) highest.value->def->attrs["first"] = int64_t{1};
    const Term top = scaled.with(step.old_top()).apply(OpKind::Max, highest);
    const Term weights = top.with(spell_weights(builder, step, step.scores(), top.value));
    const Term rescale = top.with(spell_rescale(builder, step, top.value));
    const Term total =
        top.with(step.old_total()) * rescale + weights.reduce(OpKind::Add, step.dim());
    map.set(op->results, {top.value, total.value, weights.value, rescale.value});
    return true;
  });
}

}  // namespace

void prepare_softmaxes(Draft& draft) {
  std::unordered_set<const Op*> tried;
  std::unordered_set<const Op*> constant;  // The steps that only statistics come from.
  for (bool has_changed = true; has_changed;) {
    has_changed = false;
    const Iterations iterations(draft.kernel());
    for (Op* op : ops_of_kind(draft.root, OpKind::LogSumExp)) {
      if (constant.contains(op) || !tried.insert(op).second) continue;
      const std::optional<Softmax> softmax = find_invariant_softmax({op}, iterations.uses());
      if (!softmax) continue;
      if (softmax->start == nullptr) {
        if (softmax->last == op) draft.notes[softmax->top].is_constant = true;
        continue;
      }
      Normaliser normaliser(draft, iterations, *softmax);
      if (std::ranges::any_of(normaliser.span(), contains_effect)) continue;
      normaliser.run();
      for (Op* old : normaliser.span()) walk(old, [&](const Op* inner) { constant.insert(inner); });
      has_changed = true;
      break;
    }
  }
  spell_running_steps(draft, constant);
}

}  // namespace deuteron::autodiff
