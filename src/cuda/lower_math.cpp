#include <algorithm>
#include <cmath>
#include <numbers>

#include "cuda/lowering.h"
#include "passes/simplify.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

Value* base_two(Builder& builder, Value* exponent) {
  double scale = std::numbers::log2e;
  if (exponent->is(OpKind::Mul)) {
    const double factor = exponent->def->operands[1]->as_float().value_or(0);
    if (std::isnormal(static_cast<float>(scale * factor))) {
      scale *= factor;
      exponent = exponent->def->operands[0];
    }
  }
  Value* constant = builder.kernel().constant(DType::F32, scale);
  return builder.pointwise(OpKind::Exp2, {builder.pointwise(OpKind::Mul, {exponent, constant})});
}

/// `(x * a) * b` as `x * (a * b)`, for constants; or null.
Value* with_one_factor(Builder& builder, const Op* product) {
  const Value* inner = product->operands[0];
  if (!inner->is(OpKind::Mul)) return nullptr;
  const double factor = inner->def->operands[1]->as_float().value_or(0) *
                        product->operands[1]->as_float().value_or(0);
  if (!std::isnormal(static_cast<float>(factor))) return nullptr;
  return builder.pointwise(
      OpKind::Mul, {inner->def->operands[0], builder.kernel().constant(DType::F32, factor)});
}

bool is_total(Value* value) {
  if (value->is(OpKind::Select) && value->def->operands[1]->constant)
    return is_total(value->def->operands[2]);
  if (value->is(OpKind::For)) {
    const auto& results = value->def->results;
    return is_total(Loop{value->def}.next(std::ranges::find(results, value) - results.begin()));
  }
  return value->is(OpKind::LogSumExp) && LogSumExp{value->def}.total() == value;
}

Value* times_reciprocal(Builder& builder, const Op* division) {
  Value* divisor = division->operands[1];
  const Op* broadcast = divisor->is(OpKind::Broadcast) ? divisor->def : nullptr;
  Value* row = broadcast != nullptr ? broadcast->operands[0] : divisor;
  Kernel& kernel = builder.kernel();
  const Type& type = division->result()->type;
  if (row->type.rank() == type.rank() || !(kernel.fast_math || is_total(row))) return nullptr;
  Value* factor = builder.pointwise(OpKind::Div, {kernel.constant(DType::F32, 1.0), row});
  if (broadcast != nullptr)
    factor = builder.broadcast(factor, type.axes, broadcast->get<Ints>("dims"));
  return builder.pointwise(OpKind::Mul, {division->operands[0], factor});
}

}  // namespace

void lower_math(Kernel& kernel, const CudaSchedule& schedule) {
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap& map) {
    if (op->kind == OpKind::Dot && is_fp8(op->operands[0]->dtype()) && !schedule.wgmma) {
      for (const int i : {0, 1}) op->operands[i] = builder.cast(op->operands[i], DType::F16);
    }
    if (!is_pointwise(op->kind) || op->result()->dtype() != DType::F32) return false;
    Value* lowered = nullptr;
    if (op->kind == OpKind::Exp) lowered = base_two(builder, op->operands[0]);
    if (op->kind == OpKind::Div) lowered = times_reciprocal(builder, op);
    if (op->kind == OpKind::Mul && kernel.fast_math) lowered = with_one_factor(builder, op);
    if (lowered == nullptr) return false;
    lowered->name = op->result()->name;
    map.set(op->result(), lowered);
    return true;
  });
  simplify(kernel);
}

}  // namespace deuteron::cuda
