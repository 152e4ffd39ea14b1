#include <cmath>
#include <numbers>

#include "cuda/lowering.h"
#include "passes/simplify.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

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
    Value* part = within_thread(combiner, x);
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
    Value* weights = exponentials(lse, shift);
    Value* rescale = named("rescale", power(make(OpKind::Sub, {lse.old_top(), shift}), lse.gain()));
    Value* kept = make(OpKind::Mul, {lse.old_total(), rescale});
    return {top, named("total", make(OpKind::Add, {kept, reduce(OpKind::Add, weights)})), weights,
            rescale};
  }

  /// Gives (top, total, weights). Each thread measures from its own maximum and corrects that
  /// afterwards, so the threads exchange once, not twice.
  std::vector<Value*> whole(LogSumExp lse) {
    Value* own_top =
        named("own_top", scaled(within_thread(OpKind::Max, lse.scores()), lse.scale()));
    Value* own_weights = exponentials(lse, finite(own_top));
    Attributes attrs = spread_.attributes();
    attrs["gain"] = lse.gain();
    Op* merge = builder_.op(OpKind::ReduceThreads,
                            {own_top, within_thread(OpKind::Add, own_weights)}, attrs);
    Value* top = builder_.kernel().add_result(merge, row_, "top");
    Value* sum = builder_.kernel().add_result(merge, row_, "total");

    // A row of -inf is NaN throughout, as -inf - -inf is; under a top of +inf, finite scores weigh
    // 0.
    Value* is_empty = make(OpKind::Eq, {top, number(-HUGE_VAL)});
    Value* gap = make(OpKind::Select, {make(OpKind::Eq, {own_top, number(HUGE_VAL)}), number(0),
                                       make(OpKind::Sub, {own_top, top})});
    Value* correction = named("correction", power(gap, lse.gain()));
    return {top, make(OpKind::Select, {is_empty, number(NAN), sum}),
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

  Value* within_thread(OpKind combiner, Value* x) {
    return builder_.value(OpKind::ReduceSlots, {x}, row_,
                          {{"dim", int64_t{dim_}}, {"combiner", to_text(combiner)}});
  }

  Value* spread_out(Value* row) {
    if (row->is_scalar()) return row;
    return builder_.value(OpKind::Broadcast, {row}, whole_,
                          {{"dims", dims_without(whole_.rank(), dim_)}});
  }

  /// One multiply-add an element where the program multiplies its scores anyway. Elsewhere the
  /// subtraction comes first, which keeps huge scores exact.
  Value* exponentials(LogSumExp lse, Value* shift) {
    if (lse.scale() == 1 && !builder_.kernel().fast_math) {
      return named("weights",
                   power(make(OpKind::Sub, {lse.scores(), spread_out(shift)}), lse.gain()));
    }
    const double gain = lse.gain() * std::numbers::log2e;
    Value* offset = spread_out(named("offset", scaled(shift, -gain)));
    Value* exponent = make(OpKind::Fma, {lse.scores(), number(lse.scale() * gain), offset});
    return named("weights", make(OpKind::Exp2, {exponent}));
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
