#include "autodiff/shifts.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <unordered_set>
#include <utility>

#include "autodiff/draft.h"
#include "passes/effects.h"
#include "passes/fold.h"
#include "passes/linear_form.h"

namespace deuteron::autodiff {

using namespace ir;
using Kind = Response::Kind;

namespace {

constexpr Response kUnknown{Kind::Unknown};

// A top that starts this low is the maximum of the scores.
constexpr double kLowestTop = -1e20;

bool is_infinite(Value* value) {
  return is_constant(value, HUGE_VAL) || is_constant(value, -HUGE_VAL);
}

std::optional<double> number_in(Value* value) { return without_splat(value)->as_float(); }

class Analysis {
 public:
  Analysis(Softmax& softmax, LogSumExp step, const Uses& uses)
      : softmax_(softmax), seed_(step), rows_(step.top()->type.axes), gain_(step.gain()) {
    find_start(uses);
  }

  bool run() {
    const std::vector<Op*>& ops = softmax_.region->ops;
    for (auto op = std::ranges::find(ops, softmax_.first); op != ops.end() && holds_; ++op) {
      visit(*op);
      for (Value* result : (*op)->results) {
        if (!is_top(result)) continue;
        softmax_.last = *op;
        softmax_.top = result;
      }
    }
    if (!holds_ || softmax_.top == nullptr) return false;
    for (Value* result : softmax_.last->results) {
      if (of(result).is_total && of(result).top == softmax_.top) softmax_.total = result;
    }
    opened_.erase(softmax_.top);
    return softmax_.total != nullptr && opened_.empty() &&
           std::ranges::all_of(softmax_.region->yields, [&](Value* x) { return is_same(x); });
  }

 private:
  Response of(const Value* value) const { return softmax_.response_of(value); }
  bool is_same(const Value* value) const { return of(value).kind == Kind::Same; }
  bool is_top(const Value* value) const {
    return of(value).kind == Kind::Shifted && of(value).top == value;
  }
  bool is_close(double a, double b) const { return deuteron::is_close(a, b, seed_.top()->dtype()); }
  bool is_row_axis(const Axis* axis) const { return std::ranges::count(rows_, axis) > 0; }

  /// Rows are known by their axes, so those must appear just once all the way.
  bool has_rows(const Value* value) const {
    return std::ranges::all_of(
        rows_, [&](const Axis* axis) { return std::ranges::count(value->type.axes, axis) == 1; });
  }

  /// Finds the outermost loop that carries the first step's old top.
  void find_start(const Uses& uses) {
    softmax_.first = seed_.op;
    Value* top = seed_.is_running() ? seed_.old_top() : nullptr;
    while (top != nullptr && top->owner != nullptr && top->owner->kind == OpKind::For) {
      const Loop loop{top->owner};
      const size_t place = std::ranges::find(loop.body().args, top) - loop.body().args.begin() - 2;
      first_carry_ = place;
      softmax_.first = loop.op;
      top = loop.init(place);
    }
    softmax_.start = top;
    softmax_.region = &region_holding(uses.parent(softmax_.first), softmax_.first);
  }

  void set(const Value* value, Response response) {
    if (response.kind != Kind::Same && !has_rows(value)) response = kUnknown;
    holds_ &= response.kind != Kind::Unknown;
    softmax_.responses[value] = response;
  }

  Response make(Kind kind, double amount, const Value* top) const {
    return std::abs(amount) < 1e-6 * (kind == Kind::Scaled ? gain_ : 1)
               ? Response{}
               : Response{kind, amount, top};
  }
  Response linear(const Value* top) const { return {Kind::Scaled, gain_, top}; }

  void visit(const Region& region) {
    for (Op* op : region.ops) {
      if (holds_) visit(op);
    }
  }

  void visit(Op* op) {
    bool responds = op == softmax_.first;
    for_each_use(op, [&](Value*& use) { responds |= of(use) != Response{}; });
    if (!responds) return;
    if (op->kind == OpKind::For) return visit_loop({op});
    if (op->kind == OpKind::If) return visit_branch(op);
    if (op->kind == OpKind::LogSumExp) return visit_step({op});
    bool is_free = true;
    for_each_use(op, [&](Value*& use) { is_free &= is_same(use); });
    if (is_free) {
      if (op->kind == OpKind::Not || op->kind == OpKind::Broadcast) pass_emptiness(op);
    } else if (op->results.size() != 1 || has_effect(op)) {
      holds_ = false;
    } else if (const std::optional<Response> response = linear_response(op)) {
      set(op->result(), *response);
    } else {
      set(op->result(), general_response(op));
    }
  }

  void pass_emptiness(const Op* op) {
    const int sign = op->kind == OpKind::Not ? -1 : 1;
    if (has_rows(op->result()))
      set(op->result(), {.emptiness = sign * of(op->operands[0]).emptiness});
  }

  void visit_step(LogSumExp step) {
    const bool is_start = step.op == softmax_.first;
    if (!is_start) {
      if (std::ranges::all_of(step.op->operands, [&](Value* x) { return is_same(x); })) return;
      holds_ &= step.is_running() && is_top(step.old_top()) && is_same(step.scores()) &&
                step.gain() == gain_;
      if (!holds_) return;
      const Response old = of(step.old_total());
      holds_ &= old.is_total && old.top == step.old_top();
    }
    if (std::ranges::count(softmax_.steps, step.op, &LogSumExp::op) == 0)
      softmax_.steps.push_back(step);
    set(step.top(), {Kind::Shifted, 1, step.top()});
    set(step.weights(), linear(step.top()));
    set(step.total(), {.kind = Kind::Scaled, .amount = gain_, .top = step.top(), .is_total = true});
    if (!step.is_running()) return;
    set(step.rescale(),
        is_start ? linear(step.top()) : Response{Kind::Rescale, 0, step.top(), step.old_top()});
  }

  /// The response of what is one of two values.
  Response either(Value* a, Value* b) const {
    for (const auto& [x, other] : {std::pair(a, b), std::pair(b, a)}) {
      Response response = of(x);
      response.is_total = false;
      response.emptiness = 0;
      if (response.kind == Kind::Rescale) return kUnknown;
      if (is_same(other) &&
          (response.kind == Kind::Scaled ? is_constant(other, 0) : is_infinite(other))) {
        return response;
      }
    }
    if (!are_alike(of(a), of(b))) return kUnknown;
    return {of(a).kind, of(a).amount, of(a).top};
  }

  bool are_alike(const Response& a, const Response& b) const {
    return a.kind == b.kind && a.top == b.top &&
           (a.kind == Kind::Same || is_close(a.amount, b.amount));
  }

  void visit_branch(const Op* op) {
    holds_ &= is_same(op->operands[0]);
    for (const Region& region : op->regions) visit(region);
    const std::vector<Value*>& yes = op->regions[0].yields;
    const std::vector<Value*>& no = op->regions[1].yields;
    size_t top = 0;
    while (top < yes.size() && (!is_top(yes[top]) || !is_top(no[top]) || yes[top] == no[top]))
      ++top;
    for (size_t i = 0; i < yes.size(); ++i) {
      const Response a = of(yes[i]);
      const Response b = of(no[i]);
      if (i == top) {
        set(op->results[i], {Kind::Shifted, 1, op->results[i]});
      } else if (top < yes.size() && a.kind == Kind::Scaled && b.kind == Kind::Scaled &&
                 a.top == yes[top] && b.top == no[top]) {
        set(op->results[i], moved_to(a, op->results[top], a.is_total && b.is_total));
      } else {
        set(op->results[i], either(yes[i], no[i]));
      }
    }
  }

  Response moved_to(const Response& scaled, const Value* top, bool is_total) const {
    if (!is_close(scaled.amount, gain_)) return kUnknown;
    return {.kind = Kind::Scaled, .amount = gain_, .top = top, .is_total = is_total};
  }

  void visit_loop(Loop loop) {
    holds_ &= is_same(loop.range().begin) && is_same(loop.range().end);
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      if ((is_top(loop.init(i)) && loop.op != softmax_.first) ||
          (loop.op == softmax_.first && i == first_carry_))
        return visit_running_loop(loop, i);
    }
    // A sum that starts from 0 responds as its terms do, which shows only in the body.
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      if (is_same(loop.init(i))) continue;
      set(loop.carried(i), either(loop.init(i), loop.init(i)));
    }
    for (bool changed = true; changed && holds_;) {
      visit(loop.body());
      changed = false;
      for (size_t i = 0; i < loop.carry_count(); ++i) {
        const Response response = either(loop.init(i), loop.next(i));
        set(loop.op->results[i], response);
        if (are_alike(response, of(loop.carried(i)))) continue;
        holds_ &= is_same(loop.carried(i));
        set(loop.carried(i), response);
        changed = true;
      }
    }
  }

  /// Whatever depends on the top's carry is taken to be measured from it, and then checked.
  void visit_running_loop(Loop loop, size_t top) {
    const bool is_start = loop.op == softmax_.first;
    std::vector<size_t> scaled;
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      if (i == top || (is_start ? !is_rescaled(loop, i, top) : is_same(loop.init(i)))) continue;
      scaled.push_back(i);
      const Response init = of(loop.init(i));
      holds_ &= is_start || (init.kind == Kind::Scaled && init.top == loop.init(top));
      const bool is_total = is_start ? loop.carried(i) == total_carry(loop) : init.is_total;
      set(loop.carried(i),
          moved_to(is_start ? linear(nullptr) : init, loop.carried(top), is_total));
    }
    set(loop.carried(top), {Kind::Shifted, 1, loop.carried(top)});
    visit(loop.body());
    set(loop.op->results[top], {Kind::Shifted, 1, loop.op->results[top]});
    holds_ &= is_top(loop.next(top));
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      const Response next = of(loop.next(i));
      if (std::ranges::count(scaled, i) == 0) {
        holds_ &= i == top || next.kind == Kind::Same;
        continue;
      }
      const bool is_total = of(loop.carried(i)).is_total;
      holds_ &=
          next.kind == Kind::Scaled && next.top == loop.next(top) && next.is_total >= is_total;
      set(loop.op->results[i], moved_to(next, loop.op->results[top], is_total));
    }
  }

  /// The carry of the first loop that the first step gets as its old total.
  const Value* total_carry(Loop first) const {
    const Value* value = seed_.old_total();
    while (value->owner != nullptr && value->owner != first.op &&
           value->owner->kind == OpKind::For) {
      const std::vector<Value*>& args = value->owner->regions[0].args;
      value = value->owner->operands[std::ranges::find(args, value) - args.begin()];
    }
    return value;
  }

  /// Whether the next value of a carry depends on the top, with the other carries held fixed.
  static bool is_rescaled(Loop loop, size_t place, size_t top) {
    std::unordered_set<const Value*> dependents{loop.carried(top)};
    spread(loop.body(), dependents);
    return dependents.contains(loop.next(place));
  }

  /// Unlike `add_dependents`, this tells the results of a loop or a branch apart.
  static void spread(const Region& region, std::unordered_set<const Value*>& dependents) {
    const auto depends = [&](const Value* value) { return dependents.contains(value); };
    for (Op* op : region.ops) {
      if (op->kind != OpKind::For && op->kind != OpKind::If) {
        if (std::ranges::any_of(op->operands, depends))
          dependents.insert(op->results.begin(), op->results.end());
        continue;
      }
      for (size_t i = 0; op->kind == OpKind::For && i < op->results.size(); ++i) {
        if (depends(Loop{op}.init(i))) dependents.insert(Loop{op}.carried(i));
      }
      for (const Region& inner : op->regions) {
        spread(inner, dependents);
        for (size_t i = 0; i < op->results.size(); ++i) {
          if (depends(inner.yields[i])) dependents.insert(op->results[i]);
        }
      }
    }
  }

  /// Of an op that is linear in its scaled operands, and so may come before the last top.
  std::optional<Response> linear_response(const Op* op) const {
    const std::vector<Value*>& x = op->operands;
    const auto scaled = [&](size_t i) { return of(x[i]).kind == Kind::Scaled; };
    const auto like = [&](size_t i) { return either(x[i], x[i]); };
    const auto when = [](bool holds, const Response& response) {
      return holds && response.kind != Kind::Unknown ? std::optional(response) : std::nullopt;
    };
    switch (op->kind) {
      case OpKind::Broadcast:
        return when(of(x[0]).kind != Kind::Shifted, of(x[0]));
      case OpKind::Cast:
      case OpKind::Neg:
        return when(scaled(0) && is_float(op->result()->dtype()), like(0));
      case OpKind::Add:
      case OpKind::Sub:
        return when(scaled(0) || scaled(1), either(x[0], x[1]));
      case OpKind::Select:
        return when(is_same(x[0]) && of(x[0]).emptiness == 0 && (scaled(1) || scaled(2)),
                    either(x[1], x[2]));
      case OpKind::Div:
        return when(scaled(0) && is_same(x[1]), like(0));
      case OpKind::Mul:
        return linear_product(x[0], x[1]);
      case OpKind::Reduce:
        return when(scaled(0) && combiner_of(op) == OpKind::Add &&
                        !is_row_axis(x[0]->type.axes[op->get("dim")]),
                    like(0));
      case OpKind::Dot:
        return linear_dot(op);
      default:
        return std::nullopt;
    }
  }

  std::optional<Response> linear_product(Value* a, Value* b) const {
    if (of(a).kind != Kind::Scaled) std::swap(a, b);
    if (of(a).kind != Kind::Scaled) return std::nullopt;
    if (is_same(b)) return either(a, a);
    if (of(b).kind != Kind::Rescale || of(b).old_top != of(a).top) return std::nullopt;
    return moved_to(of(a), of(b).top, false);
  }

  std::optional<Response> linear_dot(const Op* dot) const {
    const std::vector<Value*>& x = dot->operands;
    if (is_row_axis(x[0]->type.axes.back()) || is_same(x[0]) == is_same(x[1])) return std::nullopt;
    Value* factor = is_same(x[0]) ? x[1] : x[0];
    if (of(factor).kind != Kind::Scaled) return std::nullopt;
    return either(factor, x[2]);
  }

  Response general_response(const Op* op) {
    const Value* top = nullptr;
    for (const Value* operand : op->operands) {
      if (is_same(operand)) continue;
      if (of(operand).kind == Kind::Rescale) return kUnknown;
      opened_.insert(top = of(operand).top);
    }
    const std::vector<Value*>& x = op->operands;
    if (is_comparison(op->kind)) return comparison(op);
    if (op->kind == OpKind::Select) {
      if (!is_same(x[0])) return kUnknown;
      // An empty row has no gradient, whatever stands in for its top or its total.
      const int emptiness = of(x[0]).emptiness;
      if (emptiness != 0 && without_splat(x[emptiness > 0 ? 1 : 2])->constant) {
        Value* other = x[emptiness > 0 ? 2 : 1];
        return either(other, other);
      }
      return either(x[1], x[2]);
    }
    if (op->kind == OpKind::Max && of(x[0]).is_total && is_below_any_total(x[1]))
      return either(x[0], x[0]);
    if (op->kind == OpKind::Max || op->kind == OpKind::Min) return either(x[0], x[1]);
    const bool is_shifted =
        std::ranges::any_of(x, [&](const Value* v) { return of(v).kind == Kind::Shifted; });
    const bool is_scaled =
        std::ranges::any_of(x, [&](const Value* v) { return of(v).kind == Kind::Scaled; });
    if (is_shifted == is_scaled) return kUnknown;
    return is_shifted ? of_shifted(op, top) : of_scaled(op, top);
  }

  /// A row that has any weight has one of 1.
  bool is_below_any_total(Value* value) const {
    const double start =
        softmax_.start != nullptr ? number_in(softmax_.start).value_or(0) : -HUGE_VAL;
    return number_in(value).value_or(1) < 1 && start <= kLowestTop;
  }

  Response comparison(const Op* op) const {
    Value* a = op->operands[0];
    Value* b = op->operands[1];
    if (either(a, b).kind == Kind::Unknown) return kUnknown;
    const auto says_empty = [&](Value* x, Value* other) {
      return (of(x).is_total && is_constant(other, 0)) ||
             (is_top(x) && is_constant(other, -HUGE_VAL));
    };
    if (op->kind != OpKind::Lt && says_empty(a, b))
      return {.emptiness = op->kind == OpKind::Ne ? -1 : 1};
    return {.emptiness = op->kind == OpKind::Lt && says_empty(b, a) ? -1 : 0};
  }

  Response of_shifted(const Op* op, const Value* top) const {
    const std::vector<Value*>& x = op->operands;
    const double a = of(x[0]).amount;
    const double b = of(x.back()).amount;
    if (const double factor = constant_factor(op)) return make(Kind::Shifted, a * factor, top);
    // clang-format off
    switch (op->kind) {
      case OpKind::Broadcast: return make(Kind::Shifted, a, top);
      case OpKind::Cast: return is_float(op->result()->dtype()) ? make(Kind::Shifted, a, top) : kUnknown;
      case OpKind::Add: return make(Kind::Shifted, is_close(a, -b) ? 0 : a + b, top);
      case OpKind::Sub: return make(Kind::Shifted, is_close(a, b) ? 0 : a - b, top);
      case OpKind::Exp: return {Kind::Scaled, -a, top};
      case OpKind::Exp2: return {Kind::Scaled, -a * std::numbers::ln2, top};
      default: return kUnknown;
    }
    // clang-format on
  }

  Response of_scaled(const Op* op, const Value* top) const {
    const std::vector<Value*>& x = op->operands;
    const double a = of(x[0]).amount;
    const double b = of(x.back()).amount;
    // clang-format off
    switch (op->kind) {
      case OpKind::Abs: return make(Kind::Scaled, a, top);
      case OpKind::Mul: return make(Kind::Scaled, is_close(a, -b) ? 0 : a + b, top);
      case OpKind::Div: return make(Kind::Scaled, is_close(a, b) ? 0 : a - b, top);
      case OpKind::Sqrt: return make(Kind::Scaled, a / 2, top);
      case OpKind::Rsqrt: return make(Kind::Scaled, -a / 2, top);
      case OpKind::Log: return {Kind::Shifted, -a, top};
      case OpKind::Log2: return {Kind::Shifted, -a * std::numbers::log2e, top};
      default: return kUnknown;
    }
    // clang-format on
  }

  Softmax& softmax_;
  LogSumExp seed_;
  std::vector<Axis*> rows_;
  double gain_;
  size_t first_carry_ = 0;                   // The top's, if the first op is a loop.
  std::unordered_set<const Value*> opened_;  // The tops that more than linear ops depend on.
  bool holds_ = true;
};

}  // namespace

Response Softmax::response_of(const Value* value) const {
  const auto found = responses.find(value);
  return found == responses.end() ? Response{} : found->second;
}

std::optional<Softmax> find_invariant_softmax(LogSumExp step, const Uses& uses) {
  Softmax softmax;
  if (!Analysis(softmax, step, uses).run()) return std::nullopt;
  return softmax;
}

}  // namespace deuteron::autodiff
