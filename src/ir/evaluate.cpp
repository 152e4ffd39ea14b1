#include "ir/evaluate.h"

#include <bit>
#include <cmath>
#include <type_traits>

namespace deuteron::ir {
namespace {

Number truth(bool value) { return int64_t{value ? 1 : 0}; }

template <typename T>
Number compare(OpKind kind, T a, T b) {
  if (kind == OpKind::Eq) return truth(a == b);
  if (kind == OpKind::Ne) return truth(a != b);
  return truth(kind == OpKind::Lt ? a < b : a <= b);
}

template <typename T>
T float_mod(T a, T b) {
  const T rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/// Not floor(a / b), whose quotient may round up to a whole number.
template <typename T>
T float_floor_div(T a, T b) {
  if (b == 0) return a / b;
  const T rest = std::fmod(a, b);
  const T quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
  return quotient == 0 ? std::copysign(T{0}, a / b) : std::nearbyint(quotient);
}

/// Functions are computed in double and rounded once, which makes them the most accurate party.
template <typename T>
double evaluate_float(OpKind kind, double a, double b, double c) {
  // clang-format off
  switch (kind) {
    case OpKind::Neg: return -a;
    case OpKind::Abs: return std::fabs(a);
    case OpKind::Exp: return std::exp(a);
    case OpKind::Exp2: return std::exp2(a);
    case OpKind::Expm1: return std::expm1(a);
    case OpKind::Log: return std::log(a);
    case OpKind::Log2: return std::log2(a);
    case OpKind::Log1p: return std::log1p(a);
    case OpKind::Sqrt: return std::sqrt(a);
    case OpKind::Rsqrt: return 1 / std::sqrt(a);
    case OpKind::Tanh: return std::tanh(a);
    case OpKind::Erf: return std::erf(a);
    case OpKind::Sin: return std::sin(a);
    case OpKind::Cos: return std::cos(a);
    case OpKind::Tan: return std::tan(a);
    case OpKind::Asin: return std::asin(a);
    case OpKind::Acos: return std::acos(a);
    case OpKind::Atan: return std::atan(a);
    case OpKind::Sinh: return std::sinh(a);
    case OpKind::Cosh: return std::cosh(a);
    case OpKind::Asinh: return std::asinh(a);
    case OpKind::Acosh: return std::acosh(a);
    case OpKind::Atanh: return std::atanh(a);
    case OpKind::Erfc: return std::erfc(a);
    case OpKind::Lgamma: return std::lgamma(a);
    case OpKind::Floor: return std::floor(a);
    case OpKind::Ceil: return std::ceil(a);
    case OpKind::Round: return std::nearbyint(a);
    case OpKind::Trunc: return std::trunc(a);
    case OpKind::Add: return a + b;
    case OpKind::Sub: return a - b;
    case OpKind::Mul: return a * b;
    case OpKind::Div: return a / b;
    case OpKind::FloorDiv: return float_floor_div(static_cast<T>(a), static_cast<T>(b));
    case OpKind::Mod: return float_mod(static_cast<T>(a), static_cast<T>(b));
    case OpKind::Pow: return std::pow(a, b);
    case OpKind::Atan2: return std::atan2(a, b);
    case OpKind::Fmod: return std::fmod(a, b);
    case OpKind::Fmax: return std::fmax(a, b);
    case OpKind::Fmin: return std::fmin(a, b);
    case OpKind::Max: return a > b || std::isnan(a) ? a : b;
    case OpKind::Min: return a < b || std::isnan(a) ? a : b;
    case OpKind::Fma: return std::fma(static_cast<T>(a), static_cast<T>(b), static_cast<T>(c));
    default: internal_error(fmt("{} is not defined on floats", kind));
  }
  // clang-format on
}

/// `T` is int64_t or uint64_t. The result is still to be wrapped to the dtype.
template <typename T>
uint64_t evaluate_integer(OpKind kind, DType dtype, T a, T b) {
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  const auto is_negative = [](T n) { return std::is_signed_v<T> && static_cast<int64_t>(n) < 0; };
  const bool by_minus_one = is_negative(b) && y + 1 == 0;  // The lowest value / -1 would trap.
  const auto rounds_down = [&] { return a % b != 0 && is_negative(a) != is_negative(b); };
  const bool shifts_out = y >= 8U * size_bytes(dtype);
  // clang-format off
  switch (kind) {
    case OpKind::Neg: return -x;
    case OpKind::Abs: return is_negative(a) ? -x : x;
    case OpKind::Not: return dtype == DType::Bool ? x ^ 1 : ~x;
    case OpKind::Add: return x + y;
    case OpKind::Sub: return x - y;
    case OpKind::Mul: return x * y;
    case OpKind::FloorDiv: return b == 0 ? 0 : by_minus_one ? -x : a / b - (rounds_down() ? 1 : 0);
    case OpKind::Mod: return b == 0 || by_minus_one ? 0 : a % b + (rounds_down() ? b : 0);
    case OpKind::Max: return a > b ? x : y;
    case OpKind::Min: return a < b ? x : y;
    case OpKind::And: return x & y;
    case OpKind::Or: return x | y;
    case OpKind::Xor: return x ^ y;
    case OpKind::Shl: return shifts_out ? 0 : x << y;
    case OpKind::Shr: return shifts_out ? (is_negative(a) ? ~uint64_t{0} : 0) : a >> y;
    default: internal_error(fmt("{} is not defined on {}", kind, dtype));
  }
  // clang-format on
}

template <typename T>
Number evaluate_as(OpKind kind, DType dtype, Number a, Number b) {
  const auto x = static_cast<T>(std::get<int64_t>(a));
  const auto y = static_cast<T>(arity(kind) > 1 ? std::get<int64_t>(b) : 0);
  if (is_comparison(kind)) return compare(kind, x, y);
  return wrap_to(dtype, static_cast<int64_t>(evaluate_integer(kind, dtype, x, y)));
}

/// Rounds once, where going through double would round a 64-bit integer twice.
template <typename T>
double integer_to_float(T value, DType to) {
  return to == DType::F64 ? static_cast<double>(value) : round_to(to, static_cast<float>(value));
}

}  // namespace

Number convert(Number value, DType from, DType to) {
  if (!is_float(from)) {
    const int64_t whole = std::get<int64_t>(value);
    if (!is_float(to)) return wrap_to(to, whole);
    return from == DType::U64 ? integer_to_float(static_cast<uint64_t>(whole), to)
                              : integer_to_float(whole, to);
  }
  const double real = std::get<double>(value);
  if (is_float(to)) return round_to(to, real);
  if (to == DType::Bool) return truth(real != 0);
  if (to == DType::U64 && real >= 0x1p63 && real < 0x1p64) {
    return static_cast<int64_t>(static_cast<uint64_t>(real));
  }
  return wrap_to(to, std::fabs(real) < 0x1p63 ? static_cast<int64_t>(real) : INT64_MIN);
}

Number reinterpret(Number value, DType from, DType to) {
  int64_t bits = 0;
  if (const double* real = std::get_if<double>(&value)) {
    bits = from == DType::F64   ? std::bit_cast<int64_t>(*real)
           : from == DType::F32 ? std::bit_cast<int32_t>(static_cast<float>(*real))
                                : narrow_bits(from, *real);
  } else {
    bits = std::get<int64_t>(value);
  }
  if (!is_float(to)) return wrap_to(to, bits);
  if (to == DType::F64) return std::bit_cast<double>(bits);
  if (to == DType::F32) return double{std::bit_cast<float>(static_cast<uint32_t>(bits))};
  return double{narrow_value(to, static_cast<uint16_t>(bits))};
}

Number evaluate(OpKind kind, DType dtype, Number a, Number b, Number c) {
  if (kind == OpKind::Select) return std::get<int64_t>(a) != 0 ? b : c;
  if (kind == OpKind::StraightThrough) return a;
  if (dtype == DType::U64) return evaluate_as<uint64_t>(kind, dtype, a, b);
  if (!is_float(dtype)) return evaluate_as<int64_t>(kind, dtype, a, b);
  const double x = std::get<double>(a);
  const double y = arity(kind) > 1 ? std::get<double>(b) : 0;
  const double z = arity(kind) > 2 ? std::get<double>(c) : 0;
  if (is_comparison(kind)) return compare(kind, x, y);
  if (dtype == DType::F64) return evaluate_float<double>(kind, x, y, z);
  return round_to(dtype, evaluate_float<float>(kind, x, y, z));
}

}  // namespace deuteron::ir
