// The derivatives of reductions, and of the plain log-sum-exp.
#include <optional>

#include "autodiff/rule_groups.h"

namespace deuteron::autodiff {
namespace {

using ir::OpKind;

/// The extreme is found anew: one that the forward saved may differ from every recomputed lane by a
/// rounding.
Term holds_extreme(const Term& x, OpKind combiner, int dim) {
  const Term is_extreme = x.equals(x.reduce(combiner, dim).along(x, dim));
  return combiner == OpKind::Max || combiner == OpKind::Min ? is_extreme | ~x.equals(x)
                                                            : is_extreme;
}

/// As `max` along a dimension does.
Term give_to_first_extreme(const Term& g, const Term& x, OpKind combiner, int dim) {
  const Term lanes = lanes_along(*x.builder, x.value->type.axes, dim);
  const Term places = holds_extreme(x, combiner, dim).select(lanes, lanes.number(INT32_MAX));
  const Term is_first = lanes.equals(places.reduce(OpKind::Min, dim).along(x, dim));
  return is_first.select(g.along(x, dim), g.number(0));
}

/// As `amax` does.
Term share_among_extremes(const Term& g, const Term& x, OpKind combiner, int dim) {
  const Term is_extreme = holds_extreme(x, combiner, dim);
  const Term count = is_extreme.to(g.value->dtype()).reduce(OpKind::Add, dim);
  return is_extreme.select((g / count).along(x, dim), g.number(0));
}

Term give_to_extremes(const ir::Op* op, const Term& g, const Term& x, OpKind combiner) {
  const auto dim = static_cast<int>(op->get("dim"));
  return op->has("first") ? give_to_first_extreme(g, x, combiner, dim)
                          : share_among_extremes(g, x, combiner, dim);
}

/// `g` times the product of the other lanes.
Term times_others(const Term& g, const Term& x, int dim) {
  const Term is_zero = x.equals(0);
  const Term factors = is_zero.select(x.number(1), x);
  const Term zeros = is_zero.to(ir::DType::I32);
  const Term others_are_whole = zeros.reduce(OpKind::Add, dim).along(x, dim).equals(zeros);
  const Term product = (g * factors.reduce(OpKind::Mul, dim)).along(x, dim);
  return others_are_whole.select(product / factors, g.number(0));
}

Term plus(const std::optional<Term>& sum, const Term& term) { return sum ? *sum + term : term; }

}  // namespace

void pull_back_reduce(const ir::Op* op, Sweep& sweep) {
  ir::Value* tile = op->operands[0];
  const auto dim = static_cast<int>(op->get("dim"));
  const OpKind combiner = ir::combiner_of(op);
  const auto spread = [&](const Term& g) {
    if (combiner == OpKind::Add) return g.along(g.with(tile), dim);
    const Term x = primal_of(tile, sweep);
    if (combiner == OpKind::Mul) return times_others(g, x, dim);
    return give_to_extremes(op, g, x, combiner);
  };
  const ir::Ints dims = ir::dims_without(tile->type.rank(), dim);
  sweep.add(tile, gradient_of(op->result(), sweep).moved(dims, spread).whole().value);
}

void pull_back_log_sum_exp(const ir::Op* op, Sweep& sweep) {
  // Views change nothing.
  const ir::LogSumExp view{const_cast<ir::Op*>(op)};
  const int dim = view.dim();
  const auto given = [&](const ir::Value* value) {
    ir::Value* gradient = sweep.gradient(value);
    return gradient == nullptr ? std::nullopt : std::optional(Term{&sweep.builder, gradient});
  };
  std::optional<Term> of_weights = given(view.weights());
  std::optional<Term> of_top = given(view.top());
  if (const auto of_total = given(view.total())) {
    of_weights = plus(of_weights, of_total->along(of_total->with(view.scores()), dim));
  }
  if (of_weights) {
    const auto masked = MaskedGradient::of(sweep.builder, of_weights->value);
    const Term of_exponents = masked.inner * primal_of(view.weights(), sweep);
    sweep.add(view.scores(),
              masked.with(of_exponents * (view.gain() * view.scale())).whole().value);
    if (sweep.is_active(view.top())) {
      const Term sum = masked.with(of_exponents).whole().reduce(OpKind::Add, dim);
      of_top = plus(of_top, sum * -view.gain());
    }
  }
  if (!of_top || !sweep.is_active(view.top())) return;
  const Term scores = primal_of(view.scores(), sweep);
  sweep.add(view.scores(), give_to_extremes(op, *of_top * view.scale(), scores, OpKind::Max).value);
}

}  // namespace deuteron::autodiff
