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
enum class TypeCode : uint8_t {
  Int = 0,
  UInt = 1,
  Float = 2,
  Bfloat = 4,
  Bool = 6,
  E4M3 = 10,
  E5M2 = 12,
  E2M1 = 17
};

struct Version {
  uint32_t major;
  uint32_t minor;
};

struct Type {
  TypeCode code;
  uint8_t bits;  // Of one lane.
  uint16_t lanes;

  bool operator==(const Type&) const = default;
};

struct Tensor {
  void* data;
  DeviceType device_type;
  int32_t device_id;
  int32_t rank;
  Type type;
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

/// The number of `ir::DType`s, which count from 0.
constexpr int kDTypeCount = static_cast<int>(ir::DType::F4x2) + 1;

Type type_of(ir::DType dtype);

/// Each gives nothing for what kernels do not take.
std::optional<ir::DType> to_dtype(Type type);
std::optional<Device> to_device(DeviceType type, int index);

/// What null strides stand for.
ir::Ints row_major_strides(std::span<const int64_t> sizes);

}  // namespace deuteron::dlpack
