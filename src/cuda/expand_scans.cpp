#include <bit>

#include "cuda/lowering.h"
#include "cuda/masks.h"
#include "passes/simplify.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

using Values = std::vector<Value*>;

/// Steps in which each lane of one dimension meets the lane whose number differs in one bit.
class Butterfly {
 public:
  Butterfly(Builder& builder, const Op* op, const Masks& masks, const Mapping& mapping)
      : builder_(builder),
        axes_(op->operands[0]->type.axes),
        dim_(static_cast<int>(op->get("dim"))),
        lanes_(mapping.lanes(axes_[dim_])),
        lane_(builder.iota(axes_[dim_], DType::I32)),
        valid_(masks.is_partial(axes_[dim_], op) ? masks.valid(builder, axes_[dim_], op)
                                                 : nullptr) {
    if (!std::has_single_bit(static_cast<uint64_t>(lanes_))) {
      throw Unfit{"a scan or a sort needs a power of two of lanes", op->loc};
    }
  }

  /// After the step of distance d, each lane has the total of its group of 2d lanes, and its own
  /// prefix within that group.
  Values combine(Combination combination) {
    const bool reverse = combination.is_reverse();
    const bool folds = combination.op->kind == OpKind::Fold;
    Values totals = combination.op->operands;
    Values prefixes = totals;
    for (int64_t distance = 1; distance < lanes_; distance *= 2) {
      const Values others = exchange(totals, distance, true);
      Value* is_upper = has_bit(distance);
      Value* is_whole = upper_half_is_valid(distance);
      if (!folds) {
        Value* follows =
            reverse ? make(OpKind::And, {make(OpKind::Not, {is_upper}), is_whole}) : is_upper;
        prefixes = select(follows, call(combination, others, prefixes), prefixes);
      }
      const Values lower = select(is_upper, others, totals);
      const Values upper = select(is_upper, totals, others);
      totals = reverse ? call(combination, upper, lower) : call(combination, lower, upper);
      if (folds || reverse) totals = select(is_whole, totals, lower);
    }
    if (!folds) return prefixes;
    for (size_t i = 0; i < totals.size(); ++i) {
      totals[i] = builder_.value(OpKind::ReduceSlots, {totals[i]}, combination.op->results[i]->type,
                                 {{"dim", int64_t{dim_}}});
    }
    return totals;
  }

  /// A bitonic network on (key, tag). Keys become unsigned integers of the same order. A tag is
  /// twice the lane, which makes the sort stable, plus 1 for a -0, which must tie with 0.
  Values sort(Value* x, bool descending) {
    using enum OpKind;
    Value* key = to_ordered(x);
    if (descending) key = make(Not, {key});
    if (valid_ != nullptr) key = select(make(Lt, {lane_, valid_}), {key}, {number(key, -1)})[0];
    Value* tag = spread(make(Add, {lane_, lane_}));
    if (is_float(x->dtype())) {
      Value* bits = builder_.bitcast(x, bits_type(x->dtype()));
      tag = make(Or, {tag, builder_.cast(make(Eq, {bits, sign_bit(bits)}), DType::I32)});
    }
    Values own{key, tag};
    for (int64_t run = 2; run <= lanes_; run *= 2) {
      for (int64_t distance = run / 2; distance > 0; distance /= 2) {
        const Values other = exchange(own, distance, false);
        Value* tie = make(And, {make(Eq, {own[0], other[0]}), make(Lt, {own[1], other[1]})});
        Value* is_less = make(Or, {make(Lt, {own[0], other[0]}), tie});
        Value* wants_greater = spread(make(Xor, {has_bit(distance), has_bit(run)}));
        own = select(make(Xor, {is_less, wants_greater}), own, other);
      }
    }
    Value* sorted = from_ordered(descending ? make(Not, {own[0]}) : own[0], x->dtype());
    Value* one = number(lane_, 1);
    if (is_float(x->dtype())) {
      Value* minus_zero = builder_.kernel().constant(x->dtype(), -0.0);
      sorted = make(Select, {make(Eq, {make(And, {own[1], one}), one}), minus_zero, sorted});
    }
    return {sorted, make(Shr, {own[1], one})};
  }

 private:
  Value* make(OpKind kind, Values operands) {
    return builder_.pointwise(kind, std::move(operands));
  }
  Value* number(const Value* like, int64_t value) const {
    return builder_.kernel().constant(like->dtype(), value);
  }
  Value* sign_bit(const Value* like) const {
    return number(like, static_cast<int64_t>(uint64_t{1} << (8 * size_bytes(like->dtype()) - 1)));
  }

  /// A scalar, or a function of the lane, as a whole tile.
  Value* spread(Value* x) {
    if (x->type.axes == axes_) return x;
    return builder_.broadcast(x, axes_, x->is_scalar() ? Ints{} : Ints{dim_});
  }

  Value* has_bit(int64_t bit) {
    return make(OpKind::Ne, {make(OpKind::And, {lane_, number(lane_, bit)}), number(lane_, 0)});
  }

  Value* upper_half_is_valid(int64_t distance) {
    if (valid_ == nullptr) return builder_.kernel().constant(DType::Bool, int64_t{1});
    Value* group = make(OpKind::And, {lane_, number(lane_, -2 * distance)});
    return make(OpKind::Lt, {make(OpKind::Or, {group, number(lane_, distance)}), valid_});
  }

  Values select(Value* condition, Values chosen, const Values& otherwise) {
    if (condition->as_int() == 1) return chosen;
    condition = spread(condition);
    for (size_t i = 0; i < chosen.size(); ++i) {
      chosen[i] = make(OpKind::Select, {condition, chosen[i], otherwise[i]});
    }
    return chosen;
  }

  Values exchange(Values tiles, int64_t distance, bool are_totals) {
    for (Value*& tile : tiles) {
      tile = builder_.value(
          OpKind::Exchange, {tile}, tile->type,
          {{"dim", int64_t{dim_}}, {"distance", distance}, {"equal", are_totals ? distance : 1}});
    }
    return tiles;
  }

  /// The combiner, on whole tiles.
  Values call(Combination combination, const Values& earlier, const Values& later) {
    ValueMap map;
    for (size_t i = 0; i < earlier.size(); ++i) {
      map.set({combination.earlier(i), combination.later(i)}, {earlier[i], later[i]});
    }
    for (const Op* op : combination.body().ops) {
      const Values operands = map(op->operands);
      Type type = op->result()->type;
      for (const Value* operand : operands) {
        if (!operand->is_scalar()) type.axes = axes_;
      }
      map.set(op->result(), builder_.value(op->kind, operands, type, op->attrs));
    }
    Values results = map(combination.body().yields);
    for (Value*& result : results) result = spread(result);
    return results;
  }

  Value* to_ordered(Value* x) {
    using enum OpKind;
    if (x->dtype() == DType::Bool) return builder_.cast(x, DType::U8);
    Value* bits = builder_.bitcast(x, bits_type(x->dtype()));
    Value* sign = sign_bit(bits);
    if (!is_float(x->dtype())) return is_signed_int(x->dtype()) ? make(Xor, {bits, sign}) : bits;
    Value* is_negative = make(Lt, {x, number(x, 0)});
    Value* key = make(Select, {is_negative, make(Not, {bits}), make(Or, {bits, sign})});
    return make(Select, {make(Ne, {x, x}), number(bits, -1), key});
  }

  Value* from_ordered(Value* key, DType dtype) {
    using enum OpKind;
    if (dtype == DType::Bool) return builder_.cast(key, dtype);
    Value* sign = sign_bit(key);
    if (is_signed_int(dtype)) key = make(Xor, {key, sign});
    if (is_float(dtype))
      key = make(Select, {make(Lt, {key, sign}), make(Not, {key}), make(Xor, {key, sign})});
    return builder_.bitcast(key, dtype);
  }

  Builder& builder_;
  std::vector<Axis*> axes_;
  int dim_;
  int64_t lanes_;
  Value* lane_;
  Value* valid_;  // Null if all lanes are.
};

}  // namespace

void expand_scans(Kernel& kernel, Lowering& lowering) {
  const Masks masks(kernel, lowering.mapping);
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap& map) {
    if (!is_butterfly(op->kind)) return false;
    Butterfly butterfly(builder, op, masks, lowering.mapping);
    map.set(op->results, op->kind == OpKind::Sort
                             ? butterfly.sort(op->operands[0], op->get("descending") != 0)
                             : butterfly.combine({op}));
    return true;
  });
  remove_dead_code(kernel);
}

}  // namespace deuteron::cuda
