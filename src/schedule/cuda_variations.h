// Schedules as configs, for the tuner to try and to store.
#pragma once

#include <vector>

#include "schedule/cuda_schedule.h"

namespace deuteron {

/// The config under which `schedule` ranks first.
Config config_for(const ir::Kernel& kernel, const CudaSchedule& schedule);

/// `config`, which led to `schedule`, with one change each of those that the cost model cannot see
/// or judge.
std::vector<Config> variations_of(const CudaSchedule& schedule, const Config& config);

/// The best few of each kind of schedule that the cost models mostly list only when a hint asks.
std::vector<Config> unranked_kinds(const ir::Kernel& kernel, const cuda::Target& target,
                                   const Config& config);

}  // namespace deuteron
