// What a kernel takes and gives. The header of an exported kernel holds a copy of this file.
#ifndef DEUTERON_TENSOR_V1
#define DEUTERON_TENSOR_V1

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace deuteron {
inline namespace v1 {

/// A strided tensor, in DLPack's terms. The conversions are templates over `DLTensor`, so that this
/// header needs no copy of dlpack.h.
struct Tensor {
  void* data = nullptr;     // Of the first element.
  int32_t device_type = 1;  // kDLCPU.
  int32_t device_id = 0;
  uint8_t type_code = 2;  // kDLFloat.
  uint8_t bits = 32;
  uint16_t lanes = 1;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;  // In elements; none means row-major.
  std::shared_ptr<void> owner;   // Keeps the memory alive, unless it is borrowed.

  template <typename DLTensor>
  static Tensor borrow(const DLTensor& from) {
    return {static_cast<char*>(from.data) + from.byte_offset,
            from.device.device_type,
            from.device.device_id,
            from.dtype.code,
            from.dtype.bits,
            from.dtype.lanes,
            {from.shape, from.shape + from.ndim},
            {from.strides, from.strides + (from.strides != nullptr ? from.ndim : 0)},
            nullptr};
  }

  /// The result points into this object.
  template <typename DLTensor>
  DLTensor view() & {
    return {data,
            {static_cast<decltype(DLTensor{}.device.device_type)>(device_type), device_id},
            static_cast<int32_t>(sizes.size()),
            {type_code, bits, lanes},
            sizes.data(),
            strides.empty() ? nullptr : strides.data(),
            0};
  }
};

struct CallOptions {
  /// The `cudaStream_t` that a GPU kernel is queued on. A CPU kernel ends before the call does.
  void* stream = nullptr;

  /// Gives memory on the arguments' device, aligned to 16 bytes, for results and scratch. It is
  /// needed on a GPU, where it must free in the order of `stream`, as `cudaFreeAsync` does.
  std::function<std::shared_ptr<void>(size_t bytes)> allocate;
};

}  // namespace v1
}  // namespace deuteron

#endif
