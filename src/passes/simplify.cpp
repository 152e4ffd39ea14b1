#include "passes/simplify.h"

#include <algorithm>

#include "ir/rewrite.h"
#include "passes/affine_indices.h"
#include "passes/effects.h"
#include "passes/fold.h"
#include "passes/fold_extracts.h"
#include "passes/integer_facts.h"
#include "passes/redundancy.h"

namespace deuteron {
namespace {

using ir::Builder;
using ir::Op;
using ir::OpKind;
using ir::Value;
using ir::ValueMap;

/// One sweep of local rules. Each says if it replaced its op, as `ir::rewrite` asks.
class Folder {
 public:
  bool sweep(ir::Kernel& kernel) {
    ir::rewrite(kernel, [&](Op* op, Builder& builder, ValueMap& map) {
      const bool replaced = apply(op, builder, map);
      changed_ |= replaced;
      return replaced;
    });
    return changed_;
  }

 private:
  bool apply(Op* op, Builder& builder, ValueMap& map) {
    if (op->kind == OpKind::If) return fold_if(op, builder, map);
    if (op->kind == OpKind::For) return fold_loop({op}, map);
    if (has_layout(op)) return false;
    if (ir::is_access(op->kind)) return fold_access({op}, builder, map);
    if (op->kind == OpKind::Extract) {
      tidy_indices(op, op->operands.size() - 1, builder);
      return false;
    }
    Value* simpler = fold(op, builder);
    if (simpler != nullptr) replace(op->result(), simpler, builder, map);
    return simpler != nullptr;
  }

  static void replace(Value* result, Value* simpler, Builder& builder, ValueMap& map) {
    if (simpler->is_scalar()) simpler = builder.splat(simpler, result->type.axes);
    if (simpler->def != nullptr && simpler->name.empty()) simpler->name = result->name;
    map.set(result, simpler);
  }

  void tidy_indices(Op* op, size_t count, Builder& builder) {
    for (size_t i = 0; i < count; ++i) op->operands[i] = without_splat(op->operands[i]);
    changed_ |= make_indices_affine(op, builder);
  }

  bool fold_access(ir::Access access, Builder& builder, ValueMap& map) {
    if (!is_constant(access.mask(), 0)) {
      tidy_indices(access.op, access.tensor()->sizes.size() + 1, builder);
      return false;
    }
    if (!access.is_store()) {
      Value* zero = builder.kernel().constant(access.tensor()->dtype, int64_t{0});
      replace(access.op->result(), zero, builder, map);
    }
    return true;
  }

  /// Python's `a and b` and `a or b` need no branch where `b` is a little scalar arithmetic.
  static bool fold_short_circuit(Op* op, Builder& builder, ValueMap& map) {
    constexpr size_t kMostOps = 4;
    const auto is_cheap = [](const Op* inner) {
      return ir::is_pointwise(inner->kind) && inner->result()->is_scalar();
    };
    Value* condition = op->operands[0];
    for (const int side : {0, 1}) {
      const ir::Region& arm = op->regions[side];
      const ir::Region& other = op->regions[1 - side];
      if (other.yields != std::vector{condition} || !other.ops.empty() ||
          arm.ops.size() > kMostOps || !std::ranges::all_of(arm.ops, is_cheap)) {
        continue;
      }
      for (Op* inner : arm.ops) builder.append(inner);
      map.set(op->result(),
              builder.pointwise(side == 0 ? OpKind::And : OpKind::Or, {condition, arm.yields[0]}));
      return true;
    }
    return false;
  }

  bool fold_if(Op* op, Builder& builder, ValueMap& map) {
    if (const auto condition = op->operands[0]->as_int()) {
      const ir::Region& taken = op->regions[*condition != 0 ? 0 : 1];
      for (Op* inner : taken.ops) builder.append(inner);
      map.set(op->results, taken.yields);
      return true;
    }
    if (fold_short_circuit(op, builder, map)) return true;
    for (size_t i = 0; i < op->results.size(); ++i) {
      if (op->regions[0].yields[i] != op->regions[1].yields[i]) continue;
      map.set(op->results[i], op->regions[0].yields[i]);
      changed_ = true;
    }
    return false;
  }

  bool fold_loop(ir::Loop loop, ValueMap& map) {
    const bool never_runs = known_length(loop.range()).high <= 0;
    bool has_fixed_carry = false;
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      if (!never_runs && loop.next(i) != loop.carried(i) && loop.next(i) != loop.init(i)) continue;
      map.set(loop.op->results[i], loop.init(i));
      map.set(loop.carried(i), loop.init(i));
      has_fixed_carry = true;
    }
    if (has_fixed_carry) ir::replace_uses(loop.op, map);
    changed_ |= has_fixed_carry;
    return never_runs;
  }

  bool changed_ = false;
};

/// acc + dot(a, b, 0) => dot(a, b, acc). A broadcast is cheaper to add afterwards than to start
/// from.
bool accumulate_in_dots(ir::Kernel& kernel) {
  if (ir::ops_of_kind(kernel.root, OpKind::Dot).empty()) return false;
  const ir::Uses uses(kernel);
  bool changed = false;
  for (Op* add : ir::ops_of_kind(kernel.root, OpKind::Add)) {
    for (const int side : {1, 0}) {
      const Value* product = add->operands[side];
      Value* acc = add->operands[1 - side];
      if (!product->is(OpKind::Dot) || !is_constant(product->def->operands[2], 0) ||
          uses.of(product).size() != 1 || uses.parent(product->def) != uses.parent(add) ||
          acc->is_scalar() || acc->is(OpKind::Broadcast) || has_layout(add)) {
        continue;
      }
      const Op* dot = product->def;
      *add = {OpKind::Dot, {dot->operands[0], dot->operands[1], acc}, add->results, {}, dot->attrs,
              dot->loc};
      changed = true;
      break;
    }
  }
  return changed;
}

}  // namespace

void simplify(ir::Kernel& kernel) {
  for (bool changed = true; changed;) {
    changed = Folder().sweep(kernel);
    changed |= hoist_invariants(kernel);
    changed |= merge_equal_ops(kernel);
    remove_dead_code(kernel);
    if (!changed) changed = fold_extracts(kernel);
    if (!changed) changed = accumulate_in_dots(kernel);
  }
}

}  // namespace deuteron
