#include "toolchain.h"

#include "runtime/backend.h"
#include "runtime/cache.h"
#include "runtime/cuda_device.h"
#include "runtime/nvrtc.h"
#include "runtime/system_compiler.h"

namespace deuteron::python {
namespace {

nb::list list_gpus() {
  nb::list gpus;
  const int count = cuda_device_count();
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    const CudaDevice gpu = cuda_device(ordinal);
    gpus.append(
        nb::make_tuple(to_python(gpu.name), to_python(gpu.target.arch()), gpu.target.sm_count));
  }
  return gpus;
}

}  // namespace

void register_nvrtc_folders() {
  static bool registered = false;
  if (registered) return;
  std::vector<std::string> folders;
  for (const nb::handle folder : import_from("deuteron._nvrtc", "wheel_folders")()) {
    folders.emplace_back(nb::borrow<nb::bytes>(folder).c_str());
  }
  add_nvrtc_folders(folders);
  registered = true;
}

void define_toolchain(nb::module_& module) {
  module.def("cache_directory", [] { return to_python(cache_directory()); });
  module.def("compiler_info", [] {
    const CompilerInfo info = system_compiler_info();
    return nb::make_tuple(to_python(info.command), to_python(info.version));
  });
  module.def("nvrtc_info", [] {
    register_nvrtc_folders();
    const NvrtcInfo info = nvrtc_info();
    return nb::make_tuple(to_python(info.path), info.major, info.minor);
  });
  module.def("interpreting", &interpreting);
  module.def("driver_version", &cuda_driver_version);
  module.def("gpus", &list_gpus);
  module.def("processor_count", [](int gpu) {
    return processor_count(gpu < 0 ? choose_backend({}) : cuda_backend({Device::Kind::Cuda, gpu}));
  });
}

}  // namespace deuteron::python
