#include <algorithm>
#include <optional>

#include "cuda/lowering.h"
#include "passes/simplify.h"
#include "schedule/dot_chains.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

// Below this many elements a thread, the select is no dearer than the branch.
constexpr int64_t kLeastSlots = 16;
// The deepest condition that is worth analysing.
constexpr int kMostDepth = 10;

/// Writes scalar code that bounds a tile of lane indices. The bounds are i64, so that they show
/// where narrower arithmetic would wrap.
class Bounder {
 public:
  Bounder(Builder& builder, const Mapping& mapping) : builder_(builder), mapping_(mapping) {}

  /// A scalar that is true only if every lane of `condition` equals `wanted`; null if none is
  /// found.
  Value* everywhere(Value* condition, bool wanted, int depth = 0) {
    varies_ |= condition->is_scalar();
    if (condition->is_scalar()) return wanted ? condition : make(OpKind::Not, {condition});
    const Op* def = condition->def;
    if (def == nullptr || depth > kMostDepth) return nullptr;
    if (def->kind == OpKind::Broadcast || def->kind == OpKind::Not) {
      return everywhere(def->operands[0], wanted == (def->kind == OpKind::Broadcast), depth + 1);
    }
    if (def->kind == OpKind::And || def->kind == OpKind::Or) {
      Value* a = everywhere(def->operands[0], wanted, depth + 1);
      Value* b = everywhere(def->operands[1], wanted, depth + 1);
      if (a == nullptr || b == nullptr) return nullptr;
      return make(wanted == (def->kind == OpKind::And) ? OpKind::And : OpKind::Or, {a, b});
    }
    if (def->kind != OpKind::Lt && def->kind != OpKind::Le) return nullptr;
    const auto a = bounds(def->operands[0], depth + 1);
    const auto b = bounds(def->operands[1], depth + 1);
    if (!a || !b) return nullptr;
    const OpKind opposite = def->kind == OpKind::Lt ? OpKind::Le : OpKind::Lt;
    Value* test = wanted ? make(def->kind, {a->high, b->low}) : make(opposite, {b->high, a->low});
    for (Value* exact : std::exchange(exact_, {})) test = make(OpKind::And, {test, exact});
    return test;
  }

  /// Whether the bounds so far depend on more than constants.
  bool varies() const { return varies_; }

 private:
  struct Interval {
    Value* low;
    Value* high;
  };

  Value* make(OpKind kind, std::vector<Value*> operands) {
    return builder_.pointwise(kind, std::move(operands));
  }
  Value* number(int64_t value) { return builder_.kernel().constant(DType::I64, value); }

  std::optional<Interval> bounds(Value* value, int depth) {
    if (value->dtype() != DType::I32 && value->dtype() != DType::I64) return std::nullopt;
    if (value->is_scalar()) {
      varies_ |= !value->constant;
      Value* wide = builder_.cast(value, DType::I64);
      return Interval{wide, wide};
    }
    const Op* def = value->def;
    if (def == nullptr || depth > kMostDepth) return std::nullopt;
    if (def->kind == OpKind::Iota) {
      return Interval{number(0), number(mapping_.lanes(value->type.axes[0]) - 1)};
    }
    if (def->kind == OpKind::Broadcast ||
        (def->kind == OpKind::Cast && value->dtype() == DType::I64)) {
      return bounds(def->operands[0], depth + 1);
    }
    if (def->kind != OpKind::Add && def->kind != OpKind::Sub) return std::nullopt;
    const auto a = bounds(def->operands[0], depth + 1);
    auto b = bounds(def->operands[1], depth + 1);
    if (!a || !b) return std::nullopt;
    if (def->kind == OpKind::Sub) std::swap(b->low, b->high);
    Interval sum{make(def->kind, {a->low, b->low}), make(def->kind, {a->high, b->high})};
    if (value->dtype() == DType::I32) {
      // Narrowing both ends keeps them in order unless the lanes between them wrap.
      sum = {builder_.cast(sum.low, DType::I32), builder_.cast(sum.high, DType::I32)};
    }
    exact_.push_back(make(OpKind::Le, {sum.low, sum.high}));
    return Interval{builder_.cast(sum.low, DType::I64), builder_.cast(sum.high, DType::I64)};
  }

  Builder& builder_;
  const Mapping& mapping_;
  std::vector<Value*> exact_;
  bool varies_ = false;
};

/// Whether a tile is made on demand from a ring's slot, in whatever layout a dot asks for. A branch
/// would fix another.
bool follows_ring(const Value* tile, int depth = 0) {
  if (tile->is_scalar() || tile->def == nullptr || depth > kMostDepth) return false;
  if (tile->is(OpKind::FromShared)) return true;
  return tile->def->kind < OpKind::Load &&
         std::ranges::any_of(tile->def->operands,
                             [&](const Value* x) { return follows_ring(x, depth + 1); });
}

/// Copies the tile ops behind a condition, so that they too run only in the branch.
Value* recompute(Builder& builder, Value* value, ValueMap& copies) {
  if (!value->is_scalar() && !copies.contains(value)) {
    for (Value* operand : value->def->operands) recompute(builder, operand, copies);
    clone(builder, value->def, copies);
  }
  return copies(value);
}

}  // namespace

void guard_selects(Kernel& kernel, Lowering& lowering) {
  const Uses uses(kernel);
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap& map) {
    if (op->kind != OpKind::Select || op->operands[0]->is_scalar()) return false;
    const bool keeps_first = op->operands[2]->is_scalar();
    Value* kept = op->operands[keeps_first ? 1 : 2];
    const bool worthwhile =
        uses.parent(op)->kind == OpKind::For && !kept->is_scalar() &&
        (dot_origin(kept) != DotOrigin::None || !follows_ring(kept)) &&
        element_count(op->result()->type) >= kLeastSlots * lowering.schedule.threads;
    if (!worthwhile) return false;
    Bounder bounder(builder, lowering.mapping);
    Value* needless = bounder.everywhere(op->operands[0], keeps_first);
    if (needless == nullptr || !bounder.varies()) return false;

    Op* branch = builder.begin_if(needless);
    branch->attrs["guard"] = int64_t{1};
    Builder partial = builder.inside(branch->regions[1]);
    ValueMap copies;
    recompute(partial, op->operands[0], copies);
    branch->regions[0].yields = {kept};
    branch->regions[1].yields = {clone(partial, op, copies)->result()};
    builder.finish_if(branch);
    map.set(op->result(), branch->result());
    return true;
  });
  remove_dead_code(kernel);
}

}  // namespace deuteron::cuda
