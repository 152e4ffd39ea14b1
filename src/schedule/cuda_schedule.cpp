#include "schedule/cuda_schedule.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "ir/rewrite.h"
#include "passes/effects.h"
#include "passes/tile_slice.h"
#include "passes/version_loops.h"
#include "schedule/configured_blocks.h"
#include "schedule/cuda_models.h"
#include "schedule/shared_loops.h"

namespace deuteron {

using namespace ir;

namespace {

// Slices up to this long always fit on chip, as far as their own length goes.
constexpr int64_t kLongSlice = 128;
// Rows of run-time length come in two classes, which stay on chip up to these lengths.
constexpr int64_t kShortRow = 2048;
constexpr int64_t kLongRow = 16384;
constexpr int64_t kManyRows = 4096;
// Lowering tries this many schedules for each way of tiling the slices.
constexpr size_t kMostKept = 24;
constexpr double kBetterKindTime = 0.9;
// A single trip spares a short sequence the latency of a second read, and a long one its misses of
// the L2 cache. In between, two loops that prefetch are a tenth faster.
constexpr int64_t kShortTrip = 256;
constexpr int64_t kLongTrip = 1024;
constexpr int kMostTripThreads = 512;  // A tile that needs more spills.

/// The places in `Kernel::axes` of the long slices, longest first.
std::vector<int> long_slices(const Kernel& kernel) {
  std::set<const Axis*> slices;
  walk(kernel.root, [&](const Op* op) {
    for (const Value* result : op->results)
      slices.insert(result->type.axes.begin(), result->type.axes.end());
  });
  walk(kernel.root, [&](const Op* op) {
    if (op->kind != OpKind::For && op->kind != OpKind::Parallel) return;
    for (const Range& range : ranges(op)) slices.erase(range.axis);
  });
  std::vector<int> places;
  for (int i = 0; i < std::ssize(kernel.axes); ++i) {
    if (slices.contains(kernel.axes[i]) && kernel.axes[i]->block > kLongSlice) places.push_back(i);
  }
  std::ranges::stable_sort(places, std::greater{}, [&](int i) { return kernel.axes[i]->block; });
  return places;
}

/// Sets what the hints may simply set, and counts those that the schedule goes against.
int follow_hints(CudaSchedule& schedule, const Config& config) {
  int misses = 0;
  for (const auto& [name, value] : config.hints) {
    const auto bounded = static_cast<int>(std::clamp<int64_t>(value, 1, 32));
    if (name == "threads") misses += value != schedule.threads ? 1 : 0;
    if (name == "cluster") misses += value != schedule.cluster ? 1 : 0;
    if (name == "tiled_slices") misses += value != std::ssize(schedule.tiled_slices) ? 1 : 0;
    if (name == "slice_block" && !schedule.blocks.empty())
      misses += value != schedule.blocks.back() ? 1 : 0;
    if (name == "prefetch") misses += value != schedule.prefetch ? 1 : 0;
    if (name == "early_start") schedule.early_start = value != 0;
    if (name == "evict_first") schedule.evict_first = value != 0;
    if (name == "tensor_cores") misses += (value != 0) != schedule.tensor_cores ? 1 : 0;
    if (name == "wgmma") misses += (value != 0) != schedule.wgmma ? 1 : 0;
    if (name == "producers") misses += (value != 0) != schedule.producers ? 1 : 0;
    if (name == "transposed") misses += (value != 0) != schedule.transposed ? 1 : 0;

    if (name == "resident" && schedule.tensor_cores) misses += value != schedule.resident ? 1 : 0;
    if (name == "resident" && !schedule.tensor_cores)
      schedule.resident = std::min(bounded, 2048 / schedule.threads);
    if (name == "max_stages") schedule.max_stages = bounded;
    if (name == "l2_group") schedule.l2_group = bounded;
    if (name == "tma") misses += std::exchange(schedule.tma, value != 0) != (value != 0) ? 1 : 0;
    if (name == "multicast") schedule.multicast = value != 0;
    if (name == "overlap") schedule.overlap = value != 0;
    if (name == "ping_pong") schedule.ping_pong = value != 0;
    if (name == "persistent" && schedule.tensor_cores && !schedule.flattened &&
        schedule.cluster == 1)
      schedule.persistent = value != 0;
  }
  return misses;
}

using Ranked = std::pair<int, CudaSchedule>;

void sort(std::vector<Ranked>& ranked) {
  std::ranges::stable_sort(ranked, {}, [](const Ranked& entry) {
    return std::pair(entry.first, entry.second.estimate_us);
  });
}

/// The best few. The best with neither a cluster nor tensor cores is always among them, since
/// lowering refuses that least often.
std::vector<Ranked> best_of_a_kind(const Kernel& tiled, const std::vector<int>& tiled_slices,
                                   const cuda::Target& target, const Config& config) {
  Kernel scratch = tiled.clone();
  const bool has_dots = !ops_of_kind(scratch.root, OpKind::Dot).empty();
  const Axis* trip =
      !has_dots && config.is_on("single_trip", false) ? axis_read_again(scratch) : nullptr;
  const Workload workload(
      scratch, trip != nullptr ? with_block(config, trip, Workload::most_block(trip)) : config,
      has_dots && config.is_on("flattened", true));
  const bool spins = may_spin(scratch);
  std::vector<Ranked> ranked;
  for (CudaSchedule& schedule :
       has_dots ? dot_schedules(workload, target, config.is_on("producers", true))
                : streaming_schedules(workload, target)) {
    if (trip != nullptr && schedule.prefetch > 0) continue;
    schedule.single_trip = trip != nullptr;
    schedule.tiled_slices = tiled_slices;
    const int misses = follow_hints(schedule, config);
    if (spins) schedule.persistent = false;
    ranked.emplace_back(misses, std::move(schedule));
  }
  sort(ranked);
  size_t plain = 0;
  size_t special = 0;
  std::erase_if(ranked, [&](const Ranked& entry) {
    return ++(entry.second.cluster > 1 || entry.second.tensor_cores ? special : plain) >
           kMostKept / 2;
  });
  return ranked;
}

/// Only where the program bounds the block and leaves it open is that the length of a sequence. The
/// sequences of a second tensor would not fit in registers beside those of the first.
bool suits_single_trip(const Kernel& kernel, const Config& config) {
  const Axis* trip = axis_read_again(kernel);
  if (trip == nullptr || !ops_of_kind(kernel.root, OpKind::Dot).empty()) return false;
  std::set<const Tensor*> tensors;
  for (Op* load : ops_of_kind(kernel.root, OpKind::Load)) {
    if (has_axis(load, trip)) tensors.insert(Access{load}.tensor());
  }
  const int64_t block = Workload::most_block(trip);
  const bool is_open = trip->max_block > 0 && with_block(config, trip, block) != config;
  return is_open && tensors.size() == 1 && (block <= kShortTrip || block == kLongTrip);
}

/// The hint for a kind of schedule that was measured to beat `usual` on such kernels, if any.
std::optional<std::pair<const char*, int>> better_kind(const Kernel& kernel, const Config& config,
                                                       const CudaSchedule& usual) {
  if (usual.is_brief) return {{"producers", 0}};
  if (suits_single_trip(kernel, config)) return {{"single_trip", 1}};
  return std::nullopt;
}

/// The estimates compare schedules of one kind. A better kind is put ahead as a whole.
std::vector<Ranked> best_for(const Kernel& tiled, const std::vector<int>& tiled_slices,
                             const cuda::Target& target, Config config) {
  std::vector<Ranked> ranked = best_of_a_kind(tiled, tiled_slices, target, config);
  const auto hint = ranked.empty() ? std::nullopt : better_kind(tiled, config, ranked[0].second);
  if (!hint || !config.hints.insert(*hint).second) return ranked;
  std::vector<Ranked> better = best_of_a_kind(tiled, tiled_slices, target, config);
  if (better[0].second.threads > kMostTripThreads) return ranked;
  const double scale =
      kBetterKindTime * ranked[0].second.estimate_us / better[0].second.estimate_us;
  for (Ranked& entry : better) entry.second.estimate_us *= scale;
  ranked.insert(ranked.end(), better.begin(), better.end());
  sort(ranked);
  return ranked;
}

/// Whether loops over a slice would have to load it more than once.
bool is_read_again(const Kernel& kernel, int slice) {
  Kernel tiled = kernel.clone();
  const Axis* axis = tile_slice(tiled, tiled.axes[slice]);
  const auto runs_over_it = [&](const Op* loop) { return ranges(loop)[0].axis == axis; };
  return axis != nullptr &&
         std::ranges::count_if(ops_of_kind(tiled.root, OpKind::For), runs_over_it) > 1;
}

/// Schedules that keep the one slice of run-time length on chip. They are made for the longest row
/// of its class and for many rows, since the call at hand says little about those to come.
std::vector<Ranked> versioned(const Kernel& kernel, const cuda::Target& target,
                              const Config& config) {
  std::vector<int> slices = long_slices(kernel);
  std::erase_if(slices, [&](int i) { return kernel.axes[i]->block < Axis::kUnbounded; });
  if (slices.size() != 1 || !ops_of_kind(kernel.root, OpKind::Dot).empty() ||
      !is_read_again(kernel, slices[0]))
    return {};
  Kernel bounded = kernel.clone();
  Axis* slice = bounded.axes[slices[0]];
  slice->block = slice->length->hint > kShortRow ? kLongRow : kShortRow;
  for (const Range& range : ranges(bounded.root)) {
    if (range.axis != nullptr) range.axis->size_hint = std::max(range.axis->size_hint, kManyRows);
  }
  std::vector<Ranked> ranked = best_for(bounded, {}, target, config);
  std::erase_if(ranked, [](const Ranked& entry) { return entry.second.cluster > 1; });
  for (auto& [misses, schedule] : ranked) {
    schedule.versioned_slice = slices[0];
    schedule.capacities = slice->block == kLongRow ? Ints{kLongRow / 4, kLongRow / 2, kLongRow}
                                                   : Ints{kShortRow / 16, kShortRow / 4, kShortRow};
    schedule.blocks[slices[0]] = Axis::kUnbounded;
  }
  return ranked;
}

}  // namespace

std::vector<CudaSchedule> rank_cuda_schedules(const Kernel& kernel, const cuda::Target& target,
                                              const Config& config) {
  std::vector<Ranked> ranked;
  Kernel tiled = kernel.clone();
  std::vector<int> tiled_slices;
  const auto add_best = [&] {
    for (Ranked& entry : best_for(tiled, tiled_slices, target, config))
      ranked.push_back(std::move(entry));
  };
  bool is_new = true;
  for (const int slice : long_slices(kernel)) {
    // Those without a bound come first, and no schedule can leave them.
    if (is_new && kernel.axes[slice]->block < Axis::kUnbounded) add_best();
    is_new = tile_slice(tiled, tiled.axes[slice]) != nullptr;
    if (is_new) tiled_slices.push_back(slice);
  }
  if (is_new) add_best();
  sort(ranked);
  // Their estimates are for other sizes, so they are not compared with the rest.
  const std::vector<Ranked> on_chip = versioned(kernel, target, config);
  ranked.insert(ranked.begin(), on_chip.begin(), on_chip.end());
  std::ranges::stable_sort(ranked, {}, &Ranked::first);
  std::vector<CudaSchedule> schedules;
  for (Ranked& entry : ranked) schedules.push_back(std::move(entry.second));
  return schedules;
}

}  // namespace deuteron
