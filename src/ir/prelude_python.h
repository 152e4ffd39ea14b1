// Python's arithmetic on 64-bit scalars, for running plans and for exported ones. A fault goes to a
// `Place`, whose `fail`, `fail_domain` and `fail_integer` throw.
#pragma once

#include <cmath>
#include <cstdint>

#ifndef DEUTERON_EXPORTED
#include "ir/op_kind.h"
#endif

namespace deuteron::plan::python {

using ir::OpKind;

template <typename Place>
[[noreturn]] void overflow(const Place& place) {
  place.fail("this integer does not fit in 64 bits");
}

template <typename Place>
int64_t multiply(int64_t a, int64_t b, const Place& place) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) overflow(place);
  return product;
}

template <typename Place>
int64_t subtract(int64_t a, int64_t b, const Place& place) {
  int64_t difference = 0;
  if (__builtin_sub_overflow(a, b, &difference)) overflow(place);
  return difference;
}

template <typename Place>
int64_t power(int64_t base, int64_t exponent, const Place& place) {
  if (exponent < 0) place.fail("an integer is raised to a negative power; make the base a float");
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 != 0) result = multiply(result, base, place);
    if (exponent > 1) base = multiply(base, base, place);
  }
  return result;
}

template <typename Place>
int64_t divide(OpKind op, int64_t a, int64_t b, const Place& place) {
  if (b == 0) place.fail("division by zero");
  if (b == -1) return op == OpKind::Mod ? 0 : subtract(0, a, place);
  const bool rounds_up = a % b != 0 && (a < 0) != (b < 0);
  return op == OpKind::Mod ? a % b + (rounds_up ? b : 0) : a / b - (rounds_up ? 1 : 0);
}

template <typename Place>
int64_t shift(OpKind op, int64_t a, int64_t count, const Place& place) {
  if (count < 0) place.fail("negative shift count");
  if (op == OpKind::Shr) return a >> (count < 63 ? count : 63);
  return a == 0 ? 0 : multiply(a, power(2, count, place), place);
}

template <typename Place>
int64_t apply_int(OpKind op, int64_t a, int64_t b, const Place& place) {
  switch (op) {
    case OpKind::Neg:
      return subtract(0, a, place);
    case OpKind::Abs:
      return a < 0 ? subtract(0, a, place) : a;
    case OpKind::Not:
      return ~a;
    case OpKind::Add:
      if (__builtin_add_overflow(a, b, &a)) overflow(place);
      return a;
    case OpKind::Sub:
      return subtract(a, b, place);
    case OpKind::Mul:
      return multiply(a, b, place);
    case OpKind::FloorDiv:
    case OpKind::Mod:
      return divide(op, a, b, place);
    case OpKind::Pow:
      return power(a, b, place);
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
      return shift(op, a, b, place);
    default:
      place.fail("integers have no such operation");
  }
}

template <typename Place>
double divide(OpKind op, double a, double b, const Place& place) {
  if (b == 0) place.fail("division by zero");
  if (op == OpKind::Div) return a / b;
  double rest = std::fmod(a, b);
  double quotient = std::round((a - rest) / b);
  if (rest != 0 && (rest < 0) != (b < 0)) {
    rest += b;
    quotient -= 1;
  }
  return op == OpKind::Mod ? rest : quotient;
}

template <typename Place>
double apply_float(OpKind op, double a, double b, const Place& place) {
  const auto require = [&](bool in_domain) {
    if (!in_domain && !std::isnan(a)) place.fail_domain(a, op);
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
      return divide(op, a, b, place);
    case OpKind::Pow:
      require(a > 0 || (a == 0 ? b >= 0 : b == std::trunc(b)));
      return std::pow(a, b);
    case OpKind::Max:
      return a < b ? b : a;
    case OpKind::Min:
      return b < a ? b : a;
    default:
      place.fail("floats have no such operation");
  }
}

template <typename Place>
int64_t truncated(double value, const Place& place) {
  if (!(std::fabs(value) < 0x1p63)) place.fail_integer(value);
  return static_cast<int64_t>(value);
}

inline int64_t bit_length(int64_t value) {
  const auto bits = static_cast<uint64_t>(value);
  return value == 0 ? 0 : 64 - __builtin_clzll(value < 0 ? -bits : bits);
}

template <typename Place>
int64_t power_of_two_from(int64_t value, const Place& place) {
  if (value > int64_t{1} << 62) overflow(place);
  return value <= 1 ? 1 : int64_t{1} << bit_length(value - 1);
}

}  // namespace deuteron::plan::python
