#include "runtime/cuda_memory.h"

#include <cstring>

#include "runtime/driver.h"

namespace deuteron {
namespace {

using Copy = decltype(&Driver::memcpy_to_host_async);

void copy_and_wait(Copy copy, void* to, const void* from, size_t bytes, int gpu, void* stream) {
  const Driver& driver = Driver::get();
  const CurrentContext current(driver, driver.context_of(gpu));
  constexpr const char* kHelp = "the host cannot wait for a GPU while a CUDA graph is captured";
  driver.check((driver.*copy)(to, from, bytes, stream), "copy between the host and the GPU");
  driver.check(driver.stream_synchronize(stream), "wait for the GPU", kHelp);
}

}  // namespace

void copy_from_gpu(void* to, const void* from, size_t bytes, int gpu, void* stream) {
  copy_and_wait(&Driver::memcpy_to_host_async, to, from, bytes, gpu, stream);
}

void copy_to_gpu(void* to, const void* from, size_t bytes, int gpu, void* stream) {
  copy_and_wait(&Driver::memcpy_to_device_async, to, from, bytes, gpu, stream);
}

void copy_from(Device device, void* to, const void* from, size_t bytes, void* stream) {
  if (device.kind == Device::Kind::Cuda) {
    copy_from_gpu(to, from, bytes, device.index, stream);
  } else {
    std::memcpy(to, from, bytes);
  }
}

void copy_to(Device device, void* to, const void* from, size_t bytes, void* stream) {
  if (device.kind == Device::Kind::Cuda) {
    copy_to_gpu(to, from, bytes, device.index, stream);
  } else {
    std::memcpy(to, from, bytes);
  }
}

bool is_capturing(int gpu, void* stream) {
  const Driver& driver = Driver::get();
  const CurrentContext current(driver, driver.context_of(gpu));
  int status = 0;
  driver.call("cuStreamIsCapturing", "query a stream", stream, &status);
  return status != 0;
}

}  // namespace deuteron
