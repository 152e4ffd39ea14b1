#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "ir/rewrite.h"
#include "passes/access_facts.h"
#include "schedule/cuda_models.h"
#include "support/math.h"

namespace deuteron {

using namespace ir;

namespace {

// An H100, fitted to `deuteron bench` on the memory-bound operators.
constexpr double kBytesPerUs = 3.0e6;
constexpr double kSmBytesPerUs = 6.0e4;
constexpr double kBlockStartUs = 0.5;
constexpr double kBlockIssueUs = 0.001;    // The whole GPU starts blocks no faster than this,
constexpr double kClusterIssueUs = 0.005;  // or than this, for 256 threads, in clusters.
constexpr double kLoadLatencyUs = 0.7;
constexpr double kWarpExchangeUs = 0.05;
constexpr double kBlockExchangeUs = 0.15;
constexpr double kClusterExchangeUs = 0.6;
constexpr double kLaneOpsPerUs = 80 * 1700;  // Of an SM.
constexpr double kThreadOps = 30;            // For a thread to find its work,
constexpr double kExchangeOps = 60;          // and to take part in a reduction.
constexpr int64_t kSpareRegisters = 16;      // For addresses and temporaries.
constexpr double kBurstBytes = 64;  // Memory moves this much, whatever part of it is wanted.
constexpr int64_t kLineElements = 32;

using HeldSets = std::vector<std::vector<const Value*>>;

bool is_reduction(const Op* op) {
  return op->kind == OpKind::Reduce || op->kind == OpKind::LogSumExp ||
         cuda::is_butterfly(op->kind);
}

/// The sets of tiles that must be held across a reduction or a loop. Pointwise ops stream and
/// need no more, but the loads that follow are in flight together, and join the set.
HeldSets held_sets(const Workload& workload) {
  std::map<const Value*, size_t> last_use;
  const auto& steps = workload.steps();
  for (size_t i = 0; i < steps.size(); ++i) {
    for_each_use(steps[i].op, [&](Value*& use) { last_use[use] = i; });
  }
  HeldSets sets;
  std::vector<const Value*> live;
  for (size_t i = 0; i < steps.size(); ++i) {
    const Op* op = steps[i].op;
    std::erase_if(live, [&](const Value* value) { return last_use[value] <= i; });
    for (const Value* result : op->results) {
      if (op->kind != OpKind::Broadcast && op->kind != OpKind::Iota) live.push_back(result);
    }
    if (is_reduction(op) || op->kind == OpKind::For) {
      sets.push_back(live);
      std::erase_if(sets.back(), [&](const Value* value) { return !last_use.contains(value); });
    } else if (op->kind == OpKind::Load && !sets.empty()) {
      sets.back().push_back(op->result());
    }
  }
  return sets;
}

/// What one item costs, whatever its threads.
struct Item {
  explicit Item(const Workload& workload) : count(workload.items()), tile(workload.largest_tile()) {
    for (const Access access : accesses_under(workload.kernel().root)) {
      rank = std::max(rank, access.value()->type.rank());
    }
    for (const Workload::Step& step : workload.steps()) {
      if (is_access(step.op->kind)) add_access(step, workload.runs(step));
      add_arithmetic(step.op, workload.runs(step));
    }
  }

  void add_access(const Workload::Step& step, double runs) {
    const Access access{step.op};
    const Type& type = access.value()->type;
    const int dim = contiguous_dim(access);
    const int64_t run = dim < 0 ? 1 : Workload::block(type.axes[dim]);
    const double waste = kBurstBytes / static_cast<double>(run * size_bytes(type.dtype));
    const auto size = static_cast<double>(Workload::elements(type) * size_bytes(type.dtype));
    if (type.rank() == rank) bytes += runs * size * std::max(rank > 1 ? waste : 1, 1.0);
    if (type.rank() == rank && dim >= 0)
      vector = std::max(vector, 1.0 * cuda::kVectorBytes / size_bytes(type.dtype));
    if (!access.writes()) load_rounds[step.loops.empty() ? nullptr : step.loops.back()] = runs;
  }

  void add_arithmetic(const Op* op, double runs) {
    if (op->kind == OpKind::Broadcast || op->operands.empty()) return;
    const bool reduces = is_reduction(op);
    const Value* worked = reduces               ? op->operands[0]
                          : op->results.empty() ? op->operands.back()
                                                : op->results[0];
    lane_ops += runs * static_cast<double>(Workload::elements(worked->type)) * Workload::cost(op);
    if (!reduces) return;
    // A plain reduction in a loop is mostly finished after it.
    exchanges += op->kind == OpKind::Reduce ? 1 : runs;
    needs_one_block |= (op->kind == OpKind::LogSumExp && runs > 1) || cuda::is_butterfly(op->kind);
    rows = std::max(rows, Workload::elements(worked->type) /
                              Workload::block(worked->type.axes[op->get("dim")]));
  }

  double count;
  int64_t tile;
  int64_t rows = 1;
  int rank = 0;       // Of the largest accesses; the others are taken to hit the caches.
  double vector = 1;  // A thread holds a multiple of this many elements.
  double bytes = 0;
  double lane_ops = 0;
  double exchanges = 0;
  bool needs_one_block = false;
  std::map<const Op*, double> load_rounds;
};

/// Warps that work on different rows each hold their own copy of a tile that lacks the rows.
int64_t registers_for(const HeldSets& held, const Item& item, const CudaSchedule& schedule) {
  int64_t most = ceil_div(item.tile, int64_t{schedule.threads} * schedule.cluster);
  for (const auto& set : held) {
    int64_t total = 0;
    for (const Value* value : set) {
      const int64_t elements = Workload::elements(value->type);
      const int64_t holders =
          std::max<int64_t>(schedule.threads / (item.tile / elements), 32) * schedule.cluster;
      total += elements / holders * (size_bytes(value->dtype()) > 4 ? 2 : 1);
    }
    most = std::max(most, total);
  }
  return round_up(most + kSpareRegisters, 8);
}

/// From its start to its end, with memory to itself.
double block_us(const Item& item, const CudaSchedule& schedule) {
  const bool stays_in_warp = schedule.threads <= 32 * item.rows;
  const double exchange_us = schedule.cluster > 1 ? kClusterExchangeUs
                             : stays_in_warp      ? kWarpExchangeUs
                                                  : kBlockExchangeUs;
  const double compute_us = item.lane_ops / kLaneOpsPerUs * std::max(1.0, 256.0 / schedule.threads);
  double total = kBlockStartUs + item.exchanges * exchange_us +
                 (item.bytes / kSmBytesPerUs + compute_us) / schedule.cluster;
  for (const auto& [loop, rounds] : item.load_rounds) total += rounds * kLoadLatencyUs;
  return total;
}

void estimate(CudaSchedule& schedule, const Item& item, int64_t registers,
              const cuda::Target& target) {
  const int threads = schedule.threads;
  // The cap leaves room, since a spill costs far more than a resident block gains.
  const int64_t cap = std::max<int64_t>(registers + kSpareRegisters, 64);
  schedule.resident =
      static_cast<int>(std::max<int64_t>(cuda::kRegistersPerSm / (threads * cap), 1));

  // The compiler uses up a cap above 64, and stays well under that one.
  const auto resident = static_cast<int>(
      cap > 64
          ? schedule.resident
          : std::min<int64_t>({cuda::kRegistersPerSm / (threads * registers), 2048 / threads, 32}));

  const double blocks = item.count * schedule.cluster;
  const double busiest_sm = std::ceil(blocks / target.sm_count);
  const double stream_us = item.bytes / schedule.cluster / kSmBytesPerUs;
  const double memory_us = std::max(item.count * item.bytes / kBytesPerUs, busiest_sm * stream_us);
  const double latency_us = std::max(1.0, busiest_sm / resident) * block_us(item, schedule);
  const double issue_us =
      blocks *
      (schedule.cluster == 1 ? kBlockIssueUs : kClusterIssueUs * std::max(0.75, threads / 256.0));
  const double thread_ops = threads * (kThreadOps + kExchangeOps * item.exchanges);
  const double slots = static_cast<double>(item.tile) / (threads * schedule.cluster);
  const double padding = std::ceil(slots / item.vector) * item.vector / slots;
  const double compute_us =
      busiest_sm * (padding * item.lane_ops / schedule.cluster + thread_ops) / kLaneOpsPerUs;
  // The tightest limit sets the time, and the others tell as they come near it.
  const double busy_us = std::pow(std::pow(memory_us, 6) + std::pow(latency_us, 6) +
                                      std::pow(issue_us, 6) + std::pow(compute_us, 6),
                                  1.0 / 6);
  const double drain_us = std::min<double>(resident, busiest_sm) * stream_us / 8;

  const double spills = static_cast<double>(registers) /
                        std::min(cuda::kMostThreadRegisters, cuda::kRegistersPerSm / threads);
  // Other things being equal, these do best: 256 threads, small clusters, and 32 elements a thread
  // where threads must combine their results, else 8.
  const double excess = std::log2(slots / (item.exchanges > 0 ? 32 : 8));
  const double habit = 1 + 0.003 * std::abs(std::log2(threads / 256.0)) +
                       0.006 * std::pow(item.exchanges, 2) * std::log2(schedule.cluster) +
                       0.025 * excess * excess + 0.1 * (padding - 1);
  schedule.estimate_us = (busy_us + drain_us) * habit * (spills > 1 ? 3 * spills : 1);
}

/// Doubles blocks, in order, while the largest tile stays within `budget` elements.
void grow(const Workload& workload, const std::vector<Axis*>& order, int64_t budget,
          int64_t most_block) {
  for (Axis* axis : order) {
    while (axis->block < std::min(Workload::most_block(axis), most_block)) {
      const int64_t before = workload.largest_tile();
      axis->block *= 2;
      if (workload.largest_tile() <= std::max(budget, before)) continue;
      axis->block /= 2;
      break;
    }
  }
}

/// For each tile size, the blocks that favour contiguous axes and those that favour long loops.
std::set<std::vector<int64_t>> block_choices(const Workload& workload) {
  auto votes = contiguity_votes(workload.kernel());
  std::vector<Axis*> by_contiguity(workload.open_axes().rbegin(), workload.open_axes().rend());
  std::ranges::stable_sort(by_contiguity, std::greater{},
                           [&](const Axis* axis) { return votes[axis]; });
  std::vector<Axis*> contiguous = by_contiguity;
  std::erase_if(contiguous, [&](const Axis* axis) { return votes[axis] == 0; });
  std::vector<Axis*> loops_first = by_contiguity;
  std::stable_partition(loops_first.begin(), loops_first.end(),
                        [&](const Axis* axis) { return !workload.is_parallel(axis); });

  std::set<std::vector<int64_t>> choices;
  for (const auto* order : {&by_contiguity, &loops_first}) {
    for (Axis* axis : *order) axis->block = next_power_of_two(axis->min_block);
    for (int64_t budget = 256; budget <= 131072; budget *= 2) {
      grow(workload, contiguous, budget, kLineElements);
      grow(workload, *order, budget, INT64_MAX);
      choices.insert(workload.blocks());
    }
  }
  return choices;
}

}  // namespace

std::vector<CudaSchedule> streaming_schedules(const Workload& workload,
                                              const cuda::Target& target) {
  const auto held = held_sets(workload);
  std::vector<CudaSchedule> schedules;
  for (const std::vector<int64_t>& blocks : block_choices(workload)) {
    for (size_t i = 0; i < blocks.size(); ++i) workload.kernel().axes[i]->block = blocks[i];
    const Item item(workload);
    // Where there are many rows, smaller tiles do more simply what a cluster would.
    const bool may_cluster = target.capability == 90 && item.exchanges > 0 &&
                             !item.needs_one_block &&
                             (item.rows == 1 || item.count < target.sm_count);
    for (int cluster = 1; cluster <= (may_cluster ? 16 : 1); cluster *= 2) {
      for (int threads = 32; threads <= 1024; threads *= 2) {
        if (cluster > 1 && item.tile < int64_t{8} * threads * cluster) continue;
        CudaSchedule schedule{.blocks = blocks, .threads = threads, .cluster = cluster};
        estimate(schedule, item, registers_for(held, item, schedule), target);
        schedules.push_back(schedule);
      }
    }
  }
  return schedules;
}

}  // namespace deuteron
