#include "schedule/cuda_variations.h"

#include <algorithm>
#include <utility>

namespace deuteron {
namespace {

constexpr int64_t kEachOfAKind = 4;

}  // namespace

Config config_for(const ir::Kernel& kernel, const CudaSchedule& schedule) {
  Config config{.hints = {{"threads", schedule.threads}, {"cluster", schedule.cluster}}};
  for (size_t i = 0; i < kernel.axes.size(); ++i) {
    const int tunable = kernel.axes[i]->tunable;
    if (tunable < 0) continue;
    config.block_sizes.resize(std::max<size_t>(config.block_sizes.size(), tunable + 1));
    config.block_sizes[tunable] = schedule.blocks[i];
  }
  config.hints["tiled_slices"] = std::ssize(schedule.tiled_slices);
  if (!schedule.tiled_slices.empty()) config.hints["slice_block"] = schedule.blocks.back();
  if (schedule.tensor_cores) {
    config.hints.insert({{"tensor_cores", 1},
                         {"wgmma", schedule.wgmma},
                         {"transposed", schedule.transposed},
                         {"producers", schedule.producers},
                         {"resident", schedule.resident}});
  } else {
    config.hints.insert({{"prefetch", schedule.prefetch}, {"single_trip", schedule.single_trip}});
  }
  return config;
}

std::vector<Config> variations_of(const CudaSchedule& schedule, const Config& config) {
  std::vector<Config> configs;
  const auto vary = [&](const char* hint, int64_t value) {
    configs.emplace_back(config).hints[hint] = value;
  };
  if (schedule.tensor_cores) {
    vary("persistent", !schedule.persistent);
    vary("multicast", !schedule.multicast);
    vary("ping_pong", !schedule.ping_pong);
    vary("overlap", !schedule.overlap);
    for (const int rows : {1, 4, 8, 32}) vary("l2_group", rows);
    for (const int stages : {2, 3, 4, 8}) vary("max_stages", stages);
    // A block that has one item and one stage leaves room for another beside it.
    vary("max_stages", 1);
    configs.back().hints["persistent"] = 0;
    if (schedule.flattened) vary("flattened", 0);
  } else {
    vary("resident", schedule.resident * 2);
    vary("resident", (schedule.resident + 1) / 2);
    vary("resident", schedule.resident + 1);
    vary("threads", schedule.threads * 2);
    vary("threads", schedule.threads / 2);
    vary("prefetch", schedule.prefetch + 1);
    vary("prefetch", std::max(schedule.prefetch - 1, 0));
  }
  vary("evict_first", !schedule.evict_first);
  vary("cluster", schedule.cluster * 2);
  vary("cluster", (schedule.cluster + 1) / 2);
  return configs;
}

std::vector<Config> unranked_kinds(const ir::Kernel& kernel, const cuda::Target& target,
                                   const Config& config) {
  std::vector<Config> configs;
  for (const auto& [hint, value] : {std::pair("producers", 0), std::pair("single_trip", 1)}) {
    Config hinted = config;
    if (!hinted.hints.emplace(hint, value).second) continue;
    const auto most = std::ssize(configs) + kEachOfAKind;
    for (const CudaSchedule& schedule : rank_cuda_schedules(kernel, target, hinted)) {
      Config found = config_for(kernel, schedule);
      if (found.is_on(hint, value == 0) == (value != 0) && std::ssize(configs) < most)
        configs.push_back(std::move(found));
    }
  }
  return configs;
}

}  // namespace deuteron
