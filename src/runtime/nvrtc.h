// CUDA text in, machine code out, through NVRTC (loaded on first use) and the disk cache.
// None of this needs a GPU or a driver. All of it is thread-safe.
#pragma once

#include <string>
#include <vector>

namespace deuteron {

/// Folders to search for NVRTC before `CUDA_HOME` and the system: those of PyTorch's wheels, such
/// as `site-packages/nvidia/cu13/lib` and `site-packages/nvidia/cuda_nvrtc/lib`.
void add_nvrtc_folders(const std::vector<std::string>& folders);

struct NvrtcInfo {
  std::string path;
  int major = 0;
  int minor = 0;
};

/// Throws `Toolchain` if there is no NVRTC 12 or 13. `DEUTERON_NVRTC` names the only file to try.
NvrtcInfo nvrtc_info();

struct DeviceCode {
  std::string cubin;
  std::string ptx;
  std::string log;  // What ptxas says of registers, spills and serialised `wgmma`.
};

/// `source` is `Program::device_source()`, and `arch` is `Target::arch()`.
DeviceCode compile_cuda(const std::string& source, const std::string& arch);

}  // namespace deuteron
