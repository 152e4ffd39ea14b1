// The functions of libdevice that Triton code calls by name.
#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

#include "triton/arithmetic.h"

namespace deuteron::triton {
namespace {

using enum OpKind;

struct Formula {
  size_t arity = 1;
  std::function<Term(const Terms&)> compute;
};

using Formulas = std::map<std::string, Formula, std::less<>>;

Term sign_bit(const Term& x) {
  return x.bits_as(x.dtype() == DType::F64 ? DType::I64 : DType::I32).apply(Lt, int64_t{0});
}

Term with_sign_of(const Term& size, const Term& sign) {
  return sign_bit(sign).select(size.apply(Abs).apply(Neg), size.apply(Abs));
}

/// Halves go away from zero.
Term rounded_away(const Term& x) {
  const Term whole = x.apply(Trunc);
  const Term rounds_up = x.number(0.5) <= (x - whole).apply(Abs);
  return rounds_up.select(whole + with_sign_of(x.number(1.0), x), whole);
}

Term hypotenuse(const Term& x, const Term& y) {
  const Term larger = x.apply(Abs).apply(Max, y.apply(Abs));
  const Term ratio = x.apply(Abs).apply(Min, y.apply(Abs)).apply(Div, larger);
  const Term scale = (ratio * ratio).apply(Add, 1.0).apply(Sqrt);
  return ratio.apply(Eq, ratio).select(larger * scale, larger);
}

/// By the name of the function for doubles.
Formulas float_formulas() {
  Formulas all;
  for (int kind = static_cast<int>(Exp); kind <= static_cast<int>(Fmin); ++kind) {
    const auto op = static_cast<OpKind>(kind);
    if (op == FloorDiv || op == Mod) continue;
    all[to_text(op)] = {static_cast<size_t>(ir::arity(op)), [op](const Terms& x) {
                          return x.size() == 1 ? x[0].apply(op) : x[0].apply(op, x[1]);
                        }};
  }
  const auto unary = [&](const char* name, Term (*compute)(const Term&)) {
    all[name] = {1, [compute](const Terms& x) { return compute(x[0]); }};
  };
  for (const char* name : {"rint", "nearbyint", "llrint", "float2int", "double2int"})
    all[name] = all["round"];
  for (const char* name : {"round", "llround"}) unary(name, rounded_away);
  for (const char* name :
       {"fadd", "dadd", "fsub", "dsub", "fmul", "dmul", "fdiv", "ddiv", "fsqrt", "dsqrt", "frsqrt"})
    all[name] = all[name + 1];
  all["fdivide"] = all["div"];
  unary("fabs", [](const Term& x) { return x.apply(Abs); });
  for (const char* name : {"frcp", "drcp"})
    unary(name, [](const Term& x) { return x.number(1.0).apply(Div, x); });
  unary("exp10", [](const Term& x) { return x.number(10.0).apply(Pow, x); });
  unary("log10", [](const Term& x) { return x.apply(Log).apply(Mul, std::numbers::log10e); });
  unary("cbrt", [](const Term& x) { return with_sign_of(x.apply(Abs).apply(Pow, 1.0 / 3), x); });
  unary("saturate", [](const Term& x) { return x.apply(Fmax, 0.0).apply(Fmin, 1.0); });
  for (const char* name : {"isnan", "isnand"})
    unary(name, [](const Term& x) { return x.apply(Ne, x); });
  for (const char* name : {"isinf", "isinfd"})
    unary(name, [](const Term& x) { return x.apply(Abs).apply(Eq, HUGE_VAL); });
  for (const char* name : {"finite", "isfinited"})
    unary(name, [](const Term& x) { return x.apply(Abs).apply(Lt, HUGE_VAL); });
  for (const char* name : {"signbit", "signbitd"}) unary(name, sign_bit);
  all["copysign"] = {2, [](const Terms& x) { return with_sign_of(x[0], x[1]); }};
  all["hypot"] = {2, [](const Terms& x) { return hypotenuse(x[0], x[1]); }};
  all["powi"] = all["pow"];
  all["fma"] = {
      3, [](const Terms& x) {
        return x[0].with(x[0].builder->pointwise(Fma, {x[0].value, x[1].value, x[2].value}));
      }};
  return all;
}

Term ones_in(Term x) {
  x = x.to(ir::bits_type(x.dtype()));
  int64_t width = 1;
  for (const int64_t pattern : {0x5555555555555555, 0x3333333333333333, 0x0F0F0F0F0F0F0F0F}) {
    x = x.apply(And, pattern) + x.apply(Shr, width).apply(And, pattern);
    width *= 2;
  }
  return x.apply(Mul, int64_t{0x0101010101010101})
      .apply(Shr, int64_t{8} * ir::size_bytes(x.dtype()) - 8);
}

std::optional<Term> of_integer(std::string_view name, Term x) {
  if (name == "abs" || name == "llabs") return x.apply(Abs);
  if (name.ends_with("ll")) name.remove_suffix(2);
  if (name == "popc") return ones_in(x);
  if (name == "ffs")
    return x.apply(Eq, int64_t{0})
        .select(x, ones_in(x.apply(Xor, x.apply(Sub, int64_t{1}))).to(x.dtype()));
  if (name != "clz") return std::nullopt;
  for (int64_t shift = 1; shift < int64_t{8} * ir::size_bytes(x.dtype()); shift *= 2)
    x = x | x.apply(Shr, shift);
  return ones_in(~x);
}

std::optional<Term> of_floats(std::string_view name, Terms x) {
  static const Formulas formulas = float_formulas();
  if (name.starts_with("fast_")) name.remove_prefix(5);
  if (name.ends_with("_rn")) name.remove_suffix(3);
  if (!formulas.contains(name) && name.ends_with('f')) name.remove_suffix(1);
  const auto found = formulas.find(name);
  if (found == formulas.end() || found->second.arity != x.size()) return std::nullopt;
  for (Term& term : x) term = term.to(x[0].dtype());
  return found->second.compute(x);
}

}  // namespace

Term call_extern(const Op& op, const Terms& operands) {
  const std::string_view symbol = op.attribute("symbol");
  const std::string_view name = symbol.starts_with("__nv_") ? symbol.substr(5) : "";
  std::optional<Term> result;
  if (ir::is_float(operands[0].dtype())) {
    result = of_floats(name, operands);
  } else if (operands.size() == 1 && ir::is_int(operands[0].dtype())) {
    result = of_integer(name, operands[0]);
  }
  if (result) return *result;
  throw Error(Code::Unsupported, op.loc, fmt("the external function '{}' is not supported", symbol))
      .help("docs/triton.md lists the functions of libdevice that can be imported");
}

}  // namespace deuteron::triton
