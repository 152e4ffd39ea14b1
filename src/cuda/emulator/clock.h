// Vector clocks, which say whether a barrier orders two accesses, whatever order they ran in here.
//
// An *agent* touches shared memory and counts its own time: a warp, the TMA stores of a warp, or
// the `wgmma`s of a warpgroup. A clock holds, for each agent, the last moment known to be over.
// Arriving at a barrier merges the warp's clock into the barrier's, and waiting merges it back.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "support/text.h"

namespace deuteron::cuda::emulator {

/// Times count from 1, so that every clock has passed the default moment.
struct Moment {
  uint32_t time = 0;
  uint16_t agent = 0;
};

/// Numbers the agents of a cluster, given a warp's number in the cluster.
struct Agents {
  enum Kind { Warp, Stores, Products, Kinds };

  int warps_per_block = 0;

  static uint16_t of(Kind kind, int warp) { return static_cast<uint16_t>(warp * Kinds + kind); }

  std::string describe(uint16_t agent) const {
    static constexpr const char* kOwners[] = {"", "a TMA store of ",
                                              "a wgmma of the warpgroup that starts at "};
    const int warp = agent / Kinds;
    return fmt("{}warp {} (block rank {})", kOwners[agent % Kinds], warp % warps_per_block,
               warp / warps_per_block);
  }
};

class Clock {
 public:
  bool has_passed(Moment moment) const { return moment.time <= time_of(moment.agent); }
  uint32_t time_of(uint16_t agent) const { return agent < times_.size() ? times_[agent] : 0; }

  void pass(Moment moment) {
    reach(moment.agent + 1);
    times_[moment.agent] = std::max(times_[moment.agent], moment.time);
  }

  void merge(const Clock& other) {
    reach(other.times_.size());
    for (size_t i = 0; i < other.times_.size(); ++i)
      times_[i] = std::max(times_[i], other.times_[i]);
  }

 private:
  void reach(size_t agents) { times_.resize(std::max(times_.size(), agents)); }

  std::vector<uint32_t> times_;
};

}  // namespace deuteron::cuda::emulator
