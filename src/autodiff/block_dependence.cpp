#include "autodiff/block_dependence.h"

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "autodiff/index_form.h"
#include "autodiff/nests.h"
#include "autodiff/skipped_work.h"
#include "passes/effects.h"
#include "passes/fold.h"
#include "passes/integer_facts.h"
#include "support/math.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

/// How a value depends on the way that the axis is cut into tiles.
struct Trait {
  enum Kind {
    Clean,    // Not at all. A lane along the axis has the value of the element that it stands for.
    Edge,     // A scalar that follows from the bounds of the tile.
    Partial,  // The tile's share of a reduction over the axis.
    Total,    // The shares of the tiles so far, combined.
    Dependent,  // In any other way.
  };

  Kind kind = Clean;
  OpKind combiner = OpKind::Add;

  bool operator==(const Trait&) const = default;
};

constexpr Trait kDependent{Trait::Dependent};
constexpr Trait kPartialSum{Trait::Partial};

class Analysis {
 public:
  Analysis(const Draft& draft, const Iterations& iterations, const Axis* axis,
           bool is_nested = false)
      : draft_(draft), iterations_(iterations), axis_(axis), is_nested_(is_nested) {}

  BlockDependence run() {
    for (const Range& range : ranges(draft_.root)) {
      if (range.axis == axis_) enter(range);
    }
    visit(draft_.root->regions[0]);
    return result_;
  }

 private:
  Trait of(const Value* value) const {
    const auto found = traits_.find(value);
    return found == traits_.end() ? Trait{} : found->second;
  }
  bool is_clean(const Value* value) const { return of(value).kind == Trait::Clean; }
  bool is_zero(Value* value) const { return is_constant(value, 0) || zeros_.contains(value); }
  void conclude(BlockDependence dependence) { result_ = std::max(result_, dependence); }

  void enter(const Range& range) {
    range_ = range;
    traits_[range.position] = traits_[range.stop] = {Trait::Edge};
  }

  bool has_product_axis(const Axis* axis) const {
    return std::ranges::any_of(axis->factors,
                               [&](const Axis* x) { return x == axis_ || has_product_axis(x); });
  }

  void set(const Value* value, Trait trait) {
    const std::vector<Axis*>& axes = value->type.axes;
    const auto lanes = std::ranges::count(axes, axis_);
    if (lanes > (range_ && trait.kind != Trait::Partial && trait.kind != Trait::Total ? 1 : 0) ||
        std::ranges::any_of(axes, [&](const Axis* x) { return has_product_axis(x); })) {
      trait = kDependent;
    }
    // The sums that the statistics are from stand beside them in the draft.
    traits_[value] = draft_.note(value).is_statistic ? Trait{} : trait;
  }

  void visit(const Region& region) {
    for (Op* op : region.ops) {
      if (op->kind == OpKind::For) {
        visit_loop({op});
      } else if (op->kind == OpKind::If) {
        visit_branch(op);
      } else {
        if (has_effect(op)) visit_effect(op);
        const Trait trait = trait_of(op);
        for (const Value* result : op->results) set(result, trait);
        if (trait.kind == Trait::Edge) note_if_coarse(op);
      }
    }
  }

  /// Whether a scalar is the same for an element, whichever tile that lies in.
  bool is_coarse(const Value* value) const {
    return is_clean(value) || (of(value).kind == Trait::Edge && coarse_.contains(value));
  }

  void note_if_coarse(const Op* op) {
    const int64_t most = axis_->max_block;
    const bool has_one_quotient =
        op->kind == OpKind::FloorDiv && range_ && op->operands[0] == range_->position &&
        axis_->observable && is_power_of_two(most) && is_multiple_of(range_->begin, most) &&
        op->operands[1]->constant && is_multiple_of(op->operands[1], most);
    coarse_.erase(op->result());
    if (has_one_quotient ||
        std::ranges::all_of(op->operands, [&](Value* x) { return is_coarse(x); }))
      coarse_.insert(op->result());
  }

  /// Whether the loop gives the same wherever the tile's edges put this bound.
  bool skips_only(Loop loop, Value* bound, bool is_begin) const {
    const auto is_harmless = [&](Value* term) {
      return is_coarse(term) || is_idle_beyond(iterations_, loop, term, is_begin);
    };
    if (!std::ranges::all_of(extremes_of(bound, is_begin ? OpKind::Max : OpKind::Min), is_harmless))
      return false;
    // The bound also moves the loop's own steps, or cuts a tile short.
    const Range range = loop.range();
    if (range.axis == nullptr) return !is_begin || range.step == 1;
    return !is_nested_ &&
           Analysis(draft_, iterations_, range.axis, true).run() != BlockDependence::Possible;
  }

  /// Says if an operand of a loop or a branch leaves its work the same.
  bool steers(Op* op, size_t operand) {
    Value* value = op->operands[operand];
    bool is_steady = is_coarse(value);
    if (of(value).kind == Trait::Edge) {
      conclude(BlockDependence::Harmless);
      is_steady = is_steady || (op->kind == OpKind::If ? is_shortcut(iterations_, op)
                                                       : skips_only({op}, value, operand == 0));
    }
    if (!is_steady && contains_effect(op)) conclude(BlockDependence::Possible);
    return is_steady;
  }

  void visit_effect(Op* op) {
    bool is_same = false;
    if (!is_access(op->kind)) {
      is_same =
          op->kind == OpKind::Print || (op->kind == OpKind::Break && is_clean(op->operands[0]));
    } else if (const Access access{op}; has_clean_place(access)) {
      const bool adds = access.is_atomic() && op->get<std::string>("update") == "add";
      const bool has_lanes = !range_ || has_axis(access.value(), axis_);
      is_same = has_lanes ? is_clean(access.value()) : adds && of(access.value()) == kPartialSum;
    }
    if (!is_same) conclude(BlockDependence::Possible);
  }

  Trait either(Value* a, Value* b) const {
    if (of(a) == of(b)) return of(a);
    if (of(a) == kPartialSum && is_zero(b)) return of(a);
    if (of(b) == kPartialSum && is_zero(a)) return of(b);
    return of(a).kind <= Trait::Edge && of(b).kind <= Trait::Edge && a->is_scalar() &&
                   !is_float(a->dtype())
               ? Trait{Trait::Edge}
               : kDependent;
  }

  void visit_branch(Op* op) {
    const bool is_steady = steers(op, 0);
    for (const Region& region : op->regions) visit(region);
    for (size_t i = 0; i < op->results.size(); ++i) {
      const Trait trait = either(op->regions[0].yields[i], op->regions[1].yields[i]);
      const bool is_edge = of(op->operands[0]).kind == Trait::Edge && trait.kind <= Trait::Edge &&
                           op->results[i]->is_scalar();
      set(op->results[i], is_edge ? Trait{Trait::Edge} : is_steady ? trait : kDependent);
    }
  }

  void visit_loop(Loop loop) {
    const Range range = loop.range();
    const bool is_steady = steers(loop.op, 0) && steers(loop.op, 1);
    if (range.axis == axis_) {
      if (range_ || !is_steady) return conclude(BlockDependence::Possible);
      return visit_own_loop(loop);
    }
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      // A sum from 0 may be one of shares, which shows only in the body.
      const bool is_empty = range_ && is_zero(loop.init(i));
      if (is_empty) zeros_.insert(loop.carried(i));
      set(loop.carried(i), of(loop.init(i)));
    }
    for (bool changed = true; changed;) {
      visit(loop.body());
      changed = false;
      for (size_t i = 0; i < loop.carry_count(); ++i) {
        const Trait old = of(loop.carried(i));
        const bool is_first = old == of(loop.init(i));
        const Trait next = of(loop.next(i));
        if (next != old && old != kDependent) {
          set(loop.carried(i), is_first ? either(loop.init(i), loop.next(i)) : kDependent);
          changed |= of(loop.carried(i)) != old;
        }
        set(loop.op->results[i], is_steady ? of(loop.carried(i)) : kDependent);
      }
      for (size_t i = 0; i < loop.carry_count(); ++i) changed |= zeros_.erase(loop.carried(i)) > 0;
    }
  }

  /// Each carry is taken to be a total, until that turns out to be wrong.
  void visit_own_loop(Loop loop) {
    enter(loop.range());
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      const Value* next = loop.next(i);
      const bool is_extreme = next->is(OpKind::Max) || next->is(OpKind::Min);
      set(loop.carried(i), is_clean(loop.init(i))
                               ? Trait{Trait::Total, is_extreme ? next->def->kind : OpKind::Add}
                               : kDependent);
    }
    for (bool changed = true; changed;) {
      visit(loop.body());
      changed = false;
      for (size_t i = 0; i < loop.carry_count(); ++i) {
        if (of(loop.carried(i)) == kDependent || of(loop.next(i)) == of(loop.carried(i))) continue;
        set(loop.carried(i), kDependent);
        changed = true;
      }
    }
    range_.reset();
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      set(loop.op->results[i], of(loop.carried(i)) == kDependent ? kDependent : Trait{});
    }
  }

  /// Whether the tile's position and its lanes appear only as their sum.
  bool is_clean(const IndexForm& form, const std::vector<Axis*>& axes) const {
    int64_t balance = 0;
    for (const IndexForm::Summand& term : form.terms) {
      if (term.atom == nullptr) {
        if (axes[term.dims[0]] == axis_) balance += term.factor;
      } else if (range_ && term.atom == range_->position) {
        balance -= term.factor;
      } else if (!is_clean(term.atom)) {
        return false;
      }
    }
    return balance == 0;
  }

  bool has_clean_place(Access access) const {
    const Value* tile = access.value();
    return is_clean(access.mask()) &&
           std::ranges::all_of(access.indices(), [&](const Index& index) {
             return is_clean(IndexForm(index, own_dims(tile)), tile->type.axes);
           });
  }

  bool has_only_edges(const Op* op) const {
    return op->result()->is_scalar() && !is_float(op->result()->dtype()) &&
           std::ranges::all_of(op->operands, [&](Value* x) { return of(x).kind <= Trait::Edge; });
  }

  Trait trait_of(Op* op) const {
    if (op->results.empty()) return {};
    Value* result = op->result();
    if (op->kind == OpKind::BlockSize) {
      const Axis* axis = op->get<std::vector<Axis*>>("axis")[0];
      return axis == axis_ || has_product_axis(axis) ? kDependent : Trait{};
    }
    if (op->kind == OpKind::Iota) return has_axis(result, axis_) ? kDependent : Trait{};
    if (is_access(op->kind)) {
      if (op->kind == OpKind::Load && has_clean_place({op})) return {};
      return op->kind == OpKind::Load && has_only_edges(op) ? Trait{Trait::Edge} : kDependent;
    }
    if (op->kind == OpKind::Dot) return trait_of_dot(op);
    bool has_clean_uses = true;
    for_each_use(op, [&](Value*& use) { has_clean_uses &= is_clean(use); });
    if (works_along_dim(op) && op->operands[0]->type.axes[op->get("dim")] == axis_) {
      if (op->kind != OpKind::Reduce || !has_clean_uses) return kDependent;
      return {Trait::Partial, combiner_of(op)};
    }
    if (has_clean_uses) return moves_lanes(op) ? kDependent : Trait{};
    if (is_int(result->dtype())) {
      const IndexForm form(result, own_dims(result));
      if (form.factor_of({result, own_dims(result)}) == 0 && is_clean(form, result->type.axes))
        return {};
    }
    if (is_pointwise(op->kind) && has_only_edges(op)) return trait_of_edges(op);
    return trait_of_shares(op);
  }

  /// Whether lanes along the axis change places.
  bool moves_lanes(const Op* op) const {
    if (!has_axis(op, axis_)) return false;
    const std::vector<Axis*>& from = op->operands.back()->type.axes;
    const std::vector<Axis*>& to = op->result()->type.axes;
    const auto along = std::ranges::find(from, axis_);
    if (op->kind == OpKind::Reshape) {
      const auto same = std::ranges::mismatch(from, to).in1;
      return along >= same;
    }
    if (op->kind != OpKind::Extract) return op->kind == OpKind::Assembly && op->get("pack") > 1;
    const std::vector<Index> indices = indices_of(op);
    for (size_t i = 0; i < indices.size(); ++i) {
      const Index& index = indices[i];
      const bool is_along = index.dim >= 0 && to[index.dim] == axis_;
      if (is_along != (from[i] == axis_)) return true;
      if (is_along && (index.step != 1 || index.base->as_int() != 0)) return true;
    }
    return false;
  }

  /// What tells tiles apart by their numbers is no mere bound.
  Trait trait_of_edges(const Op* op) const {
    using enum OpKind;
    const OpKind kind = op->kind;
    const auto is_position = [&](const Value* x) { return range_ && x == range_->position; };
    const bool counts = kind == Mod || ((kind == Eq || kind == Ne) &&
                                        std::ranges::any_of(op->operands, is_position));
    const bool has_bits = kind >= And && kind <= Shr && op->result()->dtype() != DType::Bool;
    return counts || has_bits ? kDependent : Trait{Trait::Edge};
  }

  Trait combined(Trait a, Trait b, OpKind combiner) const {
    if (a.kind > b.kind) std::swap(a, b);
    const bool holds = a.kind == Trait::Partial && b.kind <= Trait::Total &&
                       a.combiner == combiner && b.combiner == combiner;
    return holds ? b : kDependent;
  }

  Trait trait_of_dot(const Op* dot) const {
    const std::vector<Value*>& x = dot->operands;
    const bool sums_lanes = x[0]->type.axes.back() == axis_;
    const int shares = (sums_lanes ? 1 : 0) + (of(x[0]) == kPartialSum ? 1 : 0) +
                       (of(x[1]) == kPartialSum ? 1 : 0);
    const auto is_linear = [&](const Value* v) { return is_clean(v) || of(v) == kPartialSum; };
    if (!is_linear(x[0]) || !is_linear(x[1]) || shares > 1) return kDependent;
    if (shares == 0) return is_clean(x[2]) ? Trait{} : kDependent;
    return is_zero(x[2]) ? kPartialSum : combined(kPartialSum, of(x[2]), OpKind::Add);
  }

  Trait trait_of_shares(const Op* op) const {
    const std::vector<Value*>& x = op->operands;
    const auto when = [](bool holds, Trait trait) { return holds ? trait : kDependent; };
    const auto is_sum = [&](size_t i) { return of(x[i]) == kPartialSum; };
    const bool is_share = of(x[0]).kind == Trait::Partial || of(x[0]).kind == Trait::Total;
    // clang-format off
    switch (op->kind) {
      case OpKind::Cast: return when(is_share && is_float(op->result()->dtype()), of(x[0]));
      case OpKind::Broadcast: return when(of(x[0]).kind == Trait::Partial, of(x[0]));
      case OpKind::Neg: return when(is_sum(0), kPartialSum);
      case OpKind::Reduce: return when(of(x[0]) == Trait{Trait::Partial, combiner_of(op)}, of(x[0]));
      case OpKind::Add: case OpKind::Max: case OpKind::Min:
        if (op->kind == OpKind::Add && (is_zero(x[0]) || is_zero(x[1]))) return either(x[0], x[1]);
        return combined(of(x[0]), of(x[1]), op->kind);
      case OpKind::Sub: return when(is_sum(1), combined(of(x[0]), kPartialSum, OpKind::Add));
      case OpKind::Mul: return when((is_sum(0) && is_clean(x[1])) || (is_clean(x[0]) && is_sum(1)), kPartialSum);
      case OpKind::Div: return when(is_sum(0) && is_clean(x[1]), kPartialSum);
      case OpKind::Select: return when(is_clean(x[0]) && of(x[1]).kind != Trait::Edge && of(x[2]).kind != Trait::Edge, either(x[1], x[2]));
      default: return kDependent;
    }
    // clang-format on
  }

  const Draft& draft_;
  const Iterations& iterations_;
  const Axis* axis_;
  bool is_nested_;              // In the analysis of another axis.
  std::optional<Range> range_;  // The loop over the axis around the op that is visited.
  std::unordered_map<const Value*, Trait> traits_;
  std::unordered_set<const Value*> zeros_;  // Carries that start from 0, in the first visit.
  std::unordered_set<const Value*> coarse_;
  BlockDependence result_ = BlockDependence::None;
};

}  // namespace

BlockDependence dependence_on_block(const Draft& draft, const Iterations& iterations,
                                    const Axis* axis) {
  return Analysis(draft, iterations, axis).run();
}

}  // namespace deuteron::autodiff
