// The parts of DLPack's binary interface, major version 1, that Deuteron uses.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "ir/ir.h"
#include "runtime/device.h"

namespace deuteron::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr uint64_t kReadOnlyFlag = 1;

enum class DeviceType : int32_t { Cpu = 1, Cuda = 2, CudaHost = 3, CudaManaged = 13 };
enum class TypeCode : uint8_t { Int = 0, UInt = 1, Float = 2, Bfloat = 4, Bool = 6 };

struct Version {
  uint32_t major;
  uint32_t minor;
};

struct Tensor {
  void* data;
  DeviceType device_type;
  int32_t device_id;
  int32_t rank;
  TypeCode code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* sizes;
  int64_t* strides;  // Null means row-major.
  uint64_t byte_offset;
};
static_assert(sizeof(void*) != 8 || sizeof(Tensor) == 48);

/// In a capsule named "dltensor_versioned". One named "dltensor" starts with a bare `Tensor`.
struct VersionedTensor {
  Version version;
  void* context;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  Tensor tensor;
};

/// In a capsule named "dlpack_exchange_api". A function that fails sets a Python error and gives a
/// result other than 0.
struct ExchangeTable {
  Version version;
  const ExchangeTable* older;
  void* allocate;
  void* managed_from_object;
  void* managed_to_object;
  int (*view_object)(void* object, Tensor* tensor);  // May be null.
  int (*current_stream)(DeviceType device_type, int32_t device_id, void** stream);
};

TypeCode type_code(ir::DType dtype);

/// Each gives nothing for what kernels do not take.
std::optional<ir::DType> to_dtype(TypeCode code, int bits, int lanes);
std::optional<Device> to_device(DeviceType type, int index);

/// What null strides stand for.
ir::Ints row_major_strides(std::span<const int64_t> sizes);

}  // namespace deuteron::dlpack
