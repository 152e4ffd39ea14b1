#include "runtime/driver.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "runtime/files.h"
#include "support/error.h"

namespace deuteron {
namespace {

constexpr std::string_view kNoGpuHelp =
    "check that nvidia-smi lists a GPU and that CUDA_VISIBLE_DEVICES does not hide it; CPU tensors "
    "need no GPU";

void* require(void* library, const char* name) {
  if (void* function = dlsym(library, name)) return function;
  throw Error(Code::Device, fmt("the NVIDIA driver lacks {}", name))
      .help("install a driver for CUDA 12 or later (release 525 or later)");
}

template <typename Function>
void resolve(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(require(library, name));
}

Driver load(const std::string& file) {
  void* library = dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) {
    throw Error(Code::Device, fmt("cannot load the NVIDIA driver: {}", dlerror()))
        .help(
            "install the driver, or start the container with access to the GPU; CPU tensors need "
            "no driver");
  }
  Driver driver{.library = library};
  resolve(library, "cuInit", driver.init);
  resolve(library, "cuDriverGetVersion", driver.driver_get_version);
  resolve(library, "cuGetErrorName", driver.get_error_name);
  resolve(library, "cuGetErrorString", driver.get_error_string);
  resolve(library, "cuDeviceGetCount", driver.device_get_count);
  resolve(library, "cuDeviceGet", driver.device_get);
  resolve(library, "cuDeviceGetName", driver.device_get_name);
  resolve(library, "cuDeviceGetAttribute", driver.device_get_attribute);
  resolve(library, "cuDevicePrimaryCtxRetain", driver.device_primary_ctx_retain);
  resolve(library, "cuCtxGetCurrent", driver.ctx_get_current);
  resolve(library, "cuCtxPushCurrent_v2", driver.ctx_push_current);
  resolve(library, "cuCtxPopCurrent_v2", driver.ctx_pop_current);
  resolve(library, "cuThreadExchangeStreamCaptureMode", driver.thread_exchange_stream_capture_mode);
  resolve(library, "cuModuleLoadData", driver.module_load_data);
  resolve(library, "cuModuleGetFunction", driver.module_get_function);
  resolve(library, "cuFuncSetAttribute", driver.func_set_attribute);
  resolve(library, "cuTensorMapEncodeTiled", driver.tensor_map_encode_tiled);
  resolve(library, "cuLaunchKernelEx", driver.launch_kernel_ex);
  resolve(library, "cuMemcpyDtoHAsync_v2", driver.memcpy_to_host_async);
  resolve(library, "cuMemcpyHtoDAsync_v2", driver.memcpy_to_device_async);
  resolve(library, "cuStreamSynchronize", driver.stream_synchronize);
  driver.check(driver.init(0), "find a usable GPU", kNoGpuHelp);
  return driver;
}

}  // namespace

const Driver& Driver::get() {
  static std::mutex mutex;
  static auto* const loaded = new std::map<std::string, Driver>;  // Outlives every kernel.
  const std::lock_guard lock(mutex);
  const std::string named = environment_variable("DEUTERON_CUDA_DRIVER");
  if (!loaded->contains(named))
    loaded->emplace(named, load(named.empty() ? "libcuda.so.1" : named));
  return loaded->at(named);
}

void* Driver::function(const char* name) const { return require(library, name); }

void Driver::check(int status, std::string_view action, std::string_view help) const {
  if (status == 0) return;
  Error error(Code::Device, fmt("cannot {}: {}", action, describe(status)));
  throw help.empty() ? error : std::move(error).help(help);
}

std::string Driver::describe(int status) const {
  const char* name = nullptr;
  const char* text = nullptr;
  if (get_error_name(status, &name) != 0 || get_error_string(status, &text) != 0) {
    return fmt("CUDA error {}", status);
  }
  return fmt("{} ({})", name, text);
}

int Driver::device(int ordinal) const {
  int handle = 0;
  check(device_get(&handle, ordinal), fmt("find GPU {}", ordinal), kNoGpuHelp);
  return handle;
}

void* Driver::context_of(int ordinal) const {
  void* context = nullptr;
  check(device_primary_ctx_retain(&context, device(ordinal)), fmt("use GPU {}", ordinal));
  return context;
}

}  // namespace deuteron
