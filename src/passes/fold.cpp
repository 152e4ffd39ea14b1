#include "passes/fold.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "ir/evaluate.h"
#include "passes/integer_facts.h"

namespace deuteron {
namespace {

using ir::Builder;
using ir::DType;
using ir::Op;
using ir::OpKind;
using ir::Value;

/// A constant cannot hold the bits of a NaN, nor those of an 8-bit infinity.
Value* fold_bitcast(Value* x, DType to, Builder& builder) {
  if (x->dtype() == to) return x;
  if (x->is(OpKind::Bitcast)) return builder.bitcast(x->def->operands[0], to);
  if (!x->constant || std::isnan(x->as_float().value_or(0))) return nullptr;
  const ir::Number number = ir::reinterpret(*x->constant, x->dtype(), to);
  Value* folded = builder.kernel().constant(to, number);
  return folded->constant == number ? folded : nullptr;
}

Value* fold_constants(const Op* op, ir::Kernel& kernel) {
  if (op->kind == OpKind::Bitcast) return nullptr;
  std::array<ir::Number, 3> numbers;
  for (size_t i = 0; i < op->operands.size(); ++i) {
    if (!op->operands[i]->constant) return nullptr;
    numbers.at(i) = *op->operands[i]->constant;
  }
  const DType from = op->operands.back()->dtype();
  const DType to = op->result()->dtype();
  return kernel.constant(to, op->kind == OpKind::Cast ? ir::convert(numbers[0], from, to)
                                                      : ir::evaluate(op->kind, from, numbers[0],
                                                                     numbers[1], numbers[2]));
}

/// op(broadcast(x), broadcast(y)) => broadcast(op(x, y)), which has fewer lanes to compute.
Value* move_before_broadcast(const Op* op, Builder& builder) {
  const Op* broadcast = nullptr;
  std::vector<Value*> sources;
  for (Value* operand : op->operands) {
    if (!operand->is_scalar()) {
      if (!operand->is(OpKind::Broadcast)) return nullptr;
      if (broadcast != nullptr && broadcast->attrs != operand->def->attrs) return nullptr;
      broadcast = operand->def;
    }
    sources.push_back(operand->is_scalar() ? operand : operand->def->operands[0]);
  }
  const ir::Type& type = op->result()->type;
  if (type.is_scalar()) return nullptr;
  if (broadcast == nullptr) return builder.value(op->kind, sources, {type.dtype}, op->attrs);
  Value* small =
      builder.value(op->kind, sources, broadcast->operands[0]->type.with(type.dtype), op->attrs);
  return builder.broadcast(small, type.axes, broadcast->get<ir::Ints>("dims"));
}

/// The dtype that a float's values were widened from. Picking among them, as a maximum does, makes
/// no new ones.
DType original_dtype(const Value* x) {
  const auto picks = [](const Op* op) {
    if (op == nullptr || op->kind != OpKind::Reduce) return false;
    return ir::combiner_of(op) == OpKind::Max || ir::combiner_of(op) == OpKind::Min;
  };
  while (picks(x->def) || x->is(OpKind::Broadcast)) x = x->def->operands[0];
  if (!x->is(OpKind::Cast)) return x->dtype();
  const DType from = x->def->operands[0]->dtype();
  return ir::is_narrow_float(from) && !ir::is_narrow_float(x->dtype()) ? from : x->dtype();
}

int significand_bits(DType dtype) {
  // clang-format off
  switch (dtype) {
    case DType::E5M2: return 3;
    case DType::E4M3: return 4;
    case DType::BF16: return 8;
    case DType::F16: return 11;
    case DType::F32: return 24;
    default: return 53;
  }
  // clang-format on
}

/// Whether `to` holds every value that `x` may have.
bool survives_cast(const Value* x, DType to) {
  if (ir::is_float(x->dtype())) {
    const DType from = original_dtype(x);
    if (to == DType::E5M2) return false;  // A cast to it saturates even its own infinity.
    return to == from || (ir::is_float(to) && ir::size_bytes(to) > ir::size_bytes(from));
  }
  if (x->dtype() == DType::U64 || to == DType::U64) return false;
  const auto [low, high] = known_bounds(x);
  if (!ir::is_float(to)) return ir::wrap_to(to, low) == low && ir::wrap_to(to, high) == high;
  // Integers reach the narrow floats through f32, so even f64 counts as no more exact than that.
  const int64_t exact = int64_t{1} << std::min(significand_bits(to), 24);
  return low >= -exact && high <= exact;
}

Value* fold_cast(Value* x, DType to, Builder& builder) {
  if (x->dtype() == to) return x;
  if (!x->is(OpKind::Cast) || !survives_cast(x->def->operands[0], x->dtype())) return nullptr;
  Value* source = x->def->operands[0];
  const bool saturates = source->dtype() == DType::E5M2 && to == DType::E5M2;
  return saturates ? nullptr : builder.cast(source, to);
}

Value* fold_select(Value* condition, Value* yes, Value* no, Builder& builder) {
  if (condition->constant) return condition->as_int() != 0 ? yes : no;
  if (yes == no) return yes;
  if (yes->dtype() == DType::Bool && is_constant(yes, 1) && is_constant(no, 0)) return condition;
  if (!condition->is(OpKind::Not)) return nullptr;
  return builder.pointwise(OpKind::Select, {condition->def->operands[0], no, yes});
}

Value* fold_float_arithmetic(OpKind kind, Value* x, Value* y, Builder& builder) {
  if ((kind == OpKind::Max || kind == OpKind::Min) && x == y) return x;
  if (!y->constant) return nullptr;
  const double c = *y->as_float();
  switch (kind) {
    case OpKind::Add: {
      // -0 + 0 is 0, which matters unless x is a sum whose order is unspecified anyway.
      const bool is_sum =
          x->is(OpKind::Dot) || (x->is(OpKind::Reduce) && ir::combiner_of(x->def) == OpKind::Add);
      return c == 0 && (std::signbit(c) || is_sum) ? x : nullptr;
    }
    case OpKind::Sub:
      return c == 0 && !std::signbit(c) ? x : nullptr;
    case OpKind::Mul:
      return c == 1 ? x : nullptr;
    case OpKind::Div: {
      int exponent = 0;
      if (std::fabs(std::frexp(c, &exponent)) != 0.5 || std::abs(exponent) > 100) return nullptr;
      return builder.pointwise(OpKind::Mul, {x, builder.kernel().constant(x->dtype(), 1 / c)});
    }
    case OpKind::Pow:
      return c == 2 ? builder.pointwise(OpKind::Mul, {x, x}) : c == 1 ? x : nullptr;
    case OpKind::Max:
    case OpKind::Min:
      return *y->constant == ir::identity_of(kind, x->dtype()) ? x : nullptr;
    default:
      return nullptr;
  }
}

Value* fold_with_integer_constant(OpKind kind, Value* x, Value* y, Builder& builder) {
  ir::Kernel& kernel = builder.kernel();
  const DType dtype = x->dtype();
  const int64_t c = *y->as_int();
  const int64_t ones = ir::wrap_to(dtype, -1);
  const bool is_associative = kind == OpKind::Add || kind == OpKind::Mul;
  if (is_associative && x->is(kind) && x->def->operands[1]->constant) {
    const ir::Number merged = ir::evaluate(kind, dtype, *x->def->operands[1]->constant, c);
    return builder.pointwise(kind, {x->def->operands[0], kernel.constant(dtype, merged)});
  }
  // clang-format off
  switch (kind) {
    case OpKind::Add: case OpKind::Sub: case OpKind::Xor: case OpKind::Shl: case OpKind::Shr:
      return c == 0 ? x : nullptr;
    case OpKind::Mul: return c == 1 ? x : c == 0 ? y : nullptr;
    case OpKind::FloorDiv: return c == 1 ? x : nullptr;
    case OpKind::And: return c == ones ? x : c == 0 ? y : nullptr;
    case OpKind::Or: return c == 0 ? x : c == ones ? y : nullptr;
    default: return nullptr;
  }
  // clang-format on
}

/// What the bounds of its operands decide of an op that compares them.
Value* fold_by_order(OpKind kind, Value* x, Value* y, ir::Kernel& kernel) {
  const Bounds a = known_bounds(x);
  const Bounds b = known_bounds(y);
  const bool at_most = x == y || a.high <= b.low;
  const bool at_least = x == y || a.low >= b.high;
  const bool below = a.high < b.low;
  const bool above = a.low > b.high;
  const auto decided = [&](bool yes, bool no) {
    return yes || no ? kernel.constant(DType::Bool, int64_t{yes}) : nullptr;
  };
  // clang-format off
  switch (kind) {
    case OpKind::Min: return at_most ? x : at_least ? y : nullptr;
    case OpKind::Max: return at_least ? x : at_most ? y : nullptr;
    case OpKind::Mod: return a.low >= 0 && below ? x : nullptr;
    case OpKind::Lt: return decided(below, at_least);
    case OpKind::Le: return decided(at_most, above);
    case OpKind::Eq: return decided(x == y, below || above);
    default: return decided(below || above, x == y);
  }
  // clang-format on
}

Value* fold_integer_arithmetic(OpKind kind, Value* x, Value* y, Builder& builder) {
  if (ir::is_comparison(kind) || kind == OpKind::Min || kind == OpKind::Max ||
      kind == OpKind::Mod) {
    return fold_by_order(kind, x, y, builder.kernel());
  }
  if (x == y && (kind == OpKind::And || kind == OpKind::Or)) return x;
  if (x == y && (kind == OpKind::Sub || kind == OpKind::Xor)) {
    return builder.kernel().constant(x->dtype(), int64_t{0});
  }
  if (kind == OpKind::Sub && x->is(OpKind::Add) && ir::is_int(x->dtype())) {
    const auto& terms = x->def->operands;
    if (terms[0] == y || terms[1] == y) return terms[terms[0] == y ? 1 : 0];
  }
  return y->constant ? fold_with_integer_constant(kind, x, y, builder) : nullptr;
}

Value* fold_identities(const Op* op, Builder& builder) {
  const OpKind kind = op->kind;
  Value* x = op->operands[0];
  if (kind == OpKind::Cast) return fold_cast(x, op->result()->dtype(), builder);
  if (kind == OpKind::Bitcast) return fold_bitcast(x, op->result()->dtype(), builder);
  if (kind == OpKind::Select) return fold_select(x, op->operands[1], op->operands[2], builder);
  if ((kind == OpKind::Neg || kind == OpKind::Not) && x->is(kind)) return x->def->operands[0];
  if (kind == OpKind::Abs && ir::is_signed_int(x->dtype()) && known_bounds(x).low >= 0) return x;
  if (ir::arity(kind) != 2) return nullptr;
  return ir::is_float(x->dtype()) ? fold_float_arithmetic(kind, x, op->operands[1], builder)
                                  : fold_integer_arithmetic(kind, x, op->operands[1], builder);
}

Value* fold_pointwise(Op* op, Builder& builder) {
  for (Value*& operand : op->operands) operand = without_splat(operand);
  if (is_commutative(op->kind) && op->operands[0]->constant) {
    std::swap(op->operands[0], op->operands[1]);
  }
  if (Value* constant = fold_constants(op, builder.kernel())) return constant;
  if (Value* simpler = fold_identities(op, builder)) return simpler;
  return move_before_broadcast(op, builder);
}

Value* fold_broadcast(const Op* op, Builder& builder) {
  Value* x = op->operands[0];
  const ir::Type& type = op->result()->type;
  const auto& outer = op->get<ir::Ints>("dims");
  if (outer == ir::dims_without(type.rank(), -1)) return x;
  if (!x->is(OpKind::Broadcast)) return nullptr;
  ir::Ints dims = x->def->get<ir::Ints>("dims");
  for (int64_t& dim : dims) dim = outer[dim];
  return builder.broadcast(x->def->operands[0], type.axes, std::move(dims));
}

Value* fold_reshape(const Op* op, Builder& builder) {
  Value* x = without_splat(op->operands[0]);
  const auto& axes = op->result()->type.axes;
  if (x->is_scalar() || x->type.axes == axes) return x;
  return x->is(OpKind::Reshape) ? builder.reshape(x->def->operands[0], axes) : nullptr;
}

/// A fold whose region is just a combiner that has a name is a reduction.
Value* fold_to_reduction(ir::Combination fold, Builder& builder) {
  const ir::Region& body = fold.body();
  const Op* step = body.yields[0]->def;
  if (body.yields.size() != 1 || step == nullptr || body.yields[0]->dtype() == DType::Bool ||
      !std::ranges::is_permutation(step->operands, body.args)) {
    return nullptr;
  }
  const OpKind kind = step->kind;
  const bool has_name =
      kind == OpKind::Add || kind == OpKind::Mul || kind == OpKind::Max || kind == OpKind::Min;
  return has_name ? builder.reduce(kind, fold.op->operands[0], fold.dim()) : nullptr;
}

}  // namespace

Value* fold(Op* op, Builder& builder) {
  if (op->kind == OpKind::Fold) return fold_to_reduction({op}, builder);
  if (op->kind == OpKind::Broadcast) return fold_broadcast(op, builder);
  if (op->kind == OpKind::Reshape) return fold_reshape(op, builder);
  if (ir::is_pointwise(op->kind)) {
    if (Value* simpler = fold_pointwise(op, builder)) return simpler;
  } else if (op->kind != OpKind::BlockSize && op->kind != OpKind::Iota) {
    return nullptr;
  }
  const DType dtype = op->result()->dtype();
  if (op->kind == OpKind::BlockSize) {
    const int64_t block = op->get<std::vector<ir::Axis*>>("axis")[0]->block;
    return block > 0 ? builder.kernel().constant(dtype, block) : nullptr;
  }
  if (!ir::is_int(dtype)) return nullptr;
  const Bounds bounds = known_bounds(op->result());
  return bounds.low == bounds.high ? builder.kernel().constant(dtype, bounds.low) : nullptr;
}

Value* without_splat(Value* value) {
  const bool is_splat = value->is(OpKind::Broadcast) && value->def->operands[0]->is_scalar();
  return is_splat ? value->def->operands[0] : value;
}

bool is_constant(Value* value, double number) {
  const auto& constant = without_splat(value)->constant;
  return constant &&
         std::visit([&](auto n) { return static_cast<double>(n) == number; }, *constant);
}

}  // namespace deuteron
