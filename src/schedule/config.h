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
};

}  // namespace deuteron
