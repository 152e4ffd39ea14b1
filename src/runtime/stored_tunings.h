// What the tuner has chosen, kept in the cache for later processes.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ir/plan.h"
#include "runtime/backend.h"
#include "schedule/config.h"

namespace deuteron {

/// One way to compile a kernel: a config of the caller's, and what is laid over it.
struct Choice {
  int listed = -1;                   // Which of the caller's configs; -1 is what holds without any.
  std::vector<int64_t> block_sizes;  // Those that the front end needs as constants; else 0.
  std::map<std::string, plan::Setting> tunables;
  Launches launches;

  bool operator==(const Choice&) const = default;
};

enum class Effort { None, Quick, Full };

struct StoredTuning {
  std::string kernel;
  std::string device;
  Effort effort = Effort::None;  // None: it is only the fastest of the caller's configs.
  Choice choice;
  double latency_us = 0;
  double untuned_us = 0;
};

/// `plan` is the untuned one. `context` is whatever else gives a `Choice` its meaning, such as the
/// caller's configs.
std::string tuning_key(const plan::Plan& plan, const Backend& backend, std::string_view context);

void store_tuning(const std::string& key, const StoredTuning& tuning);
std::optional<StoredTuning> load_tuning(const std::string& key);

/// By `tuning_key`, which it works out only if the cache has tunings at all.
std::optional<StoredTuning> find_tuning(const plan::Plan& plan, const Backend& backend,
                                        std::string_view context);

}  // namespace deuteron
