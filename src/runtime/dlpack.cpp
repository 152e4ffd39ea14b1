#include "runtime/dlpack.h"

#include <algorithm>
#include <array>
#include <bit>

namespace deuteron::dlpack {

Type type_of(ir::DType dtype) {
  const auto bits = static_cast<uint8_t>(8 * ir::size_bytes(dtype));
  if (dtype == ir::DType::Bool) return {TypeCode::Bool, bits, 1};
  if (dtype == ir::DType::BF16) return {TypeCode::Bfloat, bits, 1};
  if (dtype == ir::DType::E4M3) return {TypeCode::E4M3, bits, 1};
  if (dtype == ir::DType::E5M2) return {TypeCode::E5M2, bits, 1};
  if (dtype == ir::DType::F4x2) return {TypeCode::E2M1, 4, 2};
  if (ir::is_float(dtype)) return {TypeCode::Float, bits, 1};
  return {ir::is_signed_int(dtype) ? TypeCode::Int : TypeCode::UInt, bits, 1};
}

std::optional<ir::DType> to_dtype(Type type) {
  static const auto kWords = [] {
    std::array<uint32_t, kDTypeCount> words{};
    for (int i = 0; i < kDTypeCount; ++i)
      words[i] = std::bit_cast<uint32_t>(type_of(static_cast<ir::DType>(i)));
    return words;
  }();
  const auto found = std::ranges::find(kWords, std::bit_cast<uint32_t>(type));
  if (found != kWords.end()) return static_cast<ir::DType>(found - kWords.begin());
  return std::nullopt;
}

std::optional<Device> to_device(DeviceType type, int index) {
  switch (type) {
    case DeviceType::Cpu:
    case DeviceType::CudaHost:
      return Device{Device::Kind::Cpu};
    case DeviceType::Cuda:
    case DeviceType::CudaManaged:
      return Device{Device::Kind::Cuda, index};
  }
  return std::nullopt;
}

ir::Ints row_major_strides(std::span<const int64_t> sizes) {
  ir::Ints strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * sizes[i - 1];
  return strides;
}

}  // namespace deuteron::dlpack
