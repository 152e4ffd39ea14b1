#include <cmath>
#include <numbers>

#include "cuda/lowering.h"
#include "passes/simplify.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

// Up to here, a shift's rounding error is under a thousandth.
constexpr double kHugeShift = 16384;

/// Reduces tiles of one type along one dimension.
class Splitter {
 public:
  Splitter(Builder& builder, const Op* op)
      : builder_(builder),
        whole_(op->operands[0]->type),
        row_(op->results[0]->type),
        dim_(static_cast<int>(op->get("dim"))),
        spread_(Spread::over(*whole_.layout, dim_)) {}

  Value* reduce(OpKind combiner, Value* x) {
    Value* part = within_thread(combiner, x, dim_);
    if (spread_.lane_count() * spread_.warp_count() == 1) return part;
    Attributes attrs = spread_.attributes();
    attrs["combiner"] = to_text(combiner);
    return builder_.value(OpKind::ReduceThreads, {part}, row_, attrs);
  }

  /// Gives (top, total, weights, rescale).
  std::vector<Value*> running(LogSumExp lse) {
    Value* highest = scaled(reduce(OpKind::Max, lse.scores()), lse.scale());
    Value* top = named("top", make(OpKind::Max, {lse.old_top(), highest}));
    Value* shift = finite(top);
    Value* weights = named("weights", running_weights(lse, top, shift));
    Value* rescale = named("rescale", power(make(OpKind::Sub, {lse.old_top(), shift}), lse.gain()));
    Value* kept = make(OpKind::Mul, {lse.old_total(), rescale});
    return {top, named("total", make(OpKind::Add, {kept, reduce(OpKind::Add, weights)})), weights,
            rescale};
  }

  /// Gives (top, total, weights). Each thread measures from its own maximum and corrects that
  /// afterwards, so the threads exchange once, not twice.
  std::vector<Value*> whole(LogSumExp lse) {
    Value* own_top = named("own_top", within_thread(OpKind::Max, lse.scores(), dim_));
    const double gain = lse.scale() * lse.gain();
    Value* own_weights = named(
        "weights", power(make(OpKind::Sub, {lse.scores(), spread_out(finite(own_top))}), gain));
    Attributes attrs = spread_.attributes();
    attrs["gain"] = gain;
    Op* merge = builder_.op(OpKind::ReduceThreads,
                            {own_top, within_thread(OpKind::Add, own_weights, dim_)}, attrs);
    Value* top = builder_.kernel().add_result(merge, row_, "top");
    Value* sum = builder_.kernel().add_result(merge, row_, "total");

    // A row of -inf is NaN throughout, as -inf - -inf is; under a top of +inf, finite scores weigh
    // 0.
    Value* is_empty = make(OpKind::Eq, {top, number(-HUGE_VAL)});
    Value* gap = make(OpKind::Select, {make(OpKind::Eq, {own_top, number(HUGE_VAL)}), number(0),
                                       make(OpKind::Sub, {own_top, top})});
    Value* correction = named("correction", power(gap, gain));
    return {scaled(top, lse.scale()), make(OpKind::Select, {is_empty, number(NAN), sum}),
            make(OpKind::Mul, {own_weights, spread_out(correction)})};
  }

 private:
  static Value* named(const char* name, Value* value) {
    value->name = name;
    return value;
  }
  Value* make(OpKind kind, std::vector<Value*> operands) {
    return builder_.pointwise(kind, std::move(operands));
  }
  Value* number(double value) { return builder_.kernel().constant(whole_.dtype, value); }
  Value* scaled(Value* x, double factor) {
    return number(factor) == number(1) ? x : make(OpKind::Mul, {x, number(factor)});
  }
  Value* power(Value* x, double gain) {
    return make(OpKind::Exp2, {scaled(x, gain * std::numbers::log2e)});
  }
  Value* finite(Value* top) {
    return named("shift", make(OpKind::Select,
                               {make(OpKind::Eq, {top, number(-HUGE_VAL)}), number(0), top}));
  }

  Value* within_thread(OpKind combiner, Value* x, int dim) {
    Type type{x->dtype(), x->type.axes};
    type.axes.erase(type.axes.begin() + dim);
    if (!type.is_scalar()) type.layout = x->type.layout->select(dims_without(x->type.rank(), dim));
    return builder_.value(OpKind::ReduceSlots, {x}, type,
                          {{"dim", int64_t{dim}}, {"combiner", to_text(combiner)}});
  }

  Value* spread_out(Value* row) {
    if (row->is_scalar()) return row;
    return builder_.value(OpKind::Broadcast, {row}, whole_,
                          {{"dims", dims_without(whole_.rank(), dim_)}});
  }

  /// One multiply-add an element, where the program allows it, or rounds its scores as much anyway,
  /// by a scale or in a dot.
  /// That leaves the rounding error of the shift in the exponent, so a thread with a huge shift,
  /// as under a mask of -1e30, first subtracts it exactly.
  Value* running_weights(LogSumExp lse, Value* top, Value* shift) {
    if (lse.scale() == 1 && !builder_.kernel().fast_math &&
        !Mapping::is_accumulator(*whole_.layout)) {
      return power(make(OpKind::Sub, {lse.scores(), spread_out(shift)}), lse.gain());
    }
    const double gain = lse.gain() * std::numbers::log2e;
    Value* offset = named("offset", scaled(shift, -gain));
    Value* largest = make(OpKind::Abs, {offset});
    while (!largest->is_scalar()) largest = within_thread(OpKind::Max, largest, 0);

    // The NaN of one row must not hide the huge shift of another.
    Op* branch =
        builder_.begin_if(make(OpKind::Not, {make(OpKind::Le, {largest, number(kHugeShift)})}));
    const Builder outside = std::exchange(builder_, builder_.inside(branch->regions[0]));
    // The minimum changes no value, but keeps the product from fusing with the subtraction.
    Value* rounded = make(OpKind::Min, {scaled(lse.scores(), lse.scale()), spread_out(top)});
    Value* exact = scaled(make(OpKind::Sub, {rounded, spread_out(shift)}), 1 / lse.scale());
    Value* none = row_.is_scalar()
                      ? number(0)
                      : builder_.value(OpKind::Broadcast, {number(0)}, row_, {{"dims", Ints{}}});
    branch->regions[0].yields = {exact, none};
    branch->regions[1].yields = {lse.scores(), offset};
    builder_ = outside;
    builder_.finish_if(branch);

    const std::vector<Value*>& fixed = branch->results;
    return make(OpKind::Exp2,
                {make(OpKind::Fma, {fixed[0], number(lse.scale() * gain), spread_out(fixed[1])})});
  }

  Builder& builder_;
  Type whole_;
  Type row_;
  int dim_;
  Spread spread_;
};

}  // namespace

void split_reductions(Kernel& kernel) {
  rewrite(kernel, [](Op* op, Builder& builder, ValueMap& map) {
    if (op->kind != OpKind::Reduce && op->kind != OpKind::LogSumExp) return false;
    Splitter splitter(builder, op);
    if (op->kind == OpKind::Reduce) {
      map.set(op->result(), splitter.reduce(combiner_of(op), op->operands[0]));
      map(op->result())->name = op->result()->name;
    } else {
      const LogSumExp lse{op};
      map.set(op->results, lse.is_running() ? splitter.running(lse) : splitter.whole(lse));
    }
    return true;
  });
  remove_dead_code(kernel);
}

}  // namespace deuteron::cuda
