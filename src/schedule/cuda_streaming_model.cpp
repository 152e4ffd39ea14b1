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
constexpr double kBlockExchangeUs = 0.15;
constexpr double kClusterExchangeUs = 0.6;
constexpr double kLaneOpsPerUs = 128 * 1700;  // Of an SM.
constexpr int64_t kSpareRegisters = 16;       // For addresses and temporaries.
constexpr int64_t kLineElements = 32;

bool is_reduction(const Op* op) {
  return op->kind == OpKind::Reduce || op->kind == OpKind::LogSumExp;
}

/// The sets of tiles that must be held across a reduction or a loop. Pointwise ops stream and
/// need no more, but the loads that follow are in flight together, and join the set.
std::vector<std::vector<const Value*>> held_sets(const Workload& workload) {
  std::map<const Value*, size_t> last_use;
  const auto& steps = workload.steps();
  for (size_t i = 0; i < steps.size(); ++i) {
    for_each_use(steps[i].op, [&](Value*& use) { last_use[use] = i; });
  }
  std::vector<std::vector<const Value*>> sets;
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

int64_t words(const Type& type) {
  return Workload::elements(type) * (size_bytes(type.dtype) > 4 ? 2 : 1);
}

/// What one item costs, whatever its threads.
struct Item {
  Item(const Workload& workload, const std::vector<std::vector<const Value*>>& held)
      : count(workload.items()), tile(workload.largest_tile()), held_words(tile) {
    for (const auto& set : held) {
      int64_t total = 0;
      for (const Value* value : set) total += words(value->type);
      held_words = std::max(held_words, total);
    }
    for (const Access access : accesses_under(workload.kernel().root)) {
      rank = std::max(rank, access.value()->type.rank());
    }
    for (const Workload::Step& step : workload.steps()) add(step, workload.runs(step));
  }

  void add(const Workload::Step& step, double runs) {
    Op* op = step.op;
    if (op->kind == OpKind::Load || op->kind == OpKind::Store) {
      const Type& type = Access{op}.value()->type;
      const int dim = contiguous_dim({op});
      // Memory moves in 64-byte pieces, whatever part of one is wanted.
      const int64_t run_bytes =
          size_bytes(type.dtype) * (dim < 0 ? 1 : Workload::block(type.axes[dim]));
      const double waste =
          type.rank() > 1 ? std::max(64.0 / static_cast<double>(run_bytes), 1.0) : 1.0;
      const auto size = static_cast<double>(Workload::elements(type) * size_bytes(type.dtype));
      const bool is_reused = type.rank() < rank;
      bytes += runs * size * waste * (is_reused ? 0.1 : 1);
      if (op->kind == OpKind::Load)
        load_rounds[step.loops.empty() ? nullptr : step.loops.back()] = runs;
    }
    if (is_reduction(op)) {
      // A plain reduction in a loop is mostly finished after it.
      exchanges += op->kind == OpKind::Reduce ? 1 : runs;
      exchanges_in_loop |= op->kind == OpKind::LogSumExp && runs > 1;
      rows = std::max(rows, Workload::elements(op->results[0]->type));
    }
    if (op->kind != OpKind::Broadcast && !op->operands.empty()) {
      const Type& type =
          op->results.empty() || is_reduction(op) ? op->operands[0]->type : op->results[0]->type;
      lane_ops += runs * static_cast<double>(Workload::elements(type)) *
                  (op->kind == OpKind::LogSumExp ? 8 : 1);
    }
  }

  double count;
  int64_t tile;
  int64_t held_words;
  int64_t rows = 1;
  int rank = 0;  // Of the largest accesses; smaller ones are taken to hit the caches.
  double bytes = 0;
  double lane_ops = 0;
  double exchanges = 0;
  bool exchanges_in_loop = false;
  std::map<const Op*, double> load_rounds;
};

void estimate(CudaSchedule& schedule, const Item& item, const cuda::Target& target) {
  const int64_t threads = schedule.threads;
  const int64_t all_threads = threads * schedule.cluster;
  const int64_t registers = round_up(ceil_div(item.held_words, all_threads) + kSpareRegisters, 8);
  const int64_t most_registers = std::min<int64_t>(255, 65536 / threads);
  const auto resident =
      std::clamp<int64_t>(65536 / (threads * registers), 1, std::min<int64_t>(32, 2048 / threads));
  // Below 64 registers a thread, the cap would cost more in spills than it gains.
  schedule.resident = static_cast<int>(std::clamp<int64_t>(1024 / threads, 1, resident));

  const double blocks = item.count * schedule.cluster;
  const double busiest_sm = std::ceil(blocks / target.sm_count);
  const double block_bytes = item.bytes / schedule.cluster;
  const double memory_us =
      std::max(blocks * block_bytes / kBytesPerUs, busiest_sm * block_bytes / kSmBytesPerUs);

  const bool stays_in_warp = threads <= 32 * item.rows && schedule.cluster == 1;
  const double exchange_us = schedule.cluster > 1 ? kClusterExchangeUs
                             : stays_in_warp      ? 0.05
                                                  : kBlockExchangeUs;
  const double compute_us = item.lane_ops / schedule.cluster / kLaneOpsPerUs;
  double block_us = kBlockStartUs + item.exchanges * exchange_us + block_bytes / kSmBytesPerUs +
                    compute_us * std::max(1.0, 256.0 / static_cast<double>(threads));
  for (const auto& [loop, rounds] : item.load_rounds) block_us += rounds * kLoadLatencyUs;
  const double latency_us = std::max(1.0, busiest_sm / static_cast<double>(resident)) * block_us;
  const double issue_us = blocks * (schedule.cluster == 1 ? kBlockIssueUs
      : kClusterIssueUs * std::max(0.75, static_cast<double>(threads) / 256));
  // The largest of the three limits sets the time, and the others tell as they come near it.
  const double busy_us = std::pow(std::pow(memory_us, 6) + std::pow(latency_us, 6) + std::pow(issue_us, 6), 1.0 / 6);
  // The last blocks leave memory half idle while they drain.
  const double drain_us = static_cast<double>(resident) * block_bytes / kSmBytesPerUs / 8;

  const double spills =
      std::max(1.0, static_cast<double>(registers) / static_cast<double>(most_registers));
  const double idle =
      std::max(1.0, static_cast<double>(all_threads) / static_cast<double>(item.tile));
  // Other things being equal, blocks of 256 threads and small clusters do best.
  const double habit = 1 + 0.003 * std::abs(std::log2(static_cast<double>(threads) / 256)) +
                       0.003 * std::log2(schedule.cluster) + 0.01 * std::log2(idle);
  schedule.estimate_us = (busy_us + drain_us) * habit *
                         (spills > 1 ? 3 * spills : 1);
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
    const Item item(workload, held);
    const bool may_cluster =
        target.capability == 90 && item.exchanges > 0 && !item.exchanges_in_loop;
    for (int cluster = 1; cluster <= (may_cluster ? 16 : 1); cluster *= 2) {
      for (int threads = 32; threads <= 1024; threads *= 2) {
        if (cluster > 1 && item.tile < int64_t{8} * threads * cluster) continue;
        estimate(schedules.emplace_back(
                     CudaSchedule{.blocks = blocks, .threads = threads, .cluster = cluster}),
                 item, target);
      }
    }
  }
  return schedules;
}

}  // namespace deuteron
