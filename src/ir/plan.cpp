#include "ir/plan.h"

#include <bit>
#include <cmath>

#include "support/format_spec.h"
#include "support/math.h"

namespace deuteron::plan {
namespace {

using ir::DType;
using ir::OpKind;

[[noreturn]] void fail(const Loc& loc, std::string_view what) {
  throw Error(Code::HostCode, loc, what).help("test the operands first, or pass other arguments");
}

[[noreturn]] void overflow(const Loc& loc) { fail(loc, "this integer does not fit in 64 bits"); }

int64_t multiply(int64_t a, int64_t b, const Loc& loc) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) overflow(loc);
  return product;
}

int64_t subtract(int64_t a, int64_t b, const Loc& loc) {
  int64_t difference = 0;
  if (__builtin_sub_overflow(a, b, &difference)) overflow(loc);
  return difference;
}

int64_t power(int64_t base, int64_t exponent, const Loc& loc) {
  if (exponent < 0) fail(loc, "an integer is raised to a negative power; make the base a float");
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 != 0) result = multiply(result, base, loc);
    if (exponent > 1) base = multiply(base, base, loc);
  }
  return result;
}

int64_t divide(OpKind op, int64_t a, int64_t b, const Loc& loc) {
  if (b == 0) fail(loc, "division by zero");
  if (b == -1) return op == OpKind::Mod ? 0 : subtract(0, a, loc);
  const bool rounds_up = a % b != 0 && (a < 0) != (b < 0);
  return op == OpKind::Mod ? a % b + (rounds_up ? b : 0) : a / b - (rounds_up ? 1 : 0);
}

int64_t shift(OpKind op, int64_t a, int64_t count, const Loc& loc) {
  if (count < 0) fail(loc, "negative shift count");
  if (op == OpKind::Shr) return a >> (count < 63 ? count : 63);
  return a == 0 ? 0 : multiply(a, power(2, count, loc), loc);
}

int64_t apply_int(OpKind op, int64_t a, int64_t b, const Loc& loc) {
  switch (op) {
    case OpKind::Neg:
      return subtract(0, a, loc);
    case OpKind::Abs:
      return a < 0 ? subtract(0, a, loc) : a;
    case OpKind::Not:
      return ~a;
    case OpKind::Add:
      if (__builtin_add_overflow(a, b, &a)) overflow(loc);
      return a;
    case OpKind::Sub:
      return subtract(a, b, loc);
    case OpKind::Mul:
      return multiply(a, b, loc);
    case OpKind::FloorDiv:
    case OpKind::Mod:
      return divide(op, a, b, loc);
    case OpKind::Pow:
      return power(a, b, loc);
    case OpKind::Max:
      return a < b ? b : a;
    case OpKind::Min:
      return b < a ? b : a;
    case OpKind::And:
      return a & b;
    case OpKind::Or:
      return a | b;
    case OpKind::Xor:
      return a ^ b;
    case OpKind::Shl:
    case OpKind::Shr:
      return shift(op, a, b, loc);
    default:
      internal_error(fmt("a plan applies {} to integers", op));
  }
}

double divide(OpKind op, double a, double b, const Loc& loc) {
  if (b == 0) fail(loc, "division by zero");
  if (op == OpKind::Div) return a / b;
  double rest = std::fmod(a, b);
  double quotient = std::round((a - rest) / b);
  if (rest != 0 && (rest < 0) != (b < 0)) {
    rest += b;
    quotient -= 1;
  }
  return op == OpKind::Mod ? rest : quotient;
}

double apply_float(OpKind op, double a, double b, const Loc& loc) {
  const auto require = [&](bool in_domain) {
    if (!in_domain && !std::isnan(a)) fail(loc, fmt("{} is outside the domain of {}", a, op));
  };
  switch (op) {
    case OpKind::Neg:
      return -a;
    case OpKind::Abs:
      return std::fabs(a);
    case OpKind::Exp:
      return std::exp(a);
    case OpKind::Exp2:
      return std::exp2(a);
    case OpKind::Expm1:
      return std::expm1(a);
    case OpKind::Log:
      require(a > 0);
      return std::log(a);
    case OpKind::Log2:
      require(a > 0);
      return std::log2(a);
    case OpKind::Log1p:
      require(a > -1);
      return std::log1p(a);
    case OpKind::Sqrt:
      require(a >= 0);
      return std::sqrt(a);
    case OpKind::Tanh:
      return std::tanh(a);
    case OpKind::Erf:
      return std::erf(a);
    case OpKind::Sin:
      return std::sin(a);
    case OpKind::Cos:
      return std::cos(a);
    case OpKind::Floor:
      return std::floor(a);
    case OpKind::Ceil:
      return std::ceil(a);
    case OpKind::Round:
      return std::nearbyint(a);
    case OpKind::Trunc:
      return std::trunc(a);
    case OpKind::Add:
      return a + b;
    case OpKind::Sub:
      return a - b;
    case OpKind::Mul:
      return a * b;
    case OpKind::Div:
    case OpKind::FloorDiv:
    case OpKind::Mod:
      return divide(op, a, b, loc);
    case OpKind::Pow:
      require(a > 0 || (a == 0 ? b >= 0 : b == std::trunc(b)));
      return std::pow(a, b);
    case OpKind::Max:
      return a < b ? b : a;
    case OpKind::Min:
      return b < a ? b : a;
    default:
      internal_error(fmt("a plan applies {} to floats", op));
  }
}

bool compare(OpKind op, const Number& a, const Number& b) {
  if (op == OpKind::Eq) return a == b;
  if (op == OpKind::Ne) return a != b;
  return op == OpKind::Lt ? a < b : a <= b;
}

Number cast(const Number& number, DType type, const Loc& loc) {
  const double real = std::visit([](auto n) { return static_cast<double>(n); }, number);
  if (type == DType::F64) return real;
  if (type == DType::Bool) return int64_t{real != 0};
  if (std::holds_alternative<int64_t>(number)) return number;
  if (!(std::fabs(real) < 0x1p63)) fail(loc, fmt("{} cannot become an integer", real));
  return static_cast<int64_t>(real);
}

Number apply(const Expr& expr, const std::vector<Number>& slots, const Loc& loc) {
  const Number a = evaluate(expr.operands[0], slots, loc);
  if (expr.op == OpKind::Select) {
    return evaluate(expr.operands[std::get<int64_t>(a) != 0 ? 1 : 2], slots, loc);
  }
  if (expr.op == OpKind::Not && expr.type == DType::Bool) return std::get<int64_t>(a) ^ 1;
  const Number b = expr.operands.size() > 1 ? evaluate(expr.operands[1], slots, loc) : a;
  if (ir::is_comparison(expr.op)) return int64_t{compare(expr.op, a, b)};
  if (expr.type == DType::F64) {
    return apply_float(expr.op, std::get<double>(a), std::get<double>(b), loc);
  }
  return apply_int(expr.op, std::get<int64_t>(a), std::get<int64_t>(b), loc);
}

}  // namespace

bool Expr::operator==(const Expr& other) const {
  return kind == other.kind && type == other.type && constant == other.constant &&
         slot == other.slot && op == other.op && operands == other.operands;
}

Number evaluate(const Expr& expr, const std::vector<Number>& slots, const Loc& loc) {
  switch (expr.kind) {
    case ExprKind::Constant:
      return expr.constant;
    case ExprKind::Slot:
      return slots[expr.slot];
    case ExprKind::Cast:
      return cast(evaluate(expr.operands[0], slots, loc), expr.type, loc);
    case ExprKind::Apply:
      return apply(expr, slots, loc);
    case ExprKind::BitLength: {
      const int64_t value = evaluate_int(expr.operands[0], slots, loc);
      const auto bits = static_cast<uint64_t>(value);
      return static_cast<int64_t>(std::bit_width(value < 0 ? -bits : bits));
    }
    case ExprKind::NextPowerOfTwo: {
      const int64_t value = evaluate_int(expr.operands[0], slots, loc);
      if (value > int64_t{1} << 62) overflow(loc);
      return next_power_of_two(value);
    }
  }
  internal_error("unknown kind of plan expression");
}

int64_t evaluate_int(const Expr& expr, const std::vector<Number>& slots, const Loc& loc) {
  return std::get<int64_t>(evaluate(expr, slots, loc));
}

std::string operand_name(size_t index) { return fmt("__operand{}", index); }

std::string message_of(const Check& check, const std::vector<Number>& slots) {
  std::string text;
  for (const auto& piece : check.message) {
    const auto* field = std::get_if<Field>(&piece);
    if (field == nullptr) {
      text += std::get<std::string>(piece);
    } else if (field->value.type == DType::F64) {
      text +=
          format_float(std::get<double>(evaluate(field->value, slots)), field->spec).value_or("");
    } else if (field->value.type == DType::Bool && field->spec.empty()) {
      text += evaluate_int(field->value, slots) != 0 ? "True" : "False";
    } else {
      text += format_int(evaluate_int(field->value, slots), field->spec).value_or("");
    }
  }
  return text;
}

Error error_of(const Check& check, const std::vector<Number>& slots, const Loc& loc) {
  return Error(check.code, loc, message_of(check, slots))
      .help(check.help.empty() ? "change this line, or call the kernel with arguments that suit it"
                               : check.help);
}

}  // namespace deuteron::plan
