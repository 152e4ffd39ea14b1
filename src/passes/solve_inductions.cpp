#include "passes/solve_inductions.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "ir/rewrite.h"
#include "passes/integer_facts.h"

namespace deuteron {
namespace {

using namespace ir;

constexpr int kMostDepth = 64;
constexpr int64_t kLargestUnit = 16;  // More alignment helps no access.

struct Step {
  OpKind kind;  // Add or Sub.
  Value* amount;
};

class Solver {
 public:
  Solver(Kernel& kernel, Loop loop) : kernel_(kernel), loop_(loop) {
    walk(loop.op, [&](Op* op) { inside_.insert(op); });
  }

  /// `before` appends what must precede the loop. Gives what must follow it.
  std::vector<Op*> run(Builder& before, ValueMap& results) {
    std::vector<Op*> first;
    std::vector<Op*> following;
    Builder top(kernel_, first, loop_.op->loc);
    Builder after(kernel_, following, loop_.op->loc);
    ValueMap carried;
    std::vector<size_t> solved;
    for (size_t i = 0, count = loop_.carry_count(); i < count; ++i) {
      std::vector<Step> steps;
      if (!is_int(loop_.init(i)->dtype()) || !find_steps(loop_.next(i), loop_.carried(i), steps))
        continue;
      auto moved = in_closed_form(steps, before, top, after);
      if (!moved) moved = as_count(steps, loop_.carried(i)->is_scalar(), top, after);
      if (!moved) continue;
      carried.set(loop_.carried(i), top.pointwise(OpKind::Add, {loop_.init(i), moved->first}));
      results.set(loop_.op->results[i],
                  after.pointwise(OpKind::Add, {loop_.init(i), moved->second}));
      solved.push_back(i);
    }
    replace_uses(loop_.op, carried);
    for (const size_t i : solved) loop_.next(i) = loop_.carried(i);
    loop_.body().ops.insert(loop_.body().ops.begin(), first.begin(), first.end());
    return following;
  }

 private:
  /// How far the value has moved at the start of a round, and after the loop.
  using Distances = std::optional<std::pair<Value*, Value*>>;

  bool find_steps(const Value* value, const Value* carried, std::vector<Step>& steps) {
    if (value == carried) return !steps.empty();
    if (!inside_.contains(value->def) || (!value->is(OpKind::Add) && !value->is(OpKind::Sub)) ||
        steps.size() > kMostDepth || !tried_.emplace(value, carried).second)
      return false;
    const Op* op = value->def;
    for (int side = 0; side < (op->kind == OpKind::Add ? 2 : 1); ++side) {
      steps.push_back({op->kind, op->operands[1 - side]});
      if (find_steps(op->operands[side], carried, steps)) return true;
      steps.pop_back();
    }
    return false;
  }

  /// A copy before the loop; null if the value changes with it.
  Value* invariant(Value* value, Builder& before, int depth = 0) {
    if (value->owner == loop_.op) return nullptr;
    if (!inside_.contains(value->def)) return value;
    const Op* op = value->def;
    const bool is_pure =
        is_pointwise(op->kind) || (op->kind >= OpKind::BlockSize && op->kind <= OpKind::Reshape);
    if (!is_pure || depth > kMostDepth || !invariants_.try_emplace(value).second)
      return invariants_[value];
    std::vector<Value*> operands = op->operands;
    for (Value*& operand : operands) operand = invariant(operand, before, depth + 1);
    if (std::ranges::count(operands, nullptr) > 0) return nullptr;
    return invariants_[value] = before.value(op->kind, operands, value->type, op->attrs);
  }

  /// The scalar that each lane holds; null if they may differ.
  Value* uniform(Value* value, Builder& builder, int depth = 0) {
    if (value->is_scalar()) return value;
    const Op* op = value->def;
    if (op == nullptr || (!is_pointwise(op->kind) && op->kind != OpKind::Broadcast) ||
        depth > kMostDepth || !uniforms_.try_emplace(value).second)
      return uniforms_[value];
    std::vector<Value*> operands = op->operands;
    for (Value*& operand : operands) operand = uniform(operand, builder, depth + 1);
    if (std::ranges::count(operands, nullptr) > 0) return nullptr;
    return uniforms_[value] = op->kind == OpKind::Broadcast
                                  ? operands[0]
                                  : builder.value(op->kind, operands, {value->dtype()}, op->attrs);
  }

  template <typename Amount>
  Value* total_of(const std::vector<Step>& steps, Builder& builder, const Amount& amount_of) {
    Value* total = kernel_.constant(steps[0].amount->dtype(), int64_t{0});
    for (const Step& step : steps) {
      Value* amount = amount_of(step.amount);
      if (amount == nullptr) return nullptr;
      total = builder.pointwise(step.kind, {total, amount});
    }
    return total;
  }

  Distances in_closed_form(const std::vector<Step>& steps, Builder& before, Builder& top,
                           Builder& after) {
    Value* step = total_of(steps, before, [&](Value* x) { return invariant(x, before); });
    if (step == nullptr) return std::nullopt;
    const Range range = loop_.range();
    const auto until = [&](Builder& builder, Value* end) {
      Value* rounds = builder.pointwise(OpKind::Sub, {end, range.begin});
      return builder.pointwise(OpKind::Mul, {step, builder.cast(rounds, step->dtype())});
    };
    return std::pair(until(top, range.position),
                     until(after, after.pointwise(OpKind::Max, {range.begin, range.end})));
  }

  /// Counts in units of what divides each step.
  Distances as_count(const std::vector<Step>& steps, bool is_scalar, Builder& top, Builder& after) {
    Builder end(kernel_, loop_.body().ops, loop_.op->loc);
    Value* step = total_of(steps, end, [&](Value* x) { return uniform(x, end); });
    if (step == nullptr) return std::nullopt;
    const int64_t multiple = std::gcd(known_multiple(step), kLargestUnit);
    if (is_scalar && multiple == 1) return std::nullopt;
    Value* unit = kernel_.constant(step->dtype(), multiple);
    const size_t count = add_carry(kernel_, loop_, kernel_.constant(step->dtype(), int64_t{0}));
    loop_.next(count) = end.pointwise(
        OpKind::Add, {loop_.carried(count), end.pointwise(OpKind::FloorDiv, {step, unit})});
    return std::pair(top.pointwise(OpKind::Mul, {loop_.carried(count), unit}),
                     after.pointwise(OpKind::Mul, {loop_.op->results[count], unit}));
  }

  Kernel& kernel_;
  Loop loop_;
  std::unordered_set<const Op*> inside_;
  std::set<std::pair<const Value*, const Value*>> tried_;
  std::unordered_map<const Value*, Value*> invariants_;
  std::unordered_map<const Value*, Value*> uniforms_;
};

}  // namespace

void solve_inductions(Kernel& kernel) {
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap& map) {
    if (op->kind != OpKind::For || Loop{op}.is_endless() || Loop{op}.range().axis != nullptr ||
        Loop{op}.range().step != 1)
      return false;
    const std::vector<Op*> following = Solver(kernel, {op}).run(builder, map);
    builder.append(op);
    for (Op* next : following) builder.append(next);
    return true;
  });
}

}  // namespace deuteron
