// What the driver says of this machine's GPUs. Devices are numbered as in PyTorch.
#pragma once

#include <string>

#include "cuda/program.h"

namespace deuteron {

struct CudaDevice {
  std::string name;
  cuda::Target target;
};

/// Each of these throws `Device` if there is no driver or no GPU. `DEUTERON_CUDA_DRIVER` names a
/// file to load instead of libcuda.so.1.
int cuda_device_count();
CudaDevice cuda_device(int ordinal);
/// The newest CUDA that the driver supports, as 1000 * major + 10 * minor.
int cuda_driver_version();

}  // namespace deuteron
