#include "ir/dtype.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace deuteron::ir {
namespace {

struct Info {
  std::string_view name;
  int size_bytes;
};

constexpr std::array<Info, 16> kInfo{{{"bool", 1},
                                      {"i8", 1},
                                      {"i16", 2},
                                      {"i32", 4},
                                      {"i64", 8},
                                      {"u8", 1},
                                      {"u16", 2},
                                      {"u32", 4},
                                      {"u64", 8},
                                      {"f16", 2},
                                      {"bf16", 2},
                                      {"f32", 4},
                                      {"f64", 8},
                                      {"e4m3", 1},
                                      {"e5m2", 1},
                                      {"f4x2", 1}}};

/// Codes without their sign bit.
struct NarrowFormat {
  int fraction_bits;
  int bias;
  int largest;
  int infinity;  // Past all codes, in a format that has none.
};

NarrowFormat format_of(DType dtype) {
  if (dtype == DType::E4M3) return {3, 7, 0x7E, 0x80};
  if (dtype == DType::E5M2) return {2, 15, 0x7B, 0x7C};
  if (dtype == DType::F16) return {10, 15, 0x7BFF, 0x7C00};
  return {7, 127, 0x7F7F, 0x7F80};
}

int sign_bit(DType dtype) { return is_fp8(dtype) ? 0x80 : 0x8000; }

}  // namespace

std::string to_text(DType dtype) { return std::string(kInfo.at(static_cast<size_t>(dtype)).name); }

std::optional<DType> parse_dtype(std::string_view name) {
  for (size_t i = 0; i < kInfo.size(); ++i) {
    if (kInfo[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

int size_bytes(DType dtype) { return kInfo.at(static_cast<size_t>(dtype)).size_bytes; }

DType bits_type(DType dtype) {
  const int bytes = size_bytes(dtype);
  return bytes == 1 ? DType::U8 : bytes == 2 ? DType::U16 : bytes == 4 ? DType::U32 : DType::U64;
}

uint16_t narrow_bits(DType dtype, double value) {
  const auto [fraction_bits, bias, largest, infinity] = format_of(dtype);
  if (std::isnan(value)) return sign_bit(dtype) - 1;
  const int sign = std::signbit(value) ? sign_bit(dtype) : 0;
  const int overflow = is_fp8(dtype) ? largest : infinity;
  if (value == 0) return sign;
  if (std::isinf(value)) return sign | overflow;
  const int exponent = std::max(std::ilogb(value), 1 - bias);
  // A significand that rounds up to the next power of two carries into the exponent by itself.
  const auto significand =
      static_cast<int>(std::nearbyint(std::ldexp(std::fabs(value), fraction_bits - exponent)));
  return sign | std::min(((exponent + bias - 1) << fraction_bits) + significand, overflow);
}

float narrow_value(DType dtype, uint16_t bits) {
  const auto [fraction_bits, bias, largest, infinity] = format_of(dtype);
  const int magnitude = bits & (sign_bit(dtype) - 1);
  if (magnitude > largest && magnitude != infinity) return NAN;
  const int exponent = std::max(magnitude >> fraction_bits, 1);
  const auto significand = static_cast<float>(magnitude - ((exponent - 1) << fraction_bits));
  const float value =
      magnitude == infinity ? INFINITY : std::ldexp(significand, exponent - bias - fraction_bits);
  return (bits & sign_bit(dtype)) != 0 ? -value : value;
}

double round_to(DType dtype, double value) {
  if (is_narrow_float(dtype)) return narrow_value(dtype, narrow_bits(dtype, value));
  return dtype == DType::F32 ? static_cast<float>(value) : value;
}

int64_t wrap_to(DType dtype, int64_t value) {
  if (dtype == DType::Bool) return value != 0 ? 1 : 0;
  const int spare_bits = 64 - 8 * size_bytes(dtype);
  const uint64_t raised = static_cast<uint64_t>(value) << spare_bits;
  return is_signed_int(dtype) ? static_cast<int64_t>(raised) >> spare_bits
                              : static_cast<int64_t>(raised >> spare_bits);
}

}  // namespace deuteron::ir
