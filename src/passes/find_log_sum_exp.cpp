#include "passes/find_log_sum_exp.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "ir/rewrite.h"
#include "passes/fold.h"
#include "passes/linear_form.h"
#include "passes/masked_lanes.h"

namespace deuteron {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Value;

// A search looks at this many ops downstream of a maximum, so that the pass takes linear time.
constexpr size_t kMostFollowers = 128;
// And at this many that scale or round the scores, so that its recursion stays shallow.
constexpr size_t kMostSteps = 32;

/// The values that one `LogSumExp` op can give. It goes where `top` is defined.
struct Match {
  Value* scores = nullptr;
  int dim = 0;
  Value* top = nullptr;
  double scale = 1;
  Value* old_top = nullptr;
  double gain = 0;
  Value* old_total = nullptr;
  Value* total = nullptr;
  std::vector<Value*> weights;
  std::vector<Value*> rescales;
  std::vector<const Op*> steps;  // The ops that make `scores`, which may stand after `top`.
  bool favours_first = false;    // Of tied lanes, for the gradient.
};

bool is_reduction(const Op* op, OpKind combiner) {
  return op->kind == OpKind::Reduce && ir::combiner_of(op) == combiner;
}

/// Whether a back end can hold `factor`, and multiply it by a modest constant, in an f32.
bool is_usable_factor(double factor) { return factor > 1e-30 && factor < 1e30; }

bool keeps_order(const Op* op) {
  return op->kind == OpKind::Cast ? ir::is_float(op->result()->dtype()) : constant_factor(op) > 0;
}

/// Of an op, and one that `keeps_order`.
bool is_same_function(const Op* a, const Op* b) {
  return a->kind == b->kind && a->result()->dtype() == b->result()->dtype() &&
         (a->kind == OpKind::Cast || a->operands[1] == b->operands[1]);
}

/// Whether the op may stand between a top and the sum of its exponentials.
bool passes_top_on(const Op* op) {
  using enum OpKind;
  const OpKind kind = op->kind;
  return kind == Add || kind == Sub || kind == Fma || kind == Broadcast || kind == Select ||
         kind == Exp || kind == Exp2 || constant_factor(op) != 0;
}

/// Searches the ops of one region, which all see the same masks.
class Matcher {
 public:
  Matcher(const std::vector<Op*>& ops, const ir::Uses& uses) : uses_(uses) {
    for (size_t i = 0; i < ops.size(); ++i) places_[ops[i]] = i;
  }

  /// `whole` has scores and their maximum. As max(f(x)) is f(max(x)) if `f` keeps order, so have
  /// both after the same `f`: this finds scores that are scaled and rounded apart from their top.
  std::optional<Match> match(const Match& whole) const {
    if (auto found = match_as_is(whole)) return found;
    if (whole.steps.size() >= kMostSteps) return std::nullopt;
    for (const Op* on_top : uses_.of(whole.top)) {
      if (!keeps_order(on_top) || uses_.parent(on_top) != uses_.parent(whole.top->def)) continue;
      for (const Op* step : uses_.of(whole.scores)) {
        if (!is_same_function(step, on_top)) continue;
        Match next{step->result(), whole.dim, on_top->result()};
        next.steps = whole.steps;
        next.steps.push_back(step);
        if (auto found = match(next)) return found;
      }
    }
    return std::nullopt;
  }

 private:
  /// The ops of the region that may make exponentials from `top`, or use them, in program order.
  std::vector<const Op*> followers_of(const Value* top) const {
    std::vector<const Op*> found;
    std::unordered_set<const Op*> seen;
    const auto follow = [&](const Value* value) {
      for (const Op* user : uses_.of(value)) {
        if (places_.contains(user) && seen.insert(user).second) found.push_back(user);
      }
    };
    follow(top);
    for (size_t i = 0; i < std::min(found.size(), kMostFollowers); ++i) {
      if (passes_top_on(found[i])) follow(found[i]->result());
    }
    std::ranges::sort(found, {}, [&](const Op* op) { return places_.at(op); });
    return found;
  }

  std::optional<Match> match_as_is(const Match& whole) const {
    if (ir::is_narrow_float(whole.top->dtype())) return std::nullopt;
    for (const Op* op : followers_of(whole.top)) {
      if (op->kind != OpKind::Max || op->result()->type != whole.top->type) continue;
      for (const int side : {0, 1}) {
        Match running = whole;
        running.top = op->result();
        running.scale = multiple_of(op->operands[side], whole.top);
        running.old_top = op->operands[1 - side];
        if (is_usable_factor(running.scale) && complete(running)) return running;
      }
    }
    Match match = whole;
    return complete(match) ? std::optional(match) : std::nullopt;
  }

  /// The `k` for which `value` is `k * atom`; or else 0.
  static double multiple_of(const Value* value, const Value* atom) {
    const LinearForm form(value);
    LinearForm wanted;
    wanted.add(atom, ir::dims_without(atom->type.rank(), -1), form.factor_of(atom));
    return form.is_close_to(wanted, atom->dtype()) ? form.factor_of(atom) : 0;
  }

  /// `top` and, in the running form, any `top == -inf ? 0 : top`, which is what the op measures
  /// from.
  std::vector<const Value*> origins(const Match& match) const {
    std::vector<const Value*> found{match.top};
    if (match.old_top == nullptr) return found;
    for (const Op* user : uses_.of(match.top)) {
      if (user->kind != OpKind::Select) continue;
      const Value* test = user->operands[0];
      const int empty = test->is(OpKind::Eq) ? 1 : 2;
      if ((test->is(OpKind::Eq) || test->is(OpKind::Ne)) && test->def->operands[0] == match.top &&
          is_constant(test->def->operands[1], -HUGE_VAL) && is_constant(user->operands[empty], 0)) {
        found.push_back(user->result());
      }
    }
    return found;
  }

  /// The `gain` for which `value` is `exp(gain * (scale * x - top))`; or else 0. `x` is the scores
  /// or the old top.
  double gain_of(const Value* value, const Value* x, double scale, const Match& match) const {
    if ((!value->is(OpKind::Exp) && !value->is(OpKind::Exp2)) || value->type != x->type) return 0;
    const int rank = x->type.rank();
    const LinearForm exponent(value->def->operands[0]);
    for (const Value* origin : origins(match)) {
      const double gain = -exponent.factor_of(origin);
      LinearForm wanted;
      wanted.add(x, ir::dims_without(rank, -1), gain * scale);
      wanted.add(origin, ir::dims_without(rank, x == match.scores ? match.dim : -1), -gain);
      if (!is_usable_factor(gain) || !exponent.is_close_to(wanted, x->dtype())) continue;
      const double natural = value->is(OpKind::Exp2) ? gain * std::numbers::ln2 : gain;
      return is_close(1, natural, x->dtype()) ? 1 : natural;
    }
    return 0;
  }

  std::vector<Value*> exponentials_of(const Value* x, double scale, const Match& match) const {
    std::vector<Value*> found;
    for (const Op* op : followers_of(match.top)) {
      if (op->results.size() == 1 &&
          is_close(match.gain, gain_of(op->result(), x, scale, match), x->dtype())) {
        found.push_back(op->result());
      }
    }
    return found;
  }

  bool is_known_before(const Value* value, const Op* op) const {
    const auto place = places_.find(value->def);
    return place == places_.end() || place->second < places_.at(op);
  }

  /// Finds `old_total * rescale + sum`.
  bool find_running_total(const Value* sum, Match& match) const {
    for (const Op* add : uses_.of(sum)) {
      const Op* product = add;
      if (add->kind == OpKind::Add) {
        const Value* other = add->operands[add->operands[0] == sum ? 1 : 0];
        if (!other->is(OpKind::Mul)) continue;
        product = other->def;
      } else if (add->kind != OpKind::Fma || add->operands[2] != sum) {
        continue;
      }
      for (const int side : {0, 1}) {
        Value* old_total = product->operands[1 - side];
        if (std::count(match.rescales.begin(), match.rescales.end(), product->operands[side]) > 0 &&
            old_total->type == sum->type && is_known_before(old_total, match.top->def) &&
            uses_.parent(add) == uses_.parent(sum->def)) {
          match.old_total = old_total;
          match.total = add->result();
          return true;
        }
      }
    }
    return false;
  }

  /// Given the tops, finds the rest.
  bool complete(Match& match) const {
    for (const Op* sum : followers_of(match.top)) {
      if (!is_reduction(sum, OpKind::Add) || sum->get("dim") != match.dim) continue;
      match.gain = gain_of(sum->operands[0], match.scores, match.scale, match);
      if (match.gain == 0) continue;
      match.weights = exponentials_of(match.scores, match.scale, match);
      match.total = sum->result();
      if (match.old_top == nullptr) return true;
      match.rescales = exponentials_of(match.old_top, 1, match);
      if (find_running_total(sum->result(), match)) return true;
    }
    return false;
  }

  std::unordered_map<const Op*, size_t> places_;
  const ir::Uses& uses_;
};

/// Divides `scores` by the positive constant factors in it, and multiplies `scale` by them. A lane
/// that is selected to be -inf is so at any scale.
Value* take_out_scale(Value* scores, double& scale, ir::Builder& builder, size_t depth = 0) {
  const Op* op = scores->def;
  if (op == nullptr || depth >= kMostSteps) return scores;
  if (const double factor = constant_factor(op);
      is_usable_factor(scale * factor) && op->operands[0]->type == scores->type) {
    scale *= factor;
    return take_out_scale(op->operands[0], scale, builder, depth + 1);
  }
  if (op->kind != OpKind::Select) return scores;
  for (const int arm : {1, 2}) {
    if (!is_constant(op->operands[3 - arm], -HUGE_VAL)) continue;
    std::vector<Value*> operands = op->operands;
    operands[arm] = take_out_scale(operands[arm], scale, builder, depth + 1);
    if (operands != op->operands) return builder.value(OpKind::Select, operands, scores->type);
  }
  return scores;
}

void replace(const Match& match, const ir::Uses& uses, ir::Builder& builder, ir::ValueMap& map) {
  for (const Op* step : match.steps) ir::clone(builder, step, map);
  Value* scores = map(match.scores);
  double scale = match.scale;
  // Scores that are needed beyond the maximum and the exponent are computed anyway, and may be
  // compared with the top, which must then not be rounded differently.
  if (uses.of(match.scores).size() <= 1 + match.weights.size()) {
    scores = take_out_scale(scores, scale, builder);
  }
  const ir::LogSumExp op = builder.log_sum_exp(scores, match.dim, scale, match.gain,
                                               map(match.old_top), map(match.old_total));
  if (match.favours_first) op.op->attrs["first"] = int64_t{1};
  map.set(match.top, op.top());
  map.set(match.total, op.total());
  for (Value* weights : match.weights) map.set(weights, op.weights());
  for (Value* rescale : match.rescales) map.set(rescale, op.rescale());
}

}  // namespace

void find_log_sum_exp(ir::Kernel& kernel) {
  const ir::Uses uses(kernel);
  std::unordered_map<const Op*, Match> matches;
  ir::walk(kernel.root, [&](const Op* parent) {
    for (const ir::Region& region : parent->regions) {
      const Matcher matcher(region.ops, uses);
      for (const Op* op : region.ops) {
        if (!is_reduction(op, OpKind::Max) || !ir::is_float(op->result()->dtype())) continue;
        const Match whole{op->operands[0], static_cast<int>(op->get("dim")), op->result()};
        // The op leaves the weights of masked lanes unspecified.
        if (range_with_visible_mask(whole.scores->type.axes[whole.dim], op, uses)) continue;
        if (auto match = matcher.match(whole)) {
          match->favours_first = op->has("first");
          matches.emplace(match->top->def, *match);
        }
      }
    }
  });
  ir::rewrite(kernel, [&](const Op* op, ir::Builder& builder, ir::ValueMap& map) {
    const auto found = matches.find(op);
    if (found != matches.end()) replace(found->second, uses, builder, map);
    return found != matches.end();
  });
}

}  // namespace deuteron
