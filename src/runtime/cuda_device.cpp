#include "runtime/cuda_device.h"

#include "runtime/driver.h"

namespace deuteron {

int cuda_device_count() {
  const Driver& driver = Driver::get();
  int count = 0;
  driver.check(driver.device_get_count(&count), "count the GPUs");
  return count;
}

CudaDevice cuda_device(int ordinal) {
  const Driver& driver = Driver::get();
  const int device = driver.device(ordinal);
  const auto attribute = [&](int which) {
    int value = 0;
    driver.check(driver.device_get_attribute(&value, which, device), "query the GPU");
    return value;
  };
  char name[256] = {};
  driver.check(driver.device_get_name(name, sizeof name - 1, device), "query the GPU");
  cuda::Target target;
  target.capability =
      10 * attribute(Driver::kCapabilityMajor) + attribute(Driver::kCapabilityMinor);
  target.sm_count = attribute(Driver::kMultiprocessorCount);
  target.smem_bytes = attribute(Driver::kMaxSharedBytesPerBlockOptIn);
  return {name, target};
}

int cuda_driver_version() {
  const Driver& driver = Driver::get();
  int version = 0;
  driver.check(driver.driver_get_version(&version), "query the driver");
  return version;
}

}  // namespace deuteron
