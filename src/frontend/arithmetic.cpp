#include "frontend/arithmetic.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace deuteron::frontend {
namespace {

bool needs_floats(OpKind kind) {
  return kind == OpKind::Div || kind == OpKind::Fma || kind == OpKind::Atan2 ||
         (kind >= OpKind::Exp && kind <= OpKind::Lgamma);
}
bool is_rounding(OpKind kind) { return kind >= OpKind::Floor && kind <= OpKind::Trunc; }
bool is_logical(OpKind kind) {
  return kind == OpKind::Not || (kind >= OpKind::And && kind <= OpKind::Xor);
}
bool is_shift(OpKind kind) { return kind == OpKind::Shl || kind == OpKind::Shr; }

bool all_scalars(const Values& operands) {
  return std::all_of(operands.begin(), operands.end(),
                     [](const Value& x) { return x.is_scalar(); });
}

/// What an arithmetic op on bool tensors comes to.
OpKind on_bools(const Context& context, OpKind kind) {
  if (kind == OpKind::Add || kind == OpKind::Max) return OpKind::Or;
  if (kind == OpKind::Mul || kind == OpKind::Min) return OpKind::And;
  if (is_logical(kind) || kind == OpKind::Select) return kind;
  throw context.error(Code::Type, fmt("'{}' does not apply to bool tensors", kind))
      .help("use ~, &, | and ^, or convert the tensor with .to(dtype)");
}

bool is_literal_of(DType dtype, const Value& value) {
  if (!value.is<Expr>()) return false;
  const std::optional<int64_t> literal = as_int(value.get<Expr>());
  return literal && ir::wrap_to(dtype, *literal) == *literal;
}

/// The dtype that integers are compared in: a Python int must not wrap into a narrower one.
DType comparison_type(Context& context, DType dtype, const Values& operands) {
  if (ir::is_float(dtype) || dtype == DType::U64) return dtype;
  if (dtype == DType::Bool) dtype = DType::I32;
  for (const Value& operand : operands) {
    if (operand.is_scalar() && dtype != DType::I64 && !is_literal_of(dtype, operand)) {
      dtype = promote(dtype, result_type(context, {operand}));
    }
  }
  return dtype;
}

/// As in PyTorch, a negative exponent gives 0, unless the base is 1 or -1.
Tensor varying_power(Term base, const Term& exponent) {
  const DType dtype = base.dtype();
  if (base.tensor().weak && base.tensor().value->as_int() == 2) {
    return (base.lift(1).to(dtype) << exponent).tensor();
  }
  const Term is_unit = base.abs().equals(1);
  Term result = (exponent & 1).equals(0).select(1, base);
  for (int bit = 1; bit < 8 * ir::size_bytes(dtype); ++bit) {
    base = base * base;
    result = ((exponent >> bit) & 1).equals(0).select(result, result * base);
  }
  return ((exponent >= 0) | is_unit).select(result, 0).tensor();
}

Tensor integer_power(Context& context, const Tensors& inputs, const Value& exponent) {
  Tensor base = inputs[0];
  if (!context.try_constant(exponent)) {
    if (!base.weak || !inputs[1].weak)
      return varying_power({&context, base}, {&context, inputs[1]});
    throw context
        .error(Code::Type, "a power of two ints is an int or a float, by the sign of the exponent")
        .help("write 2.0 ** n for a float, or 1 << n for an int");
  }
  int64_t count = context.static_int(exponent, "the exponent of an integer");
  if (count < 0) {
    throw context.error(Code::Type, "an integer cannot be raised to a negative power")
        .help("convert the base with .float()");
  }
  Device& device = *context.device;
  Tensor result = splat(device.kernel.constant(base.dtype(), int64_t{1}), base.shape);
  for (; count > 0; count /= 2) {
    if (count % 2 != 0) result = map(device, OpKind::Mul, {result, base});
    if (count > 1) base = map(device, OpKind::Mul, {base, base});
  }
  return result;
}

/// The remainder with the sign of the dividend.
Tensor integer_fmod(const Term& a, const Term& b) {
  const Term rest = a % b;
  return (rest.differs(0) & ((a < 0) ^ (b < 0))).select(rest - b, rest).tensor();
}

/// The exponents that PyTorch computes without `pow`, so results agree with its.
Tensor float_power(Device& device, const Tensor& base, const Tensor& exponent) {
  const std::optional<double> literal = exponent.weak ? exponent.value->as_float() : std::nullopt;
  const Tensor one = weak_scalar(device.kernel.constant(base.dtype(), 1.0));
  const auto square = [&] { return map(device, OpKind::Mul, {base, base}); };
  if (literal == 1.0) return base;
  if (literal == 2.0) return square();
  if (literal == 3.0) return map(device, OpKind::Mul, {square(), base});
  if (literal == 0.5) return map(device, OpKind::Sqrt, {base});
  if (literal == -0.5) return map(device, OpKind::Rsqrt, {base});
  if (literal == -1.0) return map(device, OpKind::Div, {one, base});
  const Tensor power = map(device, OpKind::Pow, {base, exponent});
  if (literal != -2.0) return power;
  // The quotient's own gradient would be NaN at 0.
  return map(device, OpKind::StraightThrough, {map(device, OpKind::Div, {one, square()}), power});
}

/// `kind` on operands that are promoted to `dtype`.
Tensor compute(Context& context, OpKind kind, const Values& operands, DType dtype) {
  Device& device = *context.device;
  if (kind == OpKind::Select) {
    return map(device, kind,
               {context.tensor(operands[0]), context.tensor(operands[1], dtype),
                context.tensor(operands[2], dtype)});
  }
  const bool compares = ir::is_comparison(kind);
  Tensors inputs;
  for (const Value& operand : operands) {
    // An 8-bit float would saturate a bound such as infinity.
    const bool keeps_precision = operand.is_scalar() && (!compares || ir::is_fp8(dtype));
    const Tensor rounded = context.tensor(operand, keeps_precision ? compute_type(dtype) : dtype);
    inputs.push_back(cast(device, rounded, compute_type(dtype)));
  }
  Tensor result;
  if (kind == OpKind::Pow) {
    result = ir::is_float(dtype) ? float_power(device, inputs[0], inputs[1])
                                 : integer_power(context, inputs, operands[1]);
  } else if (kind == OpKind::Fmod && !ir::is_float(dtype)) {
    result = integer_fmod({&context, inputs[0]}, {&context, inputs[1]});
  } else {
    result = map(device, kind, inputs);
  }
  result.weak = all_scalars(operands);
  return compares ? result : cast(device, result, dtype);
}

/// Python's numbers have 64 bits, and the device's mostly 32. So each is computed in both widths,
/// and the dtype that it meets picks one; the other is dead code.
Tensor compute_number(Context& context, OpKind kind, const Values& operands, DType dtype) {
  Device& device = *context.device;
  const size_t op_count = device.ops->size();
  const Tensor result = compute(context, kind, operands, dtype);
  const bool is_new = device.ops->size() > op_count && device.ops->back() == result.value->def;
  if (is_new && (result.dtype() == DType::I32 || result.dtype() == DType::F32)) {
    const DType wide = dtype == DType::I32 ? DType::I64 : DType::F64;
    device.wide_numbers[result.value] = compute(context, kind, operands, wide).value;
  }
  return result;
}

Tensor select(Context& context, const Values& operands) {
  const Tensor condition = context.tensor(operands[0]);
  if (condition.dtype() != DType::Bool) context.wrong_type("the condition", "bool", condition);
  const Values arms{operands[1], operands[2]};
  const auto is_packed = [](const Value& arm) {
    return arm.is<Tensor>() && arm.get<Tensor>().dtype() == DType::F4x2;
  };
  DType dtype = is_packed(arms[0]) && is_packed(arms[1]) ? DType::F4x2 : result_type(context, arms);
  if (all_scalars(operands)) return compute_number(context, OpKind::Select, operands, dtype);
  if (all_scalars(arms)) dtype = default_type(context, dtype);
  return compute(context, OpKind::Select, operands, dtype);
}

/// PyTorch leaves it to the user to say in what dtype 8-bit floats meet others.
void check_promotion(const Context& context, DType a, DType b) {
  if (a == b || (!ir::is_fp8(a) && !ir::is_fp8(b))) return;
  throw context
      .error(Code::Type, fmt("{} and {} have no common dtype", torch_name(a), torch_name(b)))
      .help("convert the 8-bit floats first, as with .to(torch.float32)");
}

/// Expressions are trees, which unrolled code could double in size with each step; beyond this, one
/// is computed into a slot or a parameter.
constexpr int kMaxNodes = 256;

int count_nodes(const Expr& expr) {
  int count = 1;
  for (const Expr& operand : expr.operands) count += count_nodes(operand);
  return count;
}

/// Division on behalf of device code, which may never run and so must not fault on the host.
Expr divide_for_device(OpKind kind, const Expr& a, const Expr& b, const Loc& loc) {
  const Expr by_zero = equal(b, integer(0));
  const Expr quotient = apply(kind, {a, choose(by_zero, integer(1), b)}, loc);
  if (quotient.type != DType::F64) return choose(by_zero, integer(0), quotient);
  return choose(by_zero, kind == OpKind::Mod ? real(NAN) : a * real(INFINITY), quotient);
}

}  // namespace

void require_numbers(const Context& context, DType dtype) {
  if (dtype != DType::F4x2) return;
  throw context.error(Code::Type, "float4_e2m1fn_x2 has no arithmetic")
      .help("unpack it with dl.float4_e2m1fn_x2_to_float32");
}

Term Term::bits_as(DType dtype) const {
  Tensor x = tensor();
  x.value = context->device->builder().bitcast(x.value, dtype);
  x.weak = false;
  return {context, x};
}

DType result_type(Context& context, const Values& operands) {
  // Tensors with dimensions, tensors without, and Python numbers; a later class counts only if its
  // category is higher.
  std::array<std::optional<DType>, 3> classes;
  const bool numbers_alone = all_scalars(operands);
  for (const Value& operand : operands) {
    const auto* x = operand.as<Tensor>();
    DType dtype = x != nullptr ? x->dtype() : operand.get<Expr>().type;
    if (numbers_alone && x == nullptr) {
      dtype = context.require_device("a tensor operator").dtype_of(operand.get<Expr>());
    } else if (!numbers_alone && operand.is_scalar()) {
      dtype = default_type(context, dtype);
    }
    require_numbers(context, dtype);
    std::optional<DType>& known = classes.at(operand.is_scalar() ? 2 : x->rank() == 0 ? 1 : 0);
    check_promotion(context, known.value_or(dtype), dtype);
    known = promote(known.value_or(dtype), dtype);
  }
  std::optional<DType> result;
  for (const std::optional<DType>& dtype : classes) {
    if (dtype && (!result || category(*dtype) > category(*result))) result = dtype;
  }
  return *result;
}

Tensor tensor_op(Context& context, OpKind kind, const Values& given) {
  Values operands;
  for (const Value& operand : given) operands.push_back(context.numeric(operand));
  Device& device = context.require_device("a tensor operator");
  if (kind == OpKind::Select) return select(context, operands);
  const bool weak = all_scalars(operands);
  DType dtype = result_type(context, operands);
  if (needs_floats(kind) && !ir::is_float(dtype)) {
    dtype = weak ? DType::F32 : float_type(context, dtype);
  }
  if (is_rounding(kind) && !ir::is_float(dtype)) return context.tensor(operands[0]);
  if ((is_logical(kind) || is_shift(kind)) && ir::is_float(dtype)) {
    throw context.error(Code::Type, "a bitwise operator needs integers or bools, not floats")
        .help("put comparisons in brackets, as in (a < b) & (c < d)");
  }
  if (ir::is_comparison(kind)) dtype = comparison_type(context, dtype, operands);
  if (dtype == DType::Bool && weak && !is_logical(kind)) dtype = device.kernel.index_dtype;
  if (dtype == DType::Bool && kind == OpKind::Abs) return context.tensor(operands[0]);
  if (dtype == DType::Bool) kind = on_bools(context, kind);
  return weak ? compute_number(context, kind, operands, dtype)
              : compute(context, kind, operands, dtype);
}

Value arithmetic(Context& context, OpKind kind, const Values& operands) {
  std::vector<Expr> scalars;
  for (const Value& operand : operands) {
    if (!operand.is<Expr>()) return tensor_op(context, kind, operands);
    scalars.push_back(context.host.resolve(operand.get<Expr>()));
  }
  Host& host = context.host;
  // A power of two ints is a float if the exponent is negative.
  if (kind == OpKind::Pow && scalars[0].type != DType::F64 && scalars[1].type == DType::I64 &&
      host.decide(less(scalars[1], integer(0))) == true) {
    scalars[0] = cast(scalars[0], DType::F64);
  }
  const bool on_device = context.device != nullptr && context.device->ops != nullptr;
  const Expr result = on_device && kind >= OpKind::Div && kind <= OpKind::Mod
                          ? divide_for_device(kind, scalars[0], scalars[1], host.loc)
                          : apply(kind, scalars, host.loc);
  if (count_nodes(result) <= kMaxNodes) return result;
  if (on_device) return context.tensor(result);
  const Expr slot = host.variable(result, "scalar", host.multiple_of(result));
  host.emit(plan::Assign{slot.slot, result});
  return slot;
}

}  // namespace deuteron::frontend
