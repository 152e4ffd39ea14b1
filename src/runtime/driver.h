// The part of the CUDA driver API that we call, loaded at run time and declared without cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace deuteron {

/// Members are named after the driver's functions. Each returns a `CUresult`; handles are `void*`,
/// and `CUdevice` and enumerations are `int`.
struct Driver {
  static constexpr int kMultiprocessorCount = 16;  // CUdevice_attribute
  static constexpr int kCapabilityMajor = 75;
  static constexpr int kCapabilityMinor = 76;
  static constexpr int kMaxSharedBytesPerBlockOptIn = 97;
  static constexpr int kMaxDynamicSharedBytes = 8;  // CUfunction_attribute
  static constexpr int kNonPortableClusterSizeAllowed = 14;
  static constexpr int kCaptureRelaxed = 2;  // CUstreamCaptureMode
  static constexpr int kInterleaveNone = 0;  // Of tensor maps.
  static constexpr int kSwizzle128Bytes = 3;
  static constexpr int kPromote128Bytes = 2;
  static constexpr int kFillZeros = 0;

  /// A `CUlaunchAttribute` whose value is an int.
  struct LaunchAttribute {
    int id;
    alignas(8) int value;
    char rest[60] = {};
  };
  static constexpr int kProgrammaticStreamSerialization = 6;

  /// A `CUlaunchConfig`.
  struct LaunchConfig {
    unsigned grid[3];
    unsigned block[3];
    unsigned smem_bytes;
    void* stream;
    LaunchAttribute* attributes;
    unsigned attribute_count;
  };

  /// Loads and starts the driver on first use. Throws `Device` without a driver or a GPU.
  static const Driver& get();

  /// Throws `Device` unless `status` is success. `action` follows "cannot".
  void check(int status, std::string_view action, std::string_view help = "") const;
  /// As in "CUDA_ERROR_OUT_OF_MEMORY (out of memory)".
  std::string describe(int status) const;
  /// The handle of the device with this number.
  int device(int ordinal) const;
  /// The primary context of the device with this number. It is never released.
  void* context_of(int ordinal) const;

  /// Calls a function that only rare paths need, by its name. The types must be exact.
  template <typename... Args>
  void call(const char* name, std::string_view action, Args... args) const {
    check(reinterpret_cast<int (*)(Args...)>(function(name))(args...), action);
  }
  void* function(const char* name) const;

  void* library;
  int (*init)(unsigned flags);
  int (*driver_get_version)(int* version);
  int (*get_error_name)(int status, const char** name);
  int (*get_error_string)(int status, const char** text);
  int (*device_get_count)(int* count);
  int (*device_get)(int* device, int ordinal);
  int (*device_get_name)(char* name, int size, int device);
  int (*device_get_attribute)(int* value, int attribute, int device);
  int (*device_primary_ctx_retain)(void** context, int device);
  int (*ctx_get_current)(void** context);
  int (*ctx_push_current)(void* context);
  int (*ctx_pop_current)(void** context);
  int (*thread_exchange_stream_capture_mode)(int* mode);
  int (*module_load_data)(void** module, const void* image);
  int (*module_get_function)(void** function, void* module, const char* name);
  int (*func_set_attribute)(void* function, int attribute, int value);
  int (*tensor_map_encode_tiled)(void* map, int dtype, uint32_t rank, void* address,
                                 const uint64_t* sizes, const uint64_t* outer_stride_bytes,
                                 const uint32_t* box, const uint32_t* steps, int interleave,
                                 int swizzle, int promotion, int fill);
  int (*launch_kernel_ex)(const LaunchConfig* config, void* function, void** parameters,
                          void** extra);
  int (*memcpy_to_host_async)(void* to, const void* from, size_t bytes, void* stream);
  int (*memcpy_to_device_async)(void* to, const void* from, size_t bytes, void* stream);
  int (*stream_synchronize)(void* stream);
};

/// Makes a context the thread's current one for a scope. It usually is already.
class CurrentContext {
 public:
  CurrentContext(const Driver& driver, void* context) : driver_(driver) {
    void* current = nullptr;
    driver_.check(driver_.ctx_get_current(&current), "query the current GPU");
    pushed_ = current != context;
    if (pushed_) driver_.check(driver_.ctx_push_current(context), "switch to the kernel's GPU");
  }
  ~CurrentContext() {
    void* popped = nullptr;
    if (pushed_) driver_.ctx_pop_current(&popped);
  }
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;

 private:
  const Driver& driver_;
  bool pushed_ = false;
};

}  // namespace deuteron
