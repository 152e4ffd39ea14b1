#include "triton/arithmetic.h"

#include <cmath>

#include "passes/integer_facts.h"

namespace deuteron::triton {
namespace {

using enum OpKind;

constexpr int64_t kZero = 0;

Term as_unsigned(const Term& x) { return x.to(ir::bits_type(x.dtype())); }
Term as_signed(const Term& x) { return x.dtype() == DType::Bool ? resized(x, DType::I8, true) : x; }

/// C's `/` and `%`, which agree with Python's unless an operand is negative.
Term truncating(OpKind kind, const Term& x, const Term& y) {
  const bool x_is_natural = known_bounds(x.value).low >= 0;
  const bool y_is_natural = known_bounds(y.value).low >= 0;
  if (x_is_natural && y_is_natural) return x.apply(kind, y);
  const Term size = as_unsigned(x.apply(Abs)).apply(kind, as_unsigned(y.apply(Abs))).to(x.dtype());
  const Term sign = kind == Mod || y_is_natural ? x : x.apply(Xor, y);
  return sign.apply(Lt, kZero).select(size.apply(Neg), size);
}

Term integer_arithmetic(OpKind kind, Terms x, bool is_signed) {
  const DType dtype = x[0].dtype();
  if (kind >= And && kind <= Xor) return x[0].apply(kind, x[1]);
  for (Term& term : x) term = is_signed ? as_signed(term) : as_unsigned(term);
  const Term result = kind == Abs ? x[0].apply(Abs)
                      : is_signed && (kind == FloorDiv || kind == Mod)
                          ? truncating(kind, x[0], x[1])
                          : x[0].apply(kind, x[1]);
  return resized(result, dtype, false);
}

Term high_product(const Term& a, const Term& b) {
  const Term x = as_unsigned(a).to(DType::U64);
  const Term y = as_unsigned(b).to(DType::U64);
  const auto high = [](const Term& z) { return z.apply(Shr, int64_t{32}); };
  const auto low = [](const Term& z) { return z.apply(And, int64_t{UINT32_MAX}); };
  if (a.dtype() == DType::I32) return high(x * y).to(DType::I32);
  const Term first = high(x) * low(y) + high(low(x) * low(y));
  const Term second = low(x) * high(y) + low(first);
  return (high(x) * high(y) + high(first) + high(second)).to(DType::I64);
}

/// `relation` is eq, ne, lt, le, gt or ge.
Term compare(std::string_view relation, const Term& x, const Term& y) {
  if (relation[0] == 'e' || relation[0] == 'n') return x.apply(relation[0] == 'e' ? Eq : Ne, y);
  const OpKind kind = relation[1] == 't' ? Lt : Le;
  return relation[0] == 'l' ? x.apply(kind, y) : y.apply(kind, x);
}

Term compare_integers(std::string_view predicate, const Term& x, const Term& y) {
  if (predicate.size() == 2) return compare(predicate, x, y);
  const auto read = predicate[0] == 's' ? as_signed : as_unsigned;
  return compare(predicate.substr(1), read(x), read(y));
}

Term compare_floats(std::string_view predicate, const Term& x, const Term& y) {
  if (predicate == "une" || (predicate[0] == 'o' && predicate != "one" && predicate != "ord"))
    return compare(predicate.substr(1), x, y);
  const Term are_ordered = x.apply(Eq, x) & y.apply(Eq, y);
  if (predicate == "ord" || predicate == "uno")
    return predicate == "ord" ? are_ordered : ~are_ordered;
  const Term holds = compare(predicate.substr(1), x, y);
  return predicate[0] == 'o' ? are_ordered & holds : ~are_ordered | holds;
}

/// Rounds to nearest, and steps back where that went too far.
Term towards_zero(const Term& x, DType dtype) {
  const Term nearest = x.to(dtype);
  const DType wide = compute_type(x.dtype());
  const Term overshoots = x.to(wide).apply(Abs) < nearest.to(wide).apply(Abs);
  const Term bits = nearest.bits_as(ir::bits_type(dtype));
  return overshoots.select(bits.apply(Sub, int64_t{1}).bits_as(dtype), nearest);
}

Term convert(const Op& op, const Term& x, DType dtype) {
  const std::string_view name = op.name();
  if (name == "arith.sitofp") return as_signed(x).to(dtype);
  if (name == "arith.uitofp") return as_unsigned(x).to(dtype);
  if (name == "arith.fptoui") return resized(x.to(ir::bits_type(dtype)), dtype, false);
  if (!ir::is_float(x.dtype())) return resized(x, dtype, name == "arith.extsi");
  const bool narrows = ir::is_float(dtype) && ir::size_bytes(dtype) < ir::size_bytes(x.dtype());
  return narrows && op.attribute("rounding") == "rtz" ? towards_zero(x, dtype) : x.to(dtype);
}

}  // namespace

Term resized(const Term& x, DType dtype, bool is_signed) {
  if (x.dtype() == dtype) return x;
  if (dtype == DType::Bool) return x.apply(And, int64_t{1}).to(dtype);
  if (x.dtype() == DType::Bool) return is_signed ? x.to(dtype).apply(Neg) : x.to(dtype);
  const bool widens = ir::size_bytes(dtype) > ir::size_bytes(x.dtype());
  return (widens && !is_signed ? as_unsigned(x) : x).to(dtype);
}

Term compute(const Op& op, Terms x, DType result) {
  const OpKind kind = op.info->kind;
  // clang-format off
  switch (op.form()) {
    case Form::SignedArithmetic: return integer_arithmetic(kind, x, true);
    case Form::UnsignedArithmetic: return integer_arithmetic(kind, x, false);
    case Form::MultiplyHigh: return high_product(x[0], x[1]);
    case Form::CompareInts: return compare_integers(op.words[0], x[0], x[1]);
    case Form::Select: return x[0].select(x[1], x[2]);
    case Form::Convert: return convert(op, x[0], result);
    case Form::Bitcast: return x[0].bits_as(result);
    default: break;
  }
  // clang-format on
  std::vector<ir::Value*> operands;
  for (Term& term : x) {
    term = term.to(compute_type(term.dtype()));
    operands.push_back(term.value);
  }
  if (op.form() == Form::Extern) return call_extern(op, x).to(result);
  if (op.form() == Form::CompareFloats) return compare_floats(op.words[0], x[0], x[1]);
  if (op.form() != Form::Clamp)
    return x[0].with(x[0].builder->pointwise(kind, operands)).to(result);
  const bool keeps_nan = op.attribute("propagateNan") == "all";
  return x[0].apply(keeps_nan ? Max : Fmax, x[1]).apply(keeps_nan ? Min : Fmin, x[2]).to(result);
}

}  // namespace deuteron::triton
