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

}  // namespace deuteron
