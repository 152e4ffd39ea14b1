// The CPU or a GPU, as a worker process uses it.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "tuner/prelude_compare.h"
#include "tuner/protocol.h"

namespace deuteron::tuner {

/// Memory and code last as long as the process.
class TrialDevice {
 public:
  using Kernel = std::function<void(const ir::Arguments&)>;

  /// The CPU if `gpu` is negative.
  static std::unique_ptr<TrialDevice> open(int gpu);
  virtual ~TrialDevice() = default;

  virtual Kernel load(const Load& request) = 0;
  virtual char* allocate(int64_t bytes) = 0;
  virtual void poison(const Poison& request) = 0;
  virtual void copy(const Copy& request) = 0;
  virtual Difference compare(const Compare& request) = 0;

  /// Waits for all of the above, and throws if any of it faulted.
  virtual void finish() {}

  /// Runs `work`, which `is_repeatable` if it may run many times in a row.
  virtual void measure(const std::function<void()>& work, bool is_repeatable) = 0;
  /// The microseconds of each `measure` since the last time.
  virtual std::vector<double> take_measurements() = 0;
};

/// The source of the kernel with which a GPU compares.
cuda::Program comparing_program();

}  // namespace deuteron::tuner
