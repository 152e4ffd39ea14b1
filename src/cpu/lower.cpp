#include "cpu/lower.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "interpreter/interpreter.h"
#include "ir/rewrite.h"
#include "passes/effects.h"
#include "passes/integer_facts.h"
#include "passes/spell_log_sum_exp.h"

namespace deuteron::cpu {
namespace {

using namespace ir;
using Axes = std::vector<Axis*>;

bool is_arithmetic_on_bools(const Op* op) {
  constexpr OpKind kNative[] = {OpKind::Cast, OpKind::Not, OpKind::And,
                                OpKind::Or,   OpKind::Xor, OpKind::Select};
  return (is_pointwise(op->kind) || op->kind == OpKind::Reduce) &&
         op->operands.back()->dtype() == DType::Bool &&
         std::count(std::begin(kNative), std::end(kNative), op->kind) == 0;
}

Value* compute_in_integers(const Op* op, Builder& b) {
  std::vector<Value*> operands = op->operands;
  for (Value*& operand : operands) operand = b.cast(operand, DType::I32);
  if (op->kind != OpKind::Reduce) return b.cast(b.pointwise(op->kind, operands), DType::Bool);
  const OpKind combiner = combiner_of(op);
  const bool any = combiner == OpKind::Add || combiner == OpKind::Max;
  const auto dim = static_cast<int>(op->get("dim"));
  return b.cast(b.reduce(any ? OpKind::Max : OpKind::Min, operands[0], dim), DType::Bool);
}

/// A reshape keeps the lanes of the axes that stay at either end to themselves.
void add_mixed_axes(const Op* reshape, std::set<const Axis*>& mixed) {
  Axes from = reshape->operands[0]->type.axes;
  Axes to = reshape->result()->type.axes;
  while (!from.empty() && !to.empty() && from.back() == to.back()) {
    from.pop_back();
    to.pop_back();
  }
  const auto differ = std::mismatch(from.begin(), from.end(), to.begin(), to.end());
  mixed.insert(differ.first, from.end());
  mixed.insert(differ.second, to.end());
}

std::set<const Axis*> axes_with_visible_masks(const Kernel& kernel, const Uses& uses) {
  std::set<const Axis*> visible;
  walk(kernel.root, [&](Op* op) {
    if (op->kind == OpKind::Reshape) add_mixed_axes(op, visible);
    if (op->kind != OpKind::For) return;
    Axis* axis = Loop{op}.range().axis;
    if (axis == nullptr) return;
    const bool carried = std::any_of(op->results.begin(), op->results.end(),
                                     [&](Value* result) { return has_axis(result, axis); });
    if (carried || uses.range_of(axis, op)) visible.insert(axis);
  });
  return visible;
}

class MaskSpeller {
 public:
  explicit MaskSpeller(Kernel& kernel)
      : kernel_(kernel), uses_(kernel), visible_(axes_with_visible_masks(kernel, uses_)) {}

  std::set<const Axis*> run() {
    rewrite(kernel_, [&](Op* op, Builder& b, ValueMap&) {
      mask_operands(op, b);
      return false;
    });
    return visible_;
  }

 private:
  /// The lanes of a tile that are valid along `dims`, at `op`; null if that is all of them.
  Value* valid_lanes(const Op* op, const Axes& axes, const Ints& dims, Builder& b) const {
    Value* valid = nullptr;
    for (const int64_t dim : dims) {
      if (!visible_.contains(axes[dim])) continue;
      const auto range = uses_.range_of(axes[dim], op);
      if (!range || is_always_full(*range)) continue;
      Value* count = b.cast(b.pointwise(OpKind::Sub, {range->stop, range->position}), DType::I32);
      Value* along = b.pointwise(OpKind::Lt, {b.iota(axes[dim], DType::I32), count});
      along = b.broadcast(along, axes, {dim});
      valid = valid == nullptr ? along : b.pointwise(OpKind::And, {valid, along});
    }
    return valid;
  }

  void neutralize(const Op* op, Value*& x, const Ints& dims, OpKind combiner, Builder& b) const {
    if (Value* valid = valid_lanes(op, x->type.axes, dims, b)) {
      Value* identity = kernel_.constant(x->dtype(), identity_of(combiner, x->dtype()));
      x = b.pointwise(OpKind::Select, {valid, x, identity});
    }
  }

  void mask_operands(Op* op, Builder& b) const {
    const auto all_dims = [](const Value* x) { return dims_without(x->type.rank(), -1); };
    if (is_access(op->kind)) {
      const Access access{op};
      const Value* tile = access.value();
      if (Value* valid = valid_lanes(op, tile->type.axes, all_dims(tile), b)) {
        op->operands[access.tensor()->rank()] = b.pointwise(OpKind::And, {valid, access.mask()});
      }
    } else if (op->kind == OpKind::Reduce) {
      neutralize(op, op->operands[0], {op->get("dim")}, combiner_of(op), b);
    } else if (op->kind == OpKind::Dot) {
      neutralize(op, op->operands[0], all_dims(op->result()), OpKind::Add, b);
      neutralize(op, op->operands[1], all_dims(op->result()), OpKind::Add, b);
    }
  }

  Kernel& kernel_;
  Uses uses_;
  std::set<const Axis*> visible_;
};

}  // namespace

void expand_ops(Kernel& kernel) {
  rewrite(kernel, [](Op* op, Builder& b, ValueMap& map) {
    if (op->kind == OpKind::Assembly) throw needs_gpu(op);
    if (op->kind == OpKind::LogSumExp) {
      expand_log_sum_exp({op}, b, map);
      return true;
    }
    if (is_arithmetic_on_bools(op)) {
      map.set(op->result(), compute_in_integers(op, b));
      return true;
    }
    if (op->kind == OpKind::Dot) {
      for (Value*& operand : op->operands) operand = b.cast(operand, op->result()->dtype());
    }
    return false;
  });
}

std::set<const Axis*> spell_out_visible_masks(Kernel& kernel) { return MaskSpeller(kernel).run(); }

}  // namespace deuteron::cpu
