// Checks and times candidates, in a worker process that it replaces whenever one brings it down.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "tuner/remote_run.h"

namespace deuteron::tuner {

struct Runnable {
  std::shared_ptr<Trial> trial;
  std::shared_ptr<Specialization> code;  // After `load_remotely`.
};

/// A candidate that fails, faults, hangs or is wrong throws an `Error`.
class Referee {
 public:
  Referee(Subject& subject, const Nursery& nursery, const Binaries& binaries,
          std::optional<Tolerance> tolerance);

  /// Starts the worker, so that it comes up while candidates compile.
  void get_ready();

  /// The first that passes sets the results that the others must give.
  void check(const Runnable& candidate);

  /// The microseconds of each in each round. All have passed `check`.
  std::vector<std::vector<double>> time(const std::vector<Runnable>& candidates, int rounds);

 private:
  Outcome run(const Runnable& candidate);
  void take_as_reference(const Runnable& candidate);
  void compare(const Outcome& outcome);

  Subject& subject_;
  const Nursery& nursery_;
  const Binaries& binaries_;
  const std::optional<Tolerance> tolerance_;
  std::optional<Runnable> reference_;
  double patience_seconds_ = RemoteDevice::kPatientSeconds;  // For one run.

  // These go with the worker.
  std::unique_ptr<RemoteDevice> device_;
  std::optional<Outcome> wanted_;
  std::map<std::shared_ptr<Specialization>, Recording> recordings_;
};

}  // namespace deuteron::tuner
