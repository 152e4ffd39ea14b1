#include <algorithm>
#include <set>

#include "cuda/lowering.h"
#include "cuda/order_chain.h"
#include "passes/effects.h"
#include "passes/integer_facts.h"
#include "passes/simplify.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

using OpSet = std::set<const Op*>;

bool uses_result_of(Op* user, const OpSet& ops) {
  bool found = false;
  for_each_use(user, [&](Value*& use) { found |= ops.contains(use->def); });
  return found;
}

/// `ops` and all that depend on them in `region`.
OpSet with_dependents(const Region& region, OpSet ops) {
  for (Op* op : region.ops) {
    if (uses_result_of(op, ops)) ops.insert(op);
  }
  return ops;
}

std::vector<Op*> direct_ops(const Region& region, OpKind kind) {
  std::vector<Op*> found = region.ops;
  std::erase_if(found, [&](const Op* op) { return op->kind != kind; });
  return found;
}

void release(Builder& builder, const std::vector<Op*>& takes) {
  for (const Op* take : takes) builder.op(OpKind::RingRelease, {}, {{"ring", take->get("ring")}});
}

/// Builds `body` under `a < b`, with no branch if that is `certain`.
std::vector<Value*> if_less(Builder& builder, Value* a, Value* b, bool certain,
                            const std::vector<Value*>& otherwise,
                            const std::function<std::vector<Value*>(Builder&)>& body) {
  if (certain) return body(builder);
  Op* branch = builder.begin_if(builder.pointwise(OpKind::Lt, {a, b}));
  Builder inside = builder.inside(branch->regions[0]);
  branch->regions[0].yields = body(inside);
  branch->regions[1].yields = otherwise;
  builder.finish_if(branch);
  return branch->results;
}

/// A loop of two dots, the second of which only adds to a carried value. That one is put off into
/// the next iteration, where it runs while the threads work on the result of the first:
///
///   for j: s = dot(q, k[j]); p = f(s); acc = dot(p, v[j], g(acc))
///
///   s = dot(q, k[0]); p = f(s); acc = g(acc)
///   for j > 0: start s = dot(q, k[j]); start acc = dot(p, v[j - 1], acc)
///              wait s; w = f(s); wait acc; acc = g(acc); p = w
///   acc = dot(p, v[last], acc)
class Rotation {
 public:
  static std::optional<Rotation> match(Loop loop, const Uses& uses) {
    Rotation rotation(loop);
    return rotation.partition(uses) ? std::optional(rotation) : std::nullopt;
  }

  std::vector<Value*> build(Builder& builder, bool ping_pong) const {
    const Range range = loop_.range();
    const std::vector<Value*> inits(loop_.op->operands.begin() + 2, loop_.op->operands.end());
    const auto rotated = [&](Builder& inside) {
      Kernel& kernel = inside.kernel();
      Value* second = inside.pointwise(OpKind::Add, {range.begin, kernel.index(range.stride())});
      Value* first_stop = inside.pointwise(OpKind::Min, {second, range.end});
      const std::vector<Value*> state = iteration(inside, range.begin, first_stop, inits, false);

      const Loop steady = inside.loop({second, range.end, range.axis, range.step}, state);
      Builder body = inside.inside(steady.body());
      const std::vector<Value*>& args = steady.body().args;
      steady.body().yields =
          iteration(body, args[0], args[1], {args.begin() + 2, args.end()}, ping_pong);

      std::vector<Value*> results = steady.op->results;
      results[carry_] = wait_for(inside, 0, {start_tail(inside, results)})[0];
      release(inside, tail_takes_);
      results.resize(inits.size());
      return results;
    };
    return if_less(builder, range.begin, range.end, known_length(range).low > 0, inits, rotated);
  }

  std::vector<Op*> takes() const { return direct_ops(loop_.body(), OpKind::RingTake); }

 private:
  explicit Rotation(Loop loop) : loop_(loop) {}

  bool partition(const Uses& uses) {
    const Region& body = loop_.body();
    const std::vector<Op*> dots = direct_ops(body, OpKind::Wgmma);
    if (dots.size() != 2 || ops_of_kind(loop_.op, OpKind::Wgmma).size() != 2) return false;
    head_ = dots[0];
    tail_ = dots[1];
    bool plain = uses.of(tail_->result()) == std::vector{loop_.op};
    walk(loop_.op, [&](const Op* op) {
      plain &= !synchronizes(op) && op->kind != OpKind::TmaStore &&
               (is_lowered(op->kind) || !has_effect(op));
    });
    if (!plain) return false;
    carry_ = std::ranges::find(body.yields, tail_->result()) - body.yields.begin();

    OpSet tail_ops{tail_};
    for (Op* take : takes()) {
      const OpSet users = with_dependents(body, {take});
      const bool feeds_tail = uses_result_of(tail_, {take});
      const auto is_read = [](const Op* op) { return op->kind == OpKind::FromShared; };
      if ((feeds_tail && users.contains(head_)) || std::ranges::any_of(users, is_read))
        return false;
      (feeds_tail ? tail_takes_ : head_takes_).push_back(take);
      if (feeds_tail) tail_ops.insert(users.begin(), users.end());
    }

    // What touches the accumulator, or the registers of the left operand, must wait for the dot.
    OpSet late;
    for (const Op* user : uses.of(loop_.carried(carry_))) {
      if (uses.parent(user) != loop_.op) return false;
      late.insert(user);
    }
    if (const Value* a = tail_->operands[0];
        (a->is(OpKind::Cast) || a->is(OpKind::Pack)) && uses.parent(a->def) == loop_.op) {
      late.insert(a->def);
    }
    late = with_dependents(body, late);
    if (late.contains(head_)) return false;

    const OpSet after_head = with_dependents(body, {head_});
    OpSet before_head{head_};
    for (Op* take : head_takes_) {
      for (const Value* tile : take->results)
        before_head.insert(uses.of(tile).begin(), uses.of(tile).end());
    }
    for (size_t i = body.ops.size(); i-- > 0;) {
      if (!before_head.contains(body.ops[i])) continue;
      for_each_use(body.ops[i], [&](Value*& use) { before_head.insert(use->def); });
    }
    for (Op* op : body.ops) {
      if (tail_ops.contains(op)) {
        tail_ops_.push_back(op);
      } else if (late.contains(op)) {
        late_.push_back(op);
      } else if (before_head.contains(op)) {
        head_ops_.push_back(op);
      } else {
        (after_head.contains(op) ? middle_ : independent_).push_back(op);
      }
    }
    find_handover(uses, tail_ops);
    return head_ops_.back() == head_ && !tail_->operands[2]->is_scalar();
  }

  /// The values that the tail needs from its own iteration, besides its accumulator.
  void find_handover(const Uses& uses, const OpSet& tail_ops) {
    for (const Op* op : tail_ops_) {
      for (Value* operand : op->operands) {
        const bool is_local = operand->owner == loop_.op ||
                              (operand->def != nullptr && uses.parent(operand->def) == loop_.op);
        if (is_local && !tail_ops.contains(operand->def) && operand != tail_->operands[2] &&
            std::ranges::count(handover_, operand) == 0) {
          handover_.push_back(operand);
        }
      }
    }
  }

  /// A state is the loop's carries, with the tail's accumulator in its carry's place, and then the
  /// handover.
  Value* start_tail(Builder& builder, const std::vector<Value*>& state) const {
    ValueMap map;
    map.set(tail_->operands[2], state[carry_]);
    map.set(handover_, {state.end() - std::ssize(handover_), state.end()});
    for (const Op* op : tail_ops_) clone(builder, op, map);
    return map(tail_->result());
  }

  /// From the state before an iteration to the state after it. The first starts from the inits.
  std::vector<Value*> iteration(Builder& builder, Value* position, Value* stop,
                                const std::vector<Value*>& state, bool ping_pong) const {
    const bool is_first = position == loop_.range().begin;
    const auto turn = [&](TurnStep step) {
      if (ping_pong) builder.op(OpKind::Turn, {}, {{"step", static_cast<int64_t>(step)}});
    };
    ValueMap map;
    const auto copy = [&](const std::vector<Op*>& ops) {
      for (const Op* op : ops) clone(builder, op, map);
    };
    map.set({loop_.range().position, loop_.range().stop}, {position, stop});
    for (size_t i = 0; i < loop_.carry_count(); ++i) map.set(loop_.carried(i), state[i]);

    turn(TurnStep::Wait);
    copy(head_ops_);
    Value* running = is_first ? nullptr : start_tail(builder, state);
    turn(TurnStep::Pass);
    copy(independent_);
    map.set(head_->result(), wait_for(builder, is_first ? 0 : 1, {map(head_->result())})[0]);
    release(builder, head_takes_);
    copy(middle_);
    if (!is_first) {
      map.set(loop_.carried(carry_), wait_for(builder, 0, {running})[0]);
      release(builder, tail_takes_);
    }
    copy(late_);

    std::vector<Value*> next = loop_.body().yields;
    next[carry_] = tail_->operands[2];
    next.insert(next.end(), handover_.begin(), handover_.end());
    return map(next);
  }

  Loop loop_;
  Op* head_ = nullptr;
  Op* tail_ = nullptr;
  size_t carry_ = 0;
  std::vector<Op*> head_takes_;
  std::vector<Op*> tail_takes_;
  std::vector<Op*> head_ops_;     // The first dot and what it needs.
  std::vector<Op*> tail_ops_;     // The second dot and its takes.
  std::vector<Op*> independent_;  // What needs neither.
  std::vector<Op*> middle_;       // What needs the first.
  std::vector<Op*> late_;
  std::vector<Value*> handover_;
};

class OverlapPass {
 public:
  OverlapPass(Kernel& kernel, Lowering& lowering)
      : kernel_(kernel), lowering_(lowering), uses_(kernel) {}

  void run() {
    const std::vector<Op*> roles = direct_ops(kernel_.body(), OpKind::Roles);
    Region& program = roles.empty() ? kernel_.body() : roles[0]->regions[0];
    visit(program);
    if (!ops_of_kind(kernel_.root, OpKind::Turn).empty()) {
      const auto turn = [&](TurnStep step) {
        return kernel_.new_op(OpKind::Turn, {}, {{"step", static_cast<int64_t>(step)}});
      };
      program.ops.insert(program.ops.begin(), turn(TurnStep::Start));
      program.ops.push_back(turn(TurnStep::Finish));
    }
    remove_dead_code(kernel_);
  }

 private:
  /// By default each dot is waited for at once, and a slot is released after its last use.
  void visit(Region& region) {
    if (lowering_.schedule.overlap && lowering_.schedule.wgmma &&
        order_chain(kernel_, region, lowering_.schedule))
      return;
    std::map<const Op*, std::vector<Op*>> releases;
    for (Op* take : direct_ops(region, OpKind::RingTake)) {
      const auto last = std::find_if(region.ops.rbegin(), region.ops.rend(), [&](Op* op) {
        return op == take || uses_result_of(op, {take});
      });
      // The fence before a release would wait for loads that have only just started.
      releases[(*last)->kind == OpKind::FromShared ? region.ops.back() : *last].push_back(take);
    }
    ValueMap finished;
    rebuild(kernel_, region, [&](Op* op, Builder& builder) {
      replace_uses(op, finished);
      if (op->kind != OpKind::For || !overlap(builder, {op}, finished)) {
        for (Region& inner : op->regions) visit(inner);
        builder.append(op);
        if (op->kind == OpKind::Wgmma && lowering_.schedule.wgmma)
          finished.set(op->results, wait_for(builder, 0, op->results));
      }
      release(builder, releases[op]);
    });
    region.yields = finished(region.yields);
  }

  bool overlap(Builder& builder, Loop loop, ValueMap& finished) {
    if (!lowering_.schedule.overlap || !lowering_.schedule.wgmma || loop.is_endless()) return false;
    if (only_accumulates(loop)) {
      defer_waits(builder, loop, finished);
      return true;
    }
    const auto rotation = Rotation::match(loop, uses_);
    if (!rotation) return false;
    const bool ping_pong =
        lowering_.schedule.ping_pong && lowering_.schedule.threads > kWarpgroupThreads;
    finished.set(loop.op->results, rotation->build(builder, ping_pong));
    return true;
  }

  /// Whether each dot of a loop takes shared operands and adds to a carry that nothing else sees.
  bool only_accumulates(Loop loop) const {
    const std::vector<Op*> dots = direct_ops(loop.body(), OpKind::Wgmma);
    const auto accumulates = [&](Op* dot) {
      const Value* acc = dot->operands[2];
      const auto& yields = loop.body().yields;
      const size_t carry = std::ranges::find(yields, dot->result()) - yields.begin();
      return is_shared(dot->operands[0]) && carry < yields.size() && acc == loop.carried(carry) &&
             uses_.of(acc).size() == 1 && uses_.of(dot->result()).size() == 1;
    };
    return !dots.empty() && dots.size() == ops_of_kind(loop.op, OpKind::Wgmma).size() &&
           ops_of_kind(loop.op, OpKind::ToShared).empty() &&
           ops_of_kind(loop.op, OpKind::FromShared).empty() &&
           std::ranges::all_of(dots, accumulates);
  }

  /// An iteration waits for the dots of the one before, and frees that one's slots.
  void defer_waits(Builder& builder, Loop loop, ValueMap& finished) {
    const Range range = loop.range();
    const std::vector<Op*> takes = direct_ops(loop.body(), OpKind::RingTake);
    for (const Op* take : takes) {
      int& least = lowering_.rings[take->get("ring")].min_stages;
      least = std::max(least, 2);
    }
    const auto release_takes = [&](Builder& inside) {
      release(inside, takes);
      return std::vector<Value*>{};
    };
    std::vector<Value*> sums;
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      if (loop.next(i)->is(OpKind::Wgmma)) sums.push_back(loop.op->results[i]);
    }
    Builder body = builder.inside(loop.body());
    wait_for(body, std::ssize(direct_ops(loop.body(), OpKind::Wgmma)), {});
    if_less(body, range.begin, range.position, false, {}, release_takes);

    builder.append(loop.op);
    finished.set(sums, wait_for(builder, 0, sums));
    if_less(builder, range.begin, range.end, known_length(range).low > 0, {}, release_takes);
  }

  Kernel& kernel_;
  Lowering& lowering_;
  Uses uses_;
};

}  // namespace

void overlap_dots(Kernel& kernel, Lowering& lowering) {
  if (!ops_of_kind(kernel.root, OpKind::Wgmma).empty()) OverlapPass(kernel, lowering).run();
}

}  // namespace deuteron::cuda
