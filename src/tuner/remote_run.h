// One run of a plan whose launches happen in a worker process.
#pragma once

#include <vector>

#include "tuner/remote_device.h"

namespace deuteron::tuner {

/// A tensor that the plan returns or writes, with any gaps between its elements.
struct Output {
  char* address = nullptr;  // The worker's. The next run may overwrite it.
  int64_t count = 0;
  ir::DType dtype = ir::DType::F32;
};

struct Outcome {
  Recording recording;
  std::vector<Output> outputs;
  std::vector<ir::Number> numbers;  // That it returns.
};

/// Makes `code` launch the binaries with these numbers, one for each kernel, in `run_remotely`.
void load_remotely(Specialization& code, const std::vector<int>& binaries);

/// The host code runs here. The caller's tensors change only for a call back, and are put back
/// afterwards. A launch may take `seconds`.
Outcome run_remotely(const Specialization& code, Trial& trial, Subject& subject,
                     RemoteDevice& device, double seconds);

}  // namespace deuteron::tuner
