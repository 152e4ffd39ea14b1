#include <algorithm>
#include <cmath>

#include "cuda/lowering.h"
#include "passes/simplify.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

/// Whether it is a positive multiple of `old - max(old, x)`, as in an online softmax, which may put
/// 0 for a maximum of -inf.
bool is_gap(const Value* x) {
  while (x->is(OpKind::Mul) && x->def->operands[1]->as_float() > 0.0) x = x->def->operands[0];
  if (!x->is(OpKind::Sub)) return false;
  const Value* top = x->def->operands[1];
  if (top->is(OpKind::Select)) {
    const std::vector<Value*>& choice = top->def->operands;
    if (choice[1]->as_float() == 0.0 || choice[2]->as_float() == 0.0)
      top = choice[choice[1]->constant ? 2 : 1];
  }
  return (top->is(OpKind::Max) || top->is(OpKind::Fmax)) &&
         std::ranges::count(top->def->operands, x->def->operands[0]) > 0;
}

/// A factor above 1 would let parts that cancel grow apart, until they overflow.
bool is_safe_factor(const Value* factor) {
  while (factor->is(OpKind::Broadcast)) factor = factor->def->operands[0];
  if (const auto number = factor->as_float()) return std::fabs(*number) <= 1;
  const bool is_power = factor->is(OpKind::Exp) || factor->is(OpKind::Exp2);
  return is_int(factor->dtype()) || (is_power && is_gap(factor->def->operands[0]));
}

/// The operand of a carry's update that is a finished reduction which could wait until the loop
/// ends: `carried <combiner> reduction`, or `carried * factor + reduction`. Nothing else may see
/// the carry. A scalar cannot wait in a tile, whose threads hold different elements.
Value** deferrable(Loop loop, size_t i, const Uses& uses) {
  const auto used_once = [&](const Value* value) { return uses.of(value).size() == 1; };
  Op* update = loop.next(i)->def;
  if (update == nullptr || update->operands.size() != 2 || uses.parent(update) != loop.op ||
      !used_once(loop.next(i)) || !used_once(loop.carried(i))) {
    return nullptr;
  }
  for (const int side : {0, 1}) {
    Value*& reduction = update->operands[side];
    const Value* old = update->operands[1 - side];
    if (!reduction->is(OpKind::ReduceThreads) || !reduction->def->has("combiner") ||
        combiner_of(reduction->def) != update->kind || !used_once(reduction) ||
        reduction->type != loop.carried(i)->type) {
      continue;
    }
    const bool is_rescaled =
        update->kind == OpKind::Add && old->is(OpKind::Mul) && used_once(old) &&
        uses.of(loop.carried(i))[0] == old->def &&
        is_safe_factor(old->def->operands[old->def->operands[0] == loop.carried(i) ? 1 : 0]);
    if (old == loop.carried(i) || is_rescaled) return &reduction;
  }
  return nullptr;
}

}  // namespace

void sink_reductions(Kernel& kernel) {
  const Uses uses(kernel);
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap& map) {
    if (op->kind != OpKind::For) return false;
    const Loop loop{op};
    std::vector<std::pair<Value*, const Op*>> deferred;
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      Value** reduction = deferrable(loop, i, uses);
      if (reduction == nullptr) continue;
      const Op* across = (*reduction)->def;
      *reduction = across->operands[0];
      // The initial value must count once, not once a part.
      Value* is_first =
          builder.value(OpKind::IsFirstPart, {}, {DType::Bool}, Spread::of(across).attributes());
      const DType dtype = loop.init(i)->dtype();
      Value* identity = kernel.constant(dtype, identity_of(combiner_of(across), dtype));
      loop.init(i) = builder.pointwise(OpKind::Select, {is_first, loop.init(i), identity});
      deferred.emplace_back(op->results[i], across);
    }
    builder.append(op);
    for (const auto& [parts, across] : deferred) {
      map.set(parts, builder.value(OpKind::ReduceThreads, {parts}, parts->type, across->attrs));
      map(parts)->name = parts->name;
    }
    return true;
  });
  remove_dead_code(kernel);
}

}  // namespace deuteron::cuda
