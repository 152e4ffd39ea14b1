// The `fields` below are the format of the shelf `tunings-1`. To change them, add a new shelf and
// keep reading this one.
#include "runtime/stored_tunings.h"

#include "ir/printer.h"
#include "runtime/cache.h"
#include "support/wire.h"

namespace deuteron {

static void fields(auto& visit, Config& config) { visit(config.block_sizes, config.hints); }

static void fields(auto& visit, Choice& choice) {
  visit(choice.listed, choice.block_sizes, choice.tunables, choice.launches);
}

static void fields(auto& visit, StoredTuning& tuning) {
  visit(tuning.kernel, tuning.device, tuning.effort, tuning.choice, tuning.latency_us,
        tuning.untuned_us);
}

std::string tuning_key(const plan::Plan& plan, const Backend& backend, std::string_view context) {
  const std::string kernels =
      join(plan.kernels, "\n", [](const ir::Kernel& kernel) { return ir::print(kernel); });
  return cache_key({kernels, device_name(backend), target_name(backend),
                    to_text(processor_count(backend)), context});
}

void store_tuning(const std::string& key, const StoredTuning& tuning) {
  cache_store(key, wire::encode(tuning), Shelf::Tunings);
}

std::optional<StoredTuning> load_tuning(const std::string& key) {
  const std::optional<std::string> bytes = cache_load(key, Shelf::Tunings);
  return bytes ? std::optional(wire::decode<StoredTuning>(*bytes)) : std::nullopt;
}

std::optional<StoredTuning> find_tuning(const plan::Plan& plan, const Backend& backend,
                                        std::string_view context) {
  if (!backend.can_be_timed() || !cache_may_hold(Shelf::Tunings)) return std::nullopt;
  return load_tuning(tuning_key(plan, backend, context));
}

}  // namespace deuteron
