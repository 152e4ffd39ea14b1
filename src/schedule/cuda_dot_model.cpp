#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <utility>

#include "schedule/cuda_models.h"
#include "support/math.h"

namespace deuteron {

using namespace ir;

namespace {

// An H100's SM, fitted to `deuteron bench` on the operators with dots.
constexpr double kCyclesPerUs = 1700;
constexpr double kTensorMacsPerCycle = 2048;
constexpr double kPlainMacsPerCycle = 48;
constexpr double kSharedBytesPerCycle = 128;
constexpr double kL2BytesPerCycle = 56;
constexpr double kLanesPerCycle = 128;
constexpr double kItemCycles = 1200;     // To fill and drain the pipeline.
constexpr double kIterationCycles = 60;  // For a warpgroup to start a dot.
constexpr double kRowStepCycles = 120;   // For the shuffles and rescaling of a reduction in a loop.
constexpr int64_t kSpareRegisters = 30;
constexpr int kPlainRegisters = 160;  // More, and too few blocks fit to hide the loads.
constexpr int kL2Group = 16;
constexpr int kMostSearchedAxes = 4;

enum Role { kBatch = 1, kRows = 2, kColumns = 4, kDepth = 8 };

std::map<const Axis*, int> roles_of(const Workload& workload) {
  std::map<const Axis*, int> roles;
  const std::function<void(const Axis*, int)> mark = [&](const Axis* axis, int role) {
    roles[axis] |= role;
    for (const Axis* factor : axis->factors)
      mark(factor, factor == axis->factors.back() ? role : kBatch);
  };
  for (const Workload::Step& step : workload.steps()) {
    if (step.op->kind != OpKind::Dot) continue;
    const std::vector<Axis*>& axes = step.op->result()->type.axes;
    if (axes.size() == 3) mark(axes[0], kBatch);
    mark(axes[axes.size() - 2], kRows);
    mark(axes.back(), kColumns);
    mark(step.op->operands[0]->type.axes.back(), kDepth);
  }
  return roles;
}

std::vector<int64_t> blocks_to_try(const Axis* axis, int role, bool tensor_cores) {
  std::vector<int64_t> sizes{1};
  if (role == 0) {
    sizes = {16};
  } else if ((role & kBatch) != 0) {
    sizes = {1};
  } else if (!tensor_cores) {
    sizes = role == kDepth ? std::vector<int64_t>{16} : std::vector<int64_t>{16, 64};
  } else if (role == kDepth) {
    sizes = {64};
  } else if ((role & kRows) != 0) {
    sizes = {64, 128, 192, 256};
  } else {
    sizes = {32, 64, 128, 256};
  }
  if (axis->observable) std::erase_if(sizes, [](int64_t size) { return !is_power_of_two(size); });
  for (int64_t& size : sizes) {
    size = std::max(std::min(size, Workload::most_block(axis)), next_power_of_two(axis->min_block));
  }
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
  return sizes;
}

/// The cycles of one item on one SM, by unit.
class Estimate {
 public:
  Estimate(const Workload& workload, const CudaSchedule& schedule) : schedule_(schedule) {
    for (const Workload::Step& step : workload.steps()) {
      const double runs = workload.runs(step);
      const Op* op = step.op;
      if (op->kind == OpKind::Dot) {
        add_dot(op, runs);
      } else if (op->kind == OpKind::Load) {
        const auto bytes = static_cast<double>(Workload::elements(op->result()->type) *
                                               size_bytes(op->result()->dtype()));
        l2_ += runs * bytes / kL2BytesPerCycle;
      } else if (op->regions.empty() && !op->operands.empty()) {
        const Value* tile = is_access(op->kind) ? op->operands.back() : op->operands[0];
        const double cycles = static_cast<double>(Workload::elements(tile->type)) *
                              Workload::cost(op) / kLanesPerCycle;
        const bool reduces = op->kind == OpKind::Reduce || op->kind == OpKind::LogSumExp;
        (step.loops.empty() ? exposed_ : vector_) +=
            runs * (cycles + (reduces ? kRowStepCycles : 0));
      }
    }
  }

  double cycles() const {
    // With more warpgroups, one's vector work hides better under another's dots.
    const int warpgroups = std::max(schedule_.threads / cuda::kWarpgroupThreads, 1);
    const double busy =
        std::max(matrix_, vector_) + std::min(matrix_, vector_) / (warpgroups * warpgroups);
    const int budget =
        schedule_.tensor_cores ? cuda::consumer_registers(warpgroups) : kPlainRegisters;
    const double spills =
        static_cast<double>(registers_ + kSpareRegisters) / static_cast<double>(budget);
    return (std::max(busy, l2_) + 0.1 * std::min(busy, l2_) + exposed_ + kItemCycles) *
           (spills > 1 ? 8 * spills : 1);
  }

 private:
  void add_dot(const Op* dot, double runs) {
    const Type& type = dot->result()->type;
    int64_t m = Workload::block(type.axes[type.rank() - 2]);
    int64_t n = Workload::block(type.axes.back());
    int64_t k = Workload::block(dot->operands[0]->type.axes.back());
    const int64_t batch = Workload::elements(type) / (m * n);
    if (!schedule_.tensor_cores || !cuda::has_wgmma_types(dot) || batch > 1) {
      // A thread's few loads from shared memory feed as many multiply-adds as it has slots.
      const double slots = std::max(static_cast<double>(batch * m * n) / schedule_.threads, 1.0);
      matrix_ += runs * (static_cast<double>(k) * schedule_.threads *
                             (slots + 2 * std::sqrt(slots)) / kPlainMacsPerCycle +
                         10 * kIterationCycles);
      registers_ += static_cast<int64_t>(slots) + (m + n) * k * batch / schedule_.threads;
      return;
    }
    m = round_up(m, int64_t{cuda::kWgmmaRows} * schedule_.threads / cuda::kWarpgroupThreads);
    n = round_up(n, cuda::kWgmmaDepth);
    k = round_up(k, cuda::kWgmmaDepth);
    const bool chained = std::exchange(has_dot_, true) && !dot->operands[0]->is(OpKind::Load);
    const auto shared_bytes =
        static_cast<double>(2 * k * ((chained ? 0 : m) + m / cuda::kWgmmaRows * n));
    matrix_ += runs * (std::max(static_cast<double>(m * n * k) / kTensorMacsPerCycle,
                                shared_bytes / kSharedBytesPerCycle) +
                       kIterationCycles * schedule_.threads / cuda::kWarpgroupThreads);
    registers_ += (m * n + (chained ? m * k / 2 : 0)) / schedule_.threads;
  }

  const CudaSchedule& schedule_;
  double matrix_ = 0;
  double vector_ = 0;
  double exposed_ = 0;
  double l2_ = 0;
  int64_t registers_ = 0;
  bool has_dot_ = false;
};

void add_schedules(const Workload& workload, const cuda::Target& target, bool tensor_cores,
                   std::vector<CudaSchedule>& schedules) {
  for (const int threads : tensor_cores ? std::vector{128, 256, 384} : std::vector{64, 256}) {
    CudaSchedule schedule{.blocks = workload.blocks(),
                          .threads = threads,
                          .tensor_cores = tensor_cores,
                          .persistent = tensor_cores,
                          .l2_group = kL2Group};
    // Uneven items are dealt out in pairs.
    const double share = workload.is_uneven() ? 2 : 1;
    const double waves = share * std::ceil(workload.items() / share / target.sm_count);
    schedule.estimate_us = waves * Estimate(workload, schedule).cycles() / kCyclesPerUs;
    schedules.push_back(schedule);
  }
}

}  // namespace

std::vector<CudaSchedule> dot_schedules(const Workload& workload, const cuda::Target& target) {
  auto roles = roles_of(workload);
  const std::vector<Axis*>& open = workload.open_axes();
  const bool wgmma_fits =
      target.capability == 90 && std::ranges::any_of(workload.steps(), [](const auto& step) {
        return step.op->kind == OpKind::Dot && cuda::has_wgmma_types(step.op);
      });
  std::vector<CudaSchedule> schedules;
  const std::function<void(size_t, bool)> search = [&](size_t next, bool tensor_cores) {
    if (next == open.size()) return add_schedules(workload, target, tensor_cores, schedules);
    Axis* axis = open[next];
    // An axis of the grid that no dot sees only counts items.
    const int role = roles[axis] == 0 && workload.is_parallel(axis) ? kBatch : roles[axis];
    std::vector<int64_t> sizes = blocks_to_try(axis, role, tensor_cores);
    const auto searched = std::count_if(
        open.begin(), open.begin() + static_cast<int64_t>(next),
        [&](const Axis* earlier) { return (roles[earlier] & (kRows | kColumns)) != 0; });
    if (searched >= kMostSearchedAxes) sizes.resize(1);
    for (const int64_t size : sizes) {
      axis->block = size;
      search(next + 1, tensor_cores);
    }
  };
  if (wgmma_fits) search(0, true);
  search(0, false);
  return schedules;
}

}  // namespace deuteron
