// The tuner, for a caller in Python. `deuteron._tuning.Tuner` holds its options and hears from it.
#pragma once

#include <functional>

#include "python_host.h"
#include "tuner/tuner.h"

namespace deuteron::python {

/// What a `tuner::Trial` points to.
struct TrialState {
  TrialState(Call call, Caller caller) : call(std::move(call)), caller(caller) {}

  Call call;
  Caller caller;
  GradientGuard guard;
  PythonHost host{call, caller, guard};
  std::shared_ptr<void> more;  // Whatever else must outlive `call`.
};

tuner::Trial make_trial(std::shared_ptr<Specialization> code, std::shared_ptr<TrialState> state);

/// Whether the host may wait for the device now, and a run would mean anything.
bool may_tune_now(Device device);

struct TuningJob {
  nb::handle tuner;
  Device device;
  Backend backend;
  std::vector<Choice> seeds;
  std::function<tuner::Trial(const Choice&)> prepare;
  std::function<nb::object(const Choice&)> to_config;
};

/// Searches, and tells the `Tuner` how it went.
tuner::Report run_tuner(const TuningJob& job);

/// Keeps a search's result for later processes, if it has one.
void store(const std::string& key, const std::string& kernel, const TuningJob& job,
           const tuner::Report& report);

/// The `deuteron.Config` that is `base` with `choice` laid over it.
nb::object config_of(nb::handle base, const Choice& choice);

void define_tuner(nb::module_& module);

}  // namespace deuteron::python
