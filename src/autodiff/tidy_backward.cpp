#include "autodiff/tidy_backward.h"

#include <algorithm>

#include "ir/rewrite.h"
#include "passes/fold.h"
#include "passes/simplify.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

/// Says if there were any. Their only effect is their break.
bool remove_unused_endless_loops(Kernel& kernel) {
  const Uses uses(kernel);
  size_t count = 0;
  const auto is_unused = [&](const Op* op) {
    return op->has("endless") &&
           std::ranges::all_of(op->results, [&](const Value* x) { return uses.of(x).empty(); });
  };
  walk(kernel.root, [&](Op* op) {
    for (Region& region : op->regions) count += std::erase_if(region.ops, is_unused);
  });
  return count > 0;
}

/// x / y  =>  x * (1 / y), where a quotient's own derivative needs that reciprocal of a smaller
/// tile.
void reuse_reciprocals(Kernel& kernel) {
  const Uses uses(kernel);
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap& map) {
    if (op->kind != OpKind::Div || !op->operands[1]->is(OpKind::Broadcast)) return false;
    const Op* spread = op->operands[1]->def;
    const auto is_reciprocal = [](const Op* user) {
      return user->kind == OpKind::Div && is_constant(user->operands[0], 1);
    };
    Value* divisor = spread->operands[0];
    if (std::ranges::none_of(uses.of(divisor), is_reciprocal)) return false;
    Value* factor =
        builder.pointwise(OpKind::Div, {kernel.constant(divisor->dtype(), 1.0), divisor});
    factor = builder.broadcast(factor, op->result()->type.axes, spread->get<Ints>("dims"));
    map.set(op->result(), builder.pointwise(OpKind::Mul, {op->operands[0], factor}));
    return true;
  });
}

class Threader {
 public:
  Threader(Kernel& kernel, const std::unordered_set<const Value*>& sums)
      : kernel_(kernel), uses_(kernel), sums_(sums) {}

  void run() {
    for (Op* op : ops_of_kind(kernel_.root, OpKind::For)) {
      const Loop loop{op};
      for (size_t i = 0; i < loop.carry_count(); ++i) {
        Value*& next = loop.next(i);
        if (!sums_.contains(op->results[i]) || !next->is(OpKind::Add) ||
            uses_.of(next).size() != 1 || next->def->operands[0] != loop.carried(i)) {
          continue;
        }
        Value* term = next->def->operands[1];
        if (absorb(term, loop.carried(i), op)) next = term;
      }
    }
  }

 private:
  /// Makes `term` come out larger by `sum`, which `loop` carries, if that is free.
  bool absorb(Value*& term, Value* sum, const Op* loop) {
    if (is_constant(term, 0)) {
      term = sum;
      return true;
    }
    Op* op = term->def;
    if (op == nullptr || term->type != sum->type || uses_.of(term).size() != 1 ||
        !uses_.is_inside(op, loop)) {
      return false;
    }
    const size_t place = std::ranges::find(op->results, term) - op->results.begin();
    switch (op->kind) {
      case OpKind::Dot:
        return absorb(op->operands[2], sum, loop);
      case OpKind::Add:
        return absorb(op->operands[0], sum, loop) || absorb(op->operands[1], sum, loop);
      case OpKind::For:
        return sums_.contains(term) && absorb(Loop{op}.init(place), sum, loop);
      case OpKind::If:
        for (Region& arm : op->regions) {
          Value*& yield = arm.yields[place];
          const bool is_own = yield->def != nullptr && uses_.parent(yield->def) == op;
          if ((is_own || is_constant(yield, 0)) && absorb(yield, sum, loop)) continue;
          yield = Builder(kernel_, arm.ops, op->loc).pointwise(OpKind::Add, {sum, yield});
        }
        return true;
      default:
        return false;
    }
  }

  Kernel& kernel_;
  Uses uses_;
  const std::unordered_set<const Value*>& sums_;
};

}  // namespace

void tidy_backward(Kernel& kernel, const std::unordered_set<const Value*>& sums) {
  remove_dead_code(kernel);
  simplify(kernel);
  while (remove_unused_endless_loops(kernel)) remove_dead_code(kernel);
  Threader(kernel, sums).run();
  reuse_reciprocals(kernel);
  simplify(kernel);
}

}  // namespace deuteron::autodiff
