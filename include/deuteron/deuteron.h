// Deuteron's C++ interface: compile a kernel from its source text, and call it. It needs no Python.
//
//   const deuteron::Kernel scale(R"(
//   def scale(x, factor):
//       out = torch.empty_like(x)
//       for t in dl.tile(x.size(0)):
//           out[t] = x[t] * factor
//       return out
//   )");
//   const std::vector<deuteron::Tensor> results =
//   scale({deuteron::Tensor::borrow(dl_tensor), 2.0});
//
// Every failure is a `std::exception` whose text gives the place, the cause and what to do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <variant>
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

/// `std::monostate` is Python's None.
using Argument = std::variant<std::monostate, bool, int64_t, double, std::string, Tensor>;

struct CallOptions {
  /// The `cudaStream_t` that a GPU kernel is queued on. A CPU kernel ends before the call does.
  void* stream = nullptr;

  /// Gives memory on the arguments' device, aligned to 16 bytes, for results and scratch. It is
  /// needed on a GPU, where it must free in the order of `stream`, as `cudaFreeAsync` does.
  std::function<std::shared_ptr<void>(size_t bytes)> allocate;
};

/// Copies share their compiled code. Any number of threads may call one.
class Kernel {
 public:
  /// `source` is one `def`, which may use the names `torch`, `F`, `dl`, `deuteron` and `math`.
  /// Errors call it `path`.
  explicit Kernel(std::string source, std::string path = "<kernel>");

  /// Takes a value for every parameter, and compiles first if they are of a new kind. Gives the
  /// tensors that the kernel returns, in order.
  std::vector<Tensor> operator()(const std::vector<Argument>& arguments,
                                 const CallOptions& options = {}) const;

 private:
  class Compiled;
  std::shared_ptr<Compiled> compiled_;
};

}  // namespace v1
}  // namespace deuteron
