#include "python_tuner.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "runtime/cache.h"
#include "runtime/cuda_memory.h"
#include "toolchain.h"
#include "tuner/protocol.h"

namespace deuteron::python {
namespace {

class PythonSubject : public tuner::Subject {
 public:
  explicit PythonSubject(const TuningJob& job)
      : Subject(job.device, current_stream(job.device)), job_(job) {}

  tuner::Trial prepare(const Choice& choice) override { return job_.prepare(choice); }

  void wait(const std::function<void()>& action) override {
    {
      const nb::gil_scoped_release release;
      action();
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }

  bool approves(const Choice& choice) override {
    return nb::cast<bool>(job_.tuner.attr("approves")(job_.to_config(choice)));
  }

  void show(const tuner::Progress& progress) override {
    job_.tuner.attr("show")(progress.share, progress.timed, progress.best_us);
  }

 private:
  const TuningJob& job_;
};

Effort effort_of(nb::handle tuner) {
  return static_cast<Effort>(nb::cast<int>(tuner.attr("level")));
}

tuner::Options options_of(const TuningJob& job) {
  tuner::Options options{job.seeds, effort_of(job.tuner),
                         nb::cast<std::optional<double>>(job.tuner.attr("budget_seconds"))};
  if (const nb::object pair = job.tuner.attr("tolerance"); !pair.is_none())
    options.tolerance = {nb::cast<double>(pair[0]), nb::cast<double>(pair[1])};
  for (const nb::handle word : nb::getattr(job.tuner, "worker_command"))
    options.worker_command.emplace_back(nb::borrow<nb::bytes>(word).c_str());
  return options;
}

nb::list list_tunings() {
  nb::list tunings;
  for (const CacheEntry& entry : cache_entries(Shelf::Tunings)) {
    const std::optional<StoredTuning> it = load_tuning(entry.key);
    if (!it) continue;
    tunings.append(nb::make_tuple(to_python(it->kernel), to_python(it->device), it->latency_us,
                                  it->untuned_us, config_of(nb::dict(), it->choice)));
  }
  return tunings;
}

Shelf shelf_of(bool tunings) { return tunings ? Shelf::Tunings : Shelf::Kernels; }

}  // namespace

tuner::Trial make_trial(std::shared_ptr<Specialization> code, std::shared_ptr<TrialState> state) {
  return {.code = std::move(code),
          .signature = &state->call.signature(),
          .host = &state->host,
          .frame = &state->host.frame(),
          .owner = state};
}

bool may_tune_now(Device device) {
  if (is_rehearsing()) return false;
  return device.kind != Device::Kind::Cuda || !is_capturing(device.index, current_stream(device));
}

tuner::Report run_tuner(const TuningJob& job) {
  if (job.backend.emits_cuda()) register_nvrtc_folders();
  PythonSubject subject(job);
  tuner::Report report;
  try {
    report = tuner::tune(subject, job.backend, options_of(job));
  } catch (...) {
    job.tuner.attr("hide")();
    throw;
  }
  nb::list measurements;
  for (const tuner::Measurement& it : report.measurements) {
    measurements.append(nb::make_tuple(job.to_config(it.choice), it.latency_us, it.estimate_us,
                                       to_python(it.failure)));
  }
  job.tuner.attr("finish")(report.best ? job.to_config(*report.best) : nb::none(),
                           report.latency_us, report.untuned_us, report.seconds, measurements,
                           to_python(target_name(job.backend)),
                           to_python(device_name(job.backend)));
  return report;
}

void store(const std::string& key, const std::string& kernel, const TuningJob& job,
           const tuner::Report& report) {
  if (!report.best) return;
  store_tuning(key, {kernel, device_name(job.backend), effort_of(job.tuner), *report.best,
                     report.latency_us, report.untuned_us});
}

nb::object config_of(nb::handle base, const Choice& choice) {
  nb::list launches;
  for (const Config& it : choice.launches)
    launches.append(nb::make_tuple(it.block_sizes, it.hints));
  return import_from("deuteron._config", "laid_over")(base, choice.block_sizes, choice.tunables,
                                                      launches);
}

void define_tuner(nb::module_& module) {
  module.def("serve_tuner", [] { tuner::serve(); });
  module.def("stored_tunings", &list_tunings);
  module.def("cache_limit_bytes", &cache_limit_bytes);
  module.def("cache_sizes", [](bool tunings) {
    std::vector<int64_t> sizes;
    for (const CacheEntry& it : cache_entries(shelf_of(tunings))) sizes.push_back(it.size_bytes);
    return sizes;
  });
  module.def("cache_clear", [](bool tunings) { return cache_clear(shelf_of(tunings)); });
}

}  // namespace deuteron::python
