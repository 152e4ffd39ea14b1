#include "interpreter/lanes.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

namespace deuteron::interpreter {
namespace {

using ir::DType;

constexpr int kDoubleFractionBits = 52;
constexpr uint64_t kDoubleInfinity = uint64_t{0x7FF} << kDoubleFractionBits;

/// Of a float that is narrower than a double.
int fraction_bits(DType dtype) {
  if (ir::is_fp8(dtype)) return dtype == DType::E4M3 ? 3 : 2;
  return dtype == DType::F32 ? 23 : dtype == DType::F16 ? 10 : 7;
}

uint64_t low_bits(int count) { return (uint64_t{1} << count) - 1; }
int sign_place(DType dtype) { return 8 * ir::size_bytes(dtype) - 1; }

}  // namespace

ir::Number from_bits(DType dtype, uint64_t bits) {
  if (!ir::is_float(dtype)) return ir::wrap_to(dtype, static_cast<int64_t>(bits));
  if (dtype == DType::F64) return std::bit_cast<double>(bits);
  const float value = dtype == DType::F32 ? std::bit_cast<float>(static_cast<uint32_t>(bits))
                                          : ir::narrow_value(dtype, static_cast<uint16_t>(bits));
  if (!std::isnan(value)) return double{value};
  const int places = fraction_bits(dtype);
  const uint64_t payload = (bits & low_bits(places)) << (kDoubleFractionBits - places);
  return std::bit_cast<double>(bits >> sign_place(dtype) << 63 | kDoubleInfinity | payload);
}

uint64_t to_bits(DType dtype, const ir::Number& number) {
  if (!ir::is_float(dtype)) return ir::wrap_to(ir::bits_type(dtype), whole(number));
  const double value = real(number);
  const auto wide = std::bit_cast<uint64_t>(value);
  if (dtype == DType::F64) return wide;
  if (std::isfinite(value) || (std::isinf(value) && dtype == DType::E4M3)) {
    if (dtype == DType::F32) return std::bit_cast<uint32_t>(static_cast<float>(value));
    return ir::narrow_bits(dtype, value);
  }
  const int places = fraction_bits(dtype);
  uint64_t payload = wide >> (kDoubleFractionBits - places) & low_bits(places);
  if (dtype == DType::E4M3 || (std::isnan(value) && payload == 0)) payload = low_bits(places);
  const uint64_t exponent = low_bits(sign_place(dtype)) - low_bits(places);
  return wide >> 63 << sign_place(dtype) | exponent | payload;
}

int64_t Shape::count() const {
  int64_t count = 1;
  for (const int64_t size : sizes) count *= size;
  return count;
}

bool Shape::is_valid(const ir::Ints& at) const {
  return std::equal(at.begin(), at.end(), valid.begin(), std::less<>());
}

int64_t Shape::project(const ir::Ints& at, const ir::Ints& dims) const {
  int64_t lane = 0;
  for (const int64_t dim : dims) lane = lane * sizes[dim] + at[dim];
  return lane;
}

}  // namespace deuteron::interpreter
