#include "runtime/dlpack.h"

namespace deuteron::dlpack {

TypeCode type_code(ir::DType dtype) {
  if (dtype == ir::DType::Bool) return TypeCode::Bool;
  if (dtype == ir::DType::BF16) return TypeCode::Bfloat;
  if (ir::is_float(dtype)) return TypeCode::Float;
  return ir::is_signed_int(dtype) ? TypeCode::Int : TypeCode::UInt;
}

std::optional<ir::DType> to_dtype(TypeCode code, int bits, int lanes) {
  for (int i = 0; lanes == 1 && i <= static_cast<int>(ir::DType::F64); ++i) {
    const auto dtype = static_cast<ir::DType>(i);
    if (code == type_code(dtype) && bits == 8 * ir::size_bytes(dtype)) return dtype;
  }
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
