// What a user, or the tuner, asks of a schedule.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace deuteron {

struct Config {
  /// Binding, indexed by `Axis::tunable`. The cost model picks the entries that are 0 or missing.
  std::vector<int64_t> block_sizes;

  /// Never an error: a back end follows the hints that it knows, where they are legal.
  std::map<std::string, int64_t> hints;

  bool is_on(const std::string& hint, bool otherwise) const {
    const auto found = hints.find(hint);
    return found == hints.end() ? otherwise : found->second != 0;
  }

  bool operator==(const Config&) const = default;
};

/// Advice for each of a plan's kernels, which fills in what the plan's own config leaves open. An
/// entry under which its kernel does not compile is ignored, as is a list of another length.
using Launches = std::vector<Config>;

}  // namespace deuteron
