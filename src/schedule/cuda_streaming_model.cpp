#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "ir/rewrite.h"
#include "passes/access_facts.h"
#include "schedule/cuda_models.h"
#include "schedule/loop_loads.h"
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
constexpr int kUsualRegisters = 64;
constexpr double kBurstBytes = 64;     // Memory moves this much, whatever part of it is wanted.
constexpr int64_t kWriteBytes = 1024;  // With nothing to read, each halving of a run costs this:
constexpr double kShortWriteCost = 0.06;
constexpr double kShortRunCost = 0.005;  // Else it settles ties, unless there is a reduction.
constexpr int64_t kLineElements = 32;
constexpr double kRepeatedClusterCost = 0.05;  // For each doubling, where a loop exchanges.
constexpr double kLongestHeldRow = 16 * 32768;
constexpr int kMostPrefetch = 4;
constexpr double kShallowPrefetchCost = 0.04;
constexpr int64_t kSpareSharedBytes = 4096;  // For exchanges.

using HeldSets = std::vector<std::vector<const Value*>>;

bool is_reduction(const Op* op) {
  return op->kind == OpKind::Reduce || op->kind == OpKind::LogSumExp ||
         cuda::is_butterfly(op->kind);
}

int64_t words_of(const Value* value) { return size_bytes(value->dtype()) > 4 ? 2 : 1; }

/// The tiles that a loop's body uses and does not make. A broadcast stands for its source.
std::set<const Value*> taken_from_outside(Op* loop) {
  std::set<const Value*> taken;
  for (Op* op : Loop{loop}.body().ops) {
    for_each_use(op, [&](const Value* use) {
      while (use->is(OpKind::Broadcast)) use = use->def->operands[0];
      if (!use->is_scalar()) taken.insert(use);
    });
  }
  walk(loop, [&](const Op* op) {
    for (const Value* result : op->results) taken.erase(result);
  });
  return taken;
}

/// Whether a step reduces along its loop, so that it can mostly be finished after that.
bool is_deferred(const Workload::Step& step) {
  if (step.op->kind != OpKind::Reduce) return false;
  const Axis* axis = step.op->operands[0]->type.axes[step.op->get("dim")];
  return std::ranges::any_of(step.loops,
                             [&](const Op* loop) { return ranges(loop)[0].axis == axis; });
}

/// The sets of tiles that must be held across a reduction or a loop. Pointwise ops stream and
/// need no more, but the loads that follow are in flight together, and join the set.
HeldSets held_sets(const Workload& workload) {
  std::map<const Value*, size_t> last_use;
  std::map<const Op*, std::set<const Value*>> taken;
  const auto& steps = workload.steps();
  for (size_t i = 0; i < steps.size(); ++i) {
    for_each_use(steps[i].op, [&](Value*& use) { last_use[use] = i; });
    // What a loop takes from outside lasts as long as the loop.
    for (Op* loop : steps[i].loops) {
      for (const Value* value : taken[loop]) last_use[value] = i + 1;
    }
    if (steps[i].op->kind == OpKind::For) taken[steps[i].op] = taken_from_outside(steps[i].op);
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

/// The registers of all threads that a butterfly needs beside those of its operands. Its lanes are
/// padded to a power of two, and each holds its partner's value and, in a scan, a total too. A sort
/// has a tag for each key. The factors are from the reports of ptxas.
int64_t butterfly_registers(const Op* op) {
  const Type& type = op->operands[0]->type;
  const int64_t lanes = Workload::block(type.axes[op->get("dim")]);
  const int64_t copies = op->kind == OpKind::Sort ? 7 : op->kind == OpKind::Scan ? 3 : 2;
  int64_t words = 0;
  for (const Value* tile : op->operands) words += words_of(tile);
  return words * (Workload::elements(type) / lanes) * (copies * next_power_of_two(lanes) - lanes);
}

/// What one item costs, whatever its threads.
struct Item {
  Item(const Workload& workload, const std::set<const Op*>& predictable)
      : count(workload.items()), tile(workload.largest_tile()) {
    for (const Access access : accesses_under(workload.kernel().root)) {
      rank = std::max(rank, access.value()->type.rank());
    }
    for (const Workload::Step& step : workload.steps()) {
      if (is_access(step.op->kind)) add_access(step, workload.runs(step));
      add_arithmetic(step, workload.runs(step));
      if (predictable.contains(step.op)) fetches[step.loops.back()].push_back(step.op->result());
    }
    if (repeated_rows > 0) rows = repeated_rows;
    if (only_writes) bytes *= 1 + kShortWriteCost * shortness;
    if (!only_writes && exchanges == 0) bytes *= 1 + kShortRunCost * shortness;
  }

  /// Other loops have blocks enough to hide each other's loads.
  bool gains_by_prefetch() const {
    return !fetches.empty() && (repeated_rows > 0 || fetches.size() > 1);
  }

  /// Where there are many rows, smaller tiles do more simply what a cluster would. An online
  /// softmax exchanges in each iteration, so it gets one only for rows that none could hold.
  bool may_cluster(const cuda::Target& target) const {
    const bool has_butterflies = passing_registers > 0;  // They cannot cross blocks.
    if (target.capability != 90 || exchanges == 0 || has_butterflies) return false;
    const bool are_few = count < target.sm_count;
    return online_length > 0 ? are_few && online_length > kLongestHeldRow : are_few || rows == 1;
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
    if (type.rank() == rank) {
      only_writes &= access.writes();
      const int64_t wanted = dim < 0 ? 1
                                     : std::min(Workload::most_block(type.axes[dim]),
                                                kWriteBytes / size_bytes(type.dtype));
      shortness =
          std::max(shortness, std::log2(static_cast<double>(wanted) / static_cast<double>(run)));
    }
    if (!access.writes()) load_rounds[step.loops.empty() ? nullptr : step.loops.back()] = runs;
  }

  void add_arithmetic(const Workload::Step& step, double runs) {
    const Op* op = step.op;
    if (op->kind == OpKind::Broadcast || op->operands.empty()) return;
    const bool reduces = is_reduction(op);
    const Value* worked = reduces               ? op->operands[0]
                          : op->results.empty() ? op->operands.back()
                                                : op->results[0];
    lane_ops += runs * static_cast<double>(Workload::elements(worked->type)) * Workload::cost(op);
    if (!reduces) return;
    const int64_t lanes = Workload::block(worked->type.axes[op->get("dim")]);
    const bool repeats = op->kind == OpKind::Reduce && !step.loops.empty() && !is_deferred(step);
    exchanges += is_deferred(step) ? 1 : runs;
    if (step.loops.empty()) ++lone_exchanges;
    if (op->kind == OpKind::LogSumExp && runs > 1)
      online_length = std::max(online_length, runs * static_cast<double>(lanes));
    if (cuda::is_butterfly(op->kind))
      passing_registers = std::max(passing_registers, butterfly_registers(op));
    int64_t& most = repeats ? repeated_rows : rows;
    most = std::max(most, Workload::elements(worked->type) / lanes);
  }

  double count;
  int64_t tile;
  int64_t rows = 1;
  int64_t repeated_rows = 0;  // Of the reductions that each iteration of a loop must finish.
  int rank = 0;               // Of the largest accesses; the others are taken to hit the caches.
  double vector = 1;          // A thread holds a multiple of this many elements.
  double bytes = 0;
  double lane_ops = 0;
  double exchanges = 0;
  double lone_exchanges = 0;      // Outside loops.
  int64_t passing_registers = 0;  // The most `butterfly_registers`.
  double online_length = 0;       // Of the longest row whose log-sum-exp a loop takes.
  bool only_writes = true;
  double shortness = 0;  // How often the shortest run could double on its way to `kWriteBytes`.
  std::map<const Op*, double> load_rounds;
  std::map<const Op*, std::vector<const Value*>> fetches;  // The `predictable_loads` of each loop.
};

/// Warps that work on different rows each hold their own copy of a tile that lacks the rows.
int64_t slots_of(const Value* value, const Item& item, const CudaSchedule& schedule) {
  const int64_t elements = Workload::elements(value->type);
  return elements /
         (std::max<int64_t>(schedule.threads / (item.tile / elements), 32) * schedule.cluster);
}

/// The shared memory of a block that one iteration's fetches fill.
int64_t stage_bytes(const Item& item, const CudaSchedule& schedule) {
  int64_t most = 0;
  for (const auto& [loop, tiles] : item.fetches) {
    int64_t bytes = 0;
    for (const Value* tile : tiles) {
      const int64_t slots = std::max<int64_t>(slots_of(tile, item, schedule), 1);
      bytes += round_up(slots * size_bytes(tile->dtype()), cuda::kVectorBytes);
    }
    most = std::max(most, bytes);
  }
  return most * schedule.threads;
}

int64_t registers_for(const HeldSets& held, const Item& item, const CudaSchedule& schedule) {
  int64_t most = ceil_div(item.tile, int64_t{schedule.threads} * schedule.cluster);
  for (const auto& set : held) {
    int64_t total = 0;
    for (const Value* value : set) total += slots_of(value, item, schedule) * words_of(value);
    most = std::max(most, total);
  }
  return round_up(most + item.passing_registers / schedule.threads + kSpareRegisters, 8);
}

/// From its start to its end, with memory to itself.
double block_us(const Item& item, const CudaSchedule& schedule) {
  const bool stays_in_warp = schedule.threads <= 32 * item.rows;
  const double exchange_us = schedule.cluster > 1 ? kClusterExchangeUs
                             : stays_in_warp      ? kWarpExchangeUs
                                                  : kBlockExchangeUs;
  const double compute_us = item.lane_ops / kLaneOpsPerUs * std::max(1.0, 256.0 / schedule.threads);
  const double work_us = item.exchanges * exchange_us + compute_us / schedule.cluster;
  double load_us = item.bytes / kSmBytesPerUs / schedule.cluster;
  for (const auto& [loop, rounds] : item.load_rounds) {
    const int depth = item.fetches.contains(loop) ? std::max(schedule.prefetch, 1) : 1;
    load_us += std::ceil(rounds / depth) * kLoadLatencyUs;
  }
  return kBlockStartUs +
         (schedule.prefetch > 0 ? std::max(load_us, kLoadLatencyUs + work_us) : load_us + work_us);
}

/// Two iterations ahead do best. With them, fewer blocks keep memory busy, so that a second loop
/// still finds the tiles of the first in the L2 cache.
double prefetch_cost(const Item& item, const CudaSchedule& schedule) {
  if (schedule.prefetch == 0) return item.fetches.size() > 1 ? kShallowPrefetchCost : 0;
  return schedule.prefetch == 1 ? kShallowPrefetchCost : 0.002 * schedule.prefetch;
}

/// Few warps hide the steps of a reduction badly. Measured on softmax and the norms: up to 6% in a
/// block of one warp, and up to 19% with 64 elements a thread in a cluster.
double few_warps_cost(const Item& item, const CudaSchedule& schedule, double slots) {
  const auto doublings = [](double ratio) { return std::max(std::log2(ratio), 0.0); };
  if (item.exchanges == 0) return 0;
  return 0.02 * doublings(128.0 / schedule.threads) + 0.2 * doublings(slots / 64) +
         (schedule.cluster > 1 ? 0.05 * doublings(slots / 32) : 0);
}

void estimate(CudaSchedule& schedule, const Item& item, int64_t registers,
              const cuda::Target& target) {
  const int threads = schedule.threads;
  // The cap leaves room, since a spill costs far more than a resident block gains.
  const int64_t cap = std::max<int64_t>(registers + kSpareRegisters, kUsualRegisters);
  schedule.resident =
      static_cast<int>(std::max<int64_t>(cuda::kRegistersPerSm / (threads * cap), 1));

  // The compiler uses up a cap above 64, and stays well under that one.
  auto resident = static_cast<int>(
      cap > kUsualRegisters
          ? schedule.resident
          : std::min<int64_t>({cuda::kRegistersPerSm / (threads * registers), 2048 / threads, 32}));
  if (schedule.prefetch > 0) {
    const int64_t bytes = schedule.prefetch * stage_bytes(item, schedule);
    resident =
        std::clamp(static_cast<int>((target.smem_bytes - kSpareSharedBytes) / bytes), 1, resident);
    schedule.resident = std::min(schedule.resident, resident);
  }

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
  const double clusters = 0.006 * std::pow(std::max(item.lone_exchanges, 1.0), 2) +
                          (item.exchanges > item.lone_exchanges ? kRepeatedClusterCost : 0);
  const double habit = 1 + 0.003 * std::abs(std::log2(threads / 256.0)) +
                       clusters * std::log2(schedule.cluster) + prefetch_cost(item, schedule) +
                       0.025 * excess * excess + 0.1 * (padding - 1) +
                       few_warps_cost(item, schedule, slots);
  schedule.estimate_us = (busy_us + drain_us) * habit * (spills > 1 ? 3 * spills : 1);
}

/// Vectors that all rows share can be loaded piece by piece. If the other tiles then leave room, a
/// tighter cap that runs all blocks in one wave gains 12% on a layer norm of 4096 x 1024.
void fit_one_wave(CudaSchedule& schedule, const HeldSets& whole_tiles, const Item& item,
                  const cuda::Target& target) {
  const int resident = cuda::kRegistersPerSm / (schedule.threads * kUsualRegisters);
  if (schedule.cluster == 1 && item.load_rounds.size() == 1 && item.load_rounds.contains(nullptr) &&
      item.count > target.sm_count * schedule.resident &&
      item.count <= target.sm_count * resident &&
      registers_for(whole_tiles, item, schedule) + kSpareRegisters <= kUsualRegisters) {
    schedule.resident = resident;
  }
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
  std::set<const Op*> predictable;
  for (Op* loop : ops_of_kind(workload.kernel().root, OpKind::For)) {
    for (const Op* load : predictable_loads(workload.kernel(), loop)) predictable.insert(load);
  }
  std::vector<CudaSchedule> schedules;
  for (const std::vector<int64_t>& blocks : block_choices(workload)) {
    for (size_t i = 0; i < blocks.size(); ++i) workload.kernel().axes[i]->block = blocks[i];
    const Item item(workload, predictable);
    HeldSets whole_tiles = held;
    for (auto& set : whole_tiles) {
      std::erase_if(set, [&](const Value* tile) {
        return tile->is(OpKind::Load) && Workload::elements(tile->type) < item.tile;
      });
    }
    for (int cluster = 1; cluster <= (item.may_cluster(target) ? 16 : 1); cluster *= 2) {
      for (int threads = 32; threads <= 1024; threads *= 2) {
        if (cluster > 1 && item.tile < int64_t{8} * threads * cluster) continue;
        CudaSchedule schedule{.blocks = blocks, .threads = threads, .cluster = cluster};
        const int64_t registers = registers_for(held, item, schedule);
        const int64_t stages = !item.gains_by_prefetch() ? 0
                                                         : (target.smem_bytes - kSpareSharedBytes) /
                                                               stage_bytes(item, schedule);
        for (; schedule.prefetch <= std::min<int64_t>(stages, kMostPrefetch); ++schedule.prefetch) {
          estimate(schedule, item, registers, target);
          fit_one_wave(schedule, whole_tiles, item, target);
          schedules.push_back(schedule);
        }
      }
    }
  }
  return schedules;
}

}  // namespace deuteron
