#include "passes/carries.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "ir/rewrite.h"
#include "passes/effects.h"

namespace deuteron {

using namespace ir;

namespace {

constexpr int kMostDepth = 16;

bool is_zero(const Value* value) {
  while (value->is(OpKind::Broadcast)) value = value->def->operands[0];
  return value->as_float() == 0.0;
}

class Analysis {
 public:
  explicit Analysis(Loop loop) : loop_(loop) {
    for (size_t i = 0; i < loop.carry_count(); ++i) dependents_.insert(loop.carried(i));
    add_dependents(loop.body(), dependents_);
  }

  std::optional<Carry> carry(size_t i) const {
    Value* next = loop_.next(i);
    const Value* carried = loop_.carried(i);
    if (next->is(OpKind::LogSumExp)) return of_log_sum_exp(LogSumExp{next->def}, next, carried);
    Carry carry;
    if (next->is(OpKind::Max) || next->is(OpKind::Min)) carry.combiner = next->def->kind;
    if (next == carried || !peel(next, carried, carry, 0)) return std::nullopt;
    const auto is_valid = [&](Value* term) {
      if (carry.log_sum_exp != nullptr) return is_linear(term, {carry.log_sum_exp}, 0, true);
      if (!term->is(OpKind::Dot)) return is_free(term);
      return is_free(term->def->operands[0]) && is_free(term->def->operands[1]);
    };
    if (!std::ranges::all_of(carry.terms, is_valid)) return std::nullopt;
    if (carry.log_sum_exp != nullptr) carry.terms.clear();
    return carry;
  }

  bool has_free_effects() const {
    bool holds = true;
    for (Op* op : loop_.body().ops) {
      if (contains_effect(op)) for_each_use(op, [&](Value*& use) { holds &= is_free(use); });
    }
    return holds;
  }

 private:
  bool is_free(const Value* value) const { return !dependents_.contains(value); }

  /// Whether its top is a carry, and its scores depend on none.
  bool is_carried(LogSumExp lse) const {
    if (!lse.is_running() || !is_free(lse.scores())) return false;
    for (size_t i = 0; i < loop_.carry_count(); ++i) {
      if (loop_.carried(i) == lse.old_top() && loop_.next(i) == lse.top()) return true;
    }
    return false;
  }

  std::optional<Carry> of_log_sum_exp(LogSumExp lse, const Value* next,
                                      const Value* carried) const {
    if (!is_carried(lse)) return std::nullopt;
    if (next == lse.top() && carried == lse.old_top()) return Carry{OpKind::Max, lse.op};
    if (next != lse.total() || carried != lse.old_total()) return std::nullopt;
    return Carry{OpKind::Add, lse.op, dims_without(next->type.rank(), -1)};
  }

  /// Takes the terms off an update, down to the carried value or its rescaling.
  bool peel(Value* value, const Value* carried, Carry& carry, int depth) const {
    if (value == carried) return true;
    const Op* op = value->def;
    if (op == nullptr || is_free(value) || depth > kMostDepth) return false;
    if (carry.combiner == OpKind::Add && op->kind == OpKind::Mul)
      return rescales(op, carried, carry);
    if (carry.combiner == OpKind::Add && op->kind == OpKind::Dot) {
      if (!peel(op->operands[2], carried, carry, depth + 1)) return false;
      carry.terms.push_back(value);
      return true;
    }
    if (op->kind != carry.combiner) return false;
    for (const int side : {0, 1}) {
      Value* term = op->operands[1 - side];
      const bool hides_carry = term->is(OpKind::Dot) && !is_zero(term->def->operands[2]);
      if (hides_carry || !peel(op->operands[side], carried, carry, depth + 1)) continue;
      carry.terms.push_back(term);
      return true;
    }
    return false;
  }

  bool rescales(const Op* product, const Value* carried, Carry& carry) const {
    if (std::ranges::count(product->operands, carried) != 1) return false;
    Value* factor = product->operands[product->operands[0] == carried ? 1 : 0];
    Ints dims = dims_without(factor->type.rank(), -1);
    if (factor->is(OpKind::Broadcast)) {
      dims = factor->def->get<Ints>("dims");
      factor = factor->def->operands[0];
    }
    const LogSumExp lse{factor->def};
    if (!factor->is(OpKind::LogSumExp) || !is_carried(lse) || factor != lse.rescale()) return false;
    carry.log_sum_exp = lse.op;
    carry.dims = dims;
    return true;
  }

  /// Whether each row of a value is linear in that row of the weights. Rows are known by their
  /// axes, so those must appear just once all the way.
  bool is_linear(const Value* value, LogSumExp lse, int depth, bool is_term = false) const {
    const auto appears_once = [&](const Axis* axis) {
      return std::ranges::count(value->type.axes, axis) == 1;
    };
    if (!std::ranges::all_of(lse.top()->type.axes, appears_once)) return false;
    if (value == lse.weights()) return true;
    const Op* op = value->def;
    if (op == nullptr || is_free(value) || depth > kMostDepth) return false;
    const auto linear = [&](int i) { return is_linear(op->operands[i], lse, depth + 1); };
    const auto is_scaled = [&] {
      return (is_free(op->operands[1]) && linear(0)) || (is_free(op->operands[0]) && linear(1));
    };
    switch (op->kind) {
      case OpKind::Cast:
        return is_float(value->dtype()) && linear(0);
      case OpKind::Broadcast:
        return linear(0);
      case OpKind::Reduce:
        return combiner_of(op) == OpKind::Add && linear(0);
      case OpKind::Mul:
        return is_scaled();
      case OpKind::Dot:
        return (is_term || is_zero(op->operands[2])) && is_scaled();
      case OpKind::Select:
        return is_free(op->operands[0]) && is_zero(op->operands[2]) && linear(1);
      default:
        return false;
    }
  }

  Loop loop_;
  std::unordered_set<const Value*> dependents_;
};

}  // namespace

std::optional<std::vector<Carry>> combinable_carries(Loop loop) {
  return contains_effect(loop.op) ? std::nullopt : carries_beside_effects(loop);
}

std::optional<std::vector<Carry>> carries_beside_effects(Loop loop) {
  const Analysis analysis(loop);
  if (!analysis.has_free_effects()) return std::nullopt;
  std::vector<Carry> carries;
  for (size_t i = 0; i < loop.carry_count(); ++i) {
    const std::optional<Carry> carry = analysis.carry(i);
    if (!carry) return std::nullopt;
    carries.push_back(*carry);
  }
  return carries;
}

std::vector<Value*> merge_carries(Builder& builder, const std::vector<Carry>& carries,
                                  const std::vector<Value*>& a, const std::vector<Value*>& b) {
  using enum OpKind;
  std::vector<Value*> merged;
  for (size_t i = 0; i < carries.size(); ++i) {
    const Carry& carry = carries[i];
    std::vector<Value*> parts{a[i], b[i]};
    if (carry.log_sum_exp != nullptr && carry.combiner == Add) {
      const auto is_top = [&](const Carry& other) {
        return other.log_sum_exp == carry.log_sum_exp && other.combiner == Max;
      };
      const size_t at = std::ranges::find_if(carries, is_top) - carries.begin();
      const auto number = [&](double x) { return builder.kernel().constant(a[at]->dtype(), x); };
      Value* top = builder.pointwise(Max, {a[at], b[at]});
      Value* shift = builder.pointwise(
          Select, {builder.pointwise(Eq, {top, number(-HUGE_VAL)}), number(0), top});
      for (const int side : {0, 1}) {
        Value* gap = builder.pointwise(Sub, {side == 0 ? a[at] : b[at], shift});
        Value* factor = builder.pointwise(
            Exp, {builder.pointwise(Mul, {gap, number(ir::LogSumExp{carry.log_sum_exp}.gain())})});
        parts[side] = builder.pointwise(
            Mul, {parts[side], builder.broadcast(factor, a[i]->type.axes, carry.dims)});
      }
    }
    merged.push_back(builder.pointwise(carry.combiner, parts));
  }
  return merged;
}

}  // namespace deuteron
