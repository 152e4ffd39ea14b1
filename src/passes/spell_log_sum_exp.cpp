#include "passes/spell_log_sum_exp.h"

#include <cmath>

namespace deuteron {
namespace {

using ir::OpKind;
using ir::Value;

Value* times(ir::Builder& builder, Value* x, double factor) {
  return builder.pointwise(OpKind::Mul, {x, builder.kernel().constant(x->dtype(), factor)});
}

Value* exponential(ir::Builder& builder, ir::LogSumExp op, Value* x, Value* top) {
  if (op.is_running()) {
    const auto number = [&](double n) { return builder.kernel().constant(top->dtype(), n); };
    Value* is_empty = builder.pointwise(OpKind::Eq, {top, number(-HUGE_VAL)});
    top = builder.pointwise(OpKind::Select, {is_empty, number(0), top});
  }
  if (x->type.rank() > top->type.rank()) {
    top = builder.broadcast(top, x->type.axes, ir::dims_without(x->type.rank(), op.dim()));
  }
  return builder.pointwise(OpKind::Exp,
                           {times(builder, builder.pointwise(OpKind::Sub, {x, top}), op.gain())});
}

}  // namespace

Value* spell_weights(ir::Builder& builder, ir::LogSumExp op, Value* scores, Value* top) {
  return exponential(builder, op, spell_scaled(builder, op, scores), top);
}

Value* spell_rescale(ir::Builder& builder, ir::LogSumExp op, Value* top) {
  return exponential(builder, op, op.old_top(), top);
}

Value* spell_scaled(ir::Builder& builder, ir::LogSumExp op, Value* scores) {
  return times(builder, scores, op.scale());
}

void expand_log_sum_exp(ir::LogSumExp view, ir::Builder& b, ir::ValueMap& map) {
  using namespace ir;
  const Type& type = view.scores()->type;
  const auto number = [&](double x) { return b.kernel().constant(type.dtype, x); };
  const auto times = [&](Value* x, double factor) {
    return factor == 1 ? x : b.pointwise(OpKind::Mul, {x, number(factor)});
  };
  const auto weight = [&](Value* x, Value* from) {
    return b.pointwise(OpKind::Exp, {times(b.pointwise(OpKind::Sub, {x, from}), view.gain())});
  };

  // Rounding is monotonic, so scaling the maximum gives the maximum of the scaled scores.
  Value* top = times(b.reduce(OpKind::Max, view.scores(), view.dim()), view.scale());
  Value* from = top;
  if (view.is_running()) {
    top = b.pointwise(OpKind::Max, {view.old_top(), top});
    Value* is_empty = b.pointwise(OpKind::Eq, {top, number(-HUGE_VAL)});
    from = b.pointwise(OpKind::Select, {is_empty, number(0), top});
  }
  Value* spread = b.broadcast(from, type.axes, dims_without(type.rank(), view.dim()));
  Value* weights = weight(times(view.scores(), view.scale()), spread);
  Value* total = b.reduce(OpKind::Add, weights, view.dim());
  std::vector<Value*> results{top, total, weights};
  if (view.is_running()) {
    results.push_back(weight(view.old_top(), from));
    results[1] = b.pointwise(OpKind::Fma, {view.old_total(), results[3], total});
  }
  for (size_t i = 0; i < results.size(); ++i) results[i]->name = view.op->results[i]->name;
  map.set(view.op->results, results);
}

}  // namespace deuteron
