// The search for the fastest way to compile one call.
//
// Candidates are compiled and run in other processes, on copies of the tensors, so one that
// crashes, hangs or faults the GPU harms nothing of the caller's.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tuner/subject.h"

namespace deuteron::tuner {

struct Options {
  /// They are tried first, and the first that runs gives the results that all others must match.
  std::vector<Choice> seeds;
  Effort effort = Effort::None;          // None tries only the seeds.
  std::optional<double> budget_seconds;  // By default, what suits the effort.
  std::optional<Tolerance> tolerance;    // Without one, results are not compared.
  /// Starts a process that calls `serve`.
  std::vector<std::string> worker_command;
};

struct Measurement {
  Choice choice;
  double latency_us = 0;
  double estimate_us = 0;  // The cost model's, for one launch of each kernel.
  std::string failure;     // Empty if it was timed.
};

struct Report {
  std::optional<Choice> best;  // None if no candidate passed.
  double latency_us = 0;       // These two are from the same rounds.
  double untuned_us = 0;       // Of the first seed that ran.
  double seconds = 0;
  std::vector<Measurement> measurements;
};

/// Throws what the first seed does if none of them compiles, and whatever `subject` throws that is
/// no `Error`.
Report tune(Subject& subject, const Backend& backend, const Options& options);

}  // namespace deuteron::tuner
