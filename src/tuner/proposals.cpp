#include "tuner/proposals.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "schedule/cuda_variations.h"
#include "schedule/workload.h"

namespace deuteron::tuner {
namespace {

constexpr double kLeastShare = 0.02;  // Of the time. A gain in less would be lost in the noise.

double estimate_of(const cpu::Program& program) { return program.estimate_us; }
double estimate_of(const cuda::Program& program) { return program.schedule.estimate_us; }

/// The power of two that is `steps` above or below.
int64_t stepped(int64_t size, int steps) {
  const auto bits = static_cast<uint64_t>(size);
  return static_cast<int64_t>(steps > 0 ? std::bit_floor(bits) << steps
                                        : std::bit_ceil(bits) >> -steps);
}

/// Halves and doubles the blocks, alone and in opposite pairs, and leaves the rest to the model.
std::vector<Config> other_blocks(const ir::Kernel& kernel, const std::vector<int64_t>& sizes) {
  std::vector<const ir::Axis*> axes;
  for (const ir::Axis* axis : kernel.axes) {
    if (axis->tunable >= 0 && axis->tunable < std::ssize(sizes) && sizes[axis->tunable] > 0)
      axes.push_back(axis);
  }
  std::vector<Config> configs;
  const auto add = [&](std::initializer_list<std::pair<const ir::Axis*, int>> moves) {
    Config config{sizes};
    for (const auto& [axis, steps] : moves) {
      int64_t& size = config.block_sizes[axis->tunable];
      size = stepped(size, steps);
      if (size < axis->min_block || (steps > 0 && size > Workload::most_block(axis))) return;
    }
    configs.push_back(std::move(config));
  };
  for (const ir::Axis* axis : axes) {
    for (const int steps : {1, -1, 2, -2}) add({{axis, steps}});
    for (const ir::Axis* other : axes) {
      if (other != axis) add({{axis, 1}, {other, -1}});
    }
  }
  return configs;
}

std::vector<Config> schedules_for(Specialization& code, size_t index, const Config& advice) {
  const ir::Kernel& kernel = code.optimized()[index];
  const GeneratedKernel& generated = *code.generated()[index];
  std::vector<Config> configs;
  const auto append = [&](const std::vector<Config>& more) {
    configs.insert(configs.end(), more.begin(), more.end());
  };
  const NativeProgram program = generated.program();
  if (const auto* for_gpu = std::get_if<cuda::Program>(&program)) {
    Config current = config_for(kernel, for_gpu->schedule);
    current.hints.insert(advice.hints.begin(), advice.hints.end());
    append(variations_of(for_gpu->schedule, current));
    const Specialization::Options& options = code.options();
    append(cuda::likely_configs(kernel, cuda_target(options.backend, options.reserved_sms),
                                options.config));
  }
  append(other_blocks(kernel, generated.block_sizes()));
  return configs;
}

/// The first kernel that has a registered block size picks it for all, so all are told.
Launches with_advice(const plan::Plan& plan, Launches launches, size_t index,
                     const Config& advice) {
  launches[index] = advice;
  for (size_t i = 0; i < launches.size(); ++i) {
    for (const ir::Axis* axis : plan.kernels[i].axes) {
      const int k = axis->tunable;
      if (k < 0 || k >= std::ssize(advice.block_sizes) || plan.tunables[k].slot < 0 ||
          advice.block_sizes[k] == 0)
        continue;
      std::vector<int64_t>& sizes = launches[i].block_sizes;
      sizes.resize(std::max<size_t>(sizes.size(), k + 1));
      sizes[k] = advice.block_sizes[k];
    }
  }
  return launches;
}

void propose_plans(const plan::Plan& plan, const Choice& choice, std::vector<Proposal>& proposals) {
  const auto changed = [&]() -> Choice& { return proposals.emplace_back(Proposal{choice}).choice; };
  for (const auto& [name, values] : plan.tunable_choices) {
    for (const plan::Setting& value : values) changed().tunables[name] = value;
  }
  for (size_t i = 0; i < plan.tunables.size(); ++i) {
    for (const int64_t size : plan.tunables[i].other_constants) {
      std::vector<int64_t>& sizes = changed().block_sizes;
      sizes.resize(plan.tunables.size());
      sizes[i] = size;
    }
  }
}

}  // namespace

std::vector<double> estimates_us(Specialization& code) {
  std::vector<double> estimates;
  for (const auto& kernel : code.generated())
    estimates.push_back(
        std::visit([](const auto& it) { return estimate_of(it); }, kernel->program()));
  return estimates;
}

bool spills(Specialization& code, int kernel) {
  const NativeProgram program = code.generated()[kernel]->program();
  const auto* for_gpu = std::get_if<cuda::Program>(&program);
  return for_gpu != nullptr && for_gpu->local_bytes > 0;
}

std::vector<Proposal> propose(Specialization& code, const Choice& choice) {
  std::vector<Proposal> proposals;
  propose_plans(code.plan(), choice, proposals);
  const std::vector<double> estimates = estimates_us(code);
  const double total_us = std::accumulate(estimates.begin(), estimates.end(), 0.0);
  Launches launches = code.options().launches;
  if (launches.size() != estimates.size()) launches.assign(estimates.size(), {});
  for (size_t i = 0; i < estimates.size(); ++i) {
    if (estimates[i] < kLeastShare * total_us) continue;
    for (const Config& advice : schedules_for(code, i, launches[i])) {
      proposals.push_back({choice, static_cast<int>(i)});
      proposals.back().choice.launches = with_advice(code.plan(), launches, i, advice);
    }
  }
  return proposals;
}

}  // namespace deuteron::tuner
