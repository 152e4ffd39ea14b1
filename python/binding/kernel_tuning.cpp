// How a `Kernel` comes by its config: from the user, a tuning file, the cache, or the tuner.
#include <algorithm>
#include <utility>

#include "kernel.h"
#include "python_tuner.h"
#include "runtime/cache.h"

namespace deuteron::python {
namespace {

/// All that gives a stored choice its meaning, besides the plan.
std::string context_of(const Kernel::Options& options) {
  const auto text_of = [](const UserConfig& it) { return str_of(nb::repr(it.object)); };
  return fmt("{} {} {}{}", join(options.listed, " ", text_of), text_of(options.unlisted),
             options.reserved_sms, options.accuracy);
}

nb::object config_under(const Kernel::Options& options, const Choice& choice) {
  return config_of((choice.listed < 0 ? options.unlisted : options.listed.at(choice.listed)).object,
                   choice);
}

/// A fragment is no part of a tuning's key, and may have been edited since.
bool still_offers(const plan::Plan& plan, const Choice& choice) {
  return std::ranges::all_of(choice.tunables, [&](const auto& chosen) {
    const auto offered = plan.tunable_choices.find(chosen.first);
    return offered == plan.tunable_choices.end() ||
           std::ranges::count(offered->second, chosen.second) > 0;
  });
}

/// An entry of a file serves other sizes too, on which the bounds of a fragment may depend.
bool keeps_bounds(const plan::Plan& plan, const UserConfig& filed, const UserConfig& overrides) {
  const auto is_integer = [](const plan::Setting& it) { return holds_alternative<int64_t>(it); };
  return std::ranges::all_of(plan.tunable_choices, [&](const auto& tunable) {
    const auto& [name, choices] = tunable;
    const auto given = filed.schedule.hints.find(name);
    if (given == filed.schedule.hints.end() || overrides.tunables.contains(name) ||
        choices.empty() || !std::ranges::all_of(choices, is_integer))
      return true;
    const auto [least, most] = std::ranges::minmax(choices);
    return get<int64_t>(least) <= given->second && given->second <= get<int64_t>(most);
  });
}

}  // namespace

Kernel::Compiled Kernel::compile_untuned(const Request& request, const Key& key) const {
  const Options& options = *request.options;
  return compile_first_legal(
      request, options.listed.empty() ? std::vector{options.unlisted} : options.listed, key);
}

std::optional<Kernel::Compiled> Kernel::compile_if_legal(const Request& request, nb::handle config,
                                                         const Key& key) const {
  if (config.is_none()) return std::nullopt;
  try {
    Compiled made = recompile(request, UserConfig(config), key);
    check_legal(*made.variant->specialization);
    return made;
  } catch (const Error& error) {
    if (error.code() == Code::Internal) throw;
    return std::nullopt;
  }
}

Kernel::Compiled Kernel::compile_as_tuned(nb::handle self, const Request& request,
                                          const Key& key) const {
  const Options& options = *request.options;
  const Backend& backend = request.backend;
  const bool is_forced = options.forces_tuning && backend.can_be_timed();
  if (options.has_tuning_files && options.listed.empty() && !is_forced) {
    const nb::object filed = self.attr("_filed_config")(
        to_tuple(request.values), to_python(target_name(backend)), to_python(device_name(backend)));
    auto made = compile_if_legal(request, filed, key);
    if (made &&
        keeps_bounds(made->variant->specialization->plan(), UserConfig(filed), options.unlisted))
      return std::move(*made);
  }
  Compiled made = compile_untuned(request, key);
  bool is_due = is_forced || options.listed.size() > 1 ||
                (options.listed.empty() && options.effort != Effort::None);
  const bool may_be_stored = options.listed.empty() ? options.uses_stored_tunings : is_due;
  if (may_be_stored && !is_forced && cache_may_hold(Shelf::Tunings)) {
    const auto stored =
        find_tuning(made.variant->specialization->plan(), backend, context_of(options));
    auto tuned =
        compile_if_legal(request, stored ? config_under(options, stored->choice) : nb::none(), key);
    if (tuned && still_offers(tuned->variant->specialization->plan(), stored->choice)) {
      made = std::move(*tuned);
      is_due = options.listed.empty() && stored->effort < options.effort;
    }
  }
  made.variant->is_due_for_tuning = is_due && backend.can_be_timed();
  return made;
}

tuner::Trial Kernel::trial_under(nb::handle self, const Request& request, nb::handle config) const {
  const std::shared_ptr<Variant> variant = compile(request, {UserConfig(config), {}}).variant;
  Call call(function_, request.options->static_shapes, request.substitutes);
  read_arguments(request, call, nullptr);
  call.signature().add_backend(request.backend);
  if (!replay(variant->lookups, call)) throw changing_global();
  auto state = std::make_shared<TrialState>(std::move(call), Caller{self, variant->prefers_numpy});
  state->more = variant;
  return make_trial(variant->specialization, std::move(state));
}

nb::object Kernel::search(nb::handle self, const Request& request, const Call& call,
                          nb::handle tuner) const {
  const Options& options = *request.options;
  TuningJob job{tuner, call.device(), request.backend};
  job.to_config = [&](const Choice& choice) { return config_under(options, choice); };
  job.prepare = [&](const Choice& it) { return trial_under(self, request, job.to_config(it)); };
  for (int i = 0; i < std::ssize(options.listed); ++i) job.seeds.push_back({i});
  const bool goes_beyond = nb::cast<int>(tuner.attr("level")) != 0;
  if (goes_beyond || job.seeds.empty()) job.seeds.emplace_back();

  const tuner::Report report = run_tuner(job);
  // What is not among the user's configs must not stand in for them later.
  if (options.listed.empty() || !goes_beyond) {
    const Compiled untuned = compile_untuned(request, call.signature().key());
    store(tuning_key(untuned.variant->specialization->plan(), request.backend, context_of(options)),
          description_.text, job, report);
  }
  return report.best ? job.to_config(*report.best) : nb::none();
}

bool Kernel::tune(nb::handle self, nb::handle args, nb::handle tuner) {
  Call call = start_call();
  const Request request = read_request(self, args, {}, {}, call);
  if (call.device().kind == Device::Kind::Meta || !request.backend.can_be_timed()) return false;
  if (!may_tune_now(call.device())) {
    throw Error(Code::Config, "a kernel cannot be tuned while a CUDA graph is captured")
        .help("tune it before the capture");
  }
  search(self, request, call, tuner);
  return true;
}

void Kernel::tune_first_call(nb::handle self, const Request& request, const Call& call,
                             Variant& variant) {
  variant.is_due_for_tuning = false;  // Other threads go on with it meanwhile.
  try {
    const nb::object tuner = self.attr("_tuner_for_call")(to_tuple(request.values));
    const nb::object config = search(self, request, call, tuner);
    const std::optional<Compiled> made = compile_if_legal(request, config, call.signature().key());
    if (!made || request.options != options_) return;
    variants_.insert(made->key, made->variant);
    variants_.remove(made->key, &variant);
  } catch (...) {
    variant.is_due_for_tuning = true;
    throw;
  }
}

}  // namespace deuteron::python
