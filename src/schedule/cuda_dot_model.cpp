#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <utility>

#include "schedule/cuda_models.h"
#include "schedule/dot_chains.h"
#include "schedule/shared_loops.h"
#include "support/math.h"

namespace deuteron {

using namespace ir;

namespace {

// An H100's SM, fitted to `deuteron bench` on the operators with dots.
constexpr double kCyclesPerUs = 1700;
constexpr double kTensorMacsPerCycle = 2048;  // Of 16-bit operands.
constexpr double kMmaMacsPerCycle = 1300;
constexpr double kPlainMacsPerCycle = 48;
constexpr double kSharedBytesPerCycle = 128;
constexpr double kSharedDrag = 0.1;  // The share of those cycles that tells even below the limit.
constexpr double kL2BytesPerCycle = 56;
constexpr double kLanesPerCycle = 128;
constexpr double kItemCycles = 1200;     // To fill and drain the pipeline.
constexpr double kIterationCycles = 60;  // For a warpgroup to start a dot.
constexpr double kRowStepCycles = 120;   // For the shuffles and rescaling of a reduction in a loop.
constexpr double kStagingCycles = 300;   // For the barriers round an operand that threads write.
constexpr double kHandoverCycles = 2000;
constexpr double kHandoverBytesPerCycle = 24;
constexpr int64_t kSpareRegisters = 30;
constexpr int kPlainRegisters = 160;  // More, and too few blocks fit to hide the loads.
constexpr int kL2Group = 16;
constexpr int kMostSearchedAxes = 4;
constexpr int kMostSplits = 8;
constexpr double kFewIterations = 2;
constexpr int kMostSmallThreads = 512;  // On an SM, of blocks without producers.
constexpr double kMostSplitBlocks = 600;
constexpr double kLeastPairedWaves = 3;  // Over fewer, multicast gains nothing.
// A product that runs longer than this slows the clock, the more so the more it fetches.
constexpr double kThrottledUs = 200;
constexpr double kThrottling = 1.1;
// Without producers a block stalls as one, at each barrier; a second block fills those gaps,
// unless its accumulator is so large that the tiles must shrink.
constexpr double kUnstalled = 0.85;
// Measured where a dot takes 8-bit scores of 256 columns from the one before it.
constexpr double kWideByteScores = 1.1;
constexpr int64_t kBytesInFlight = 128 << 10;
// Where a persistent block converts weights for few rows, deeper rings cost up to 8%.
constexpr int kStreamingStages = 3;
constexpr int64_t kFewRows = 16;

enum Role { kBatch = 1, kRows = 2, kColumns = 4, kDepth = 8 };

/// What the dots make of an axis.
struct Use {
  int roles = 0;
  int64_t scale = 1;  // The lanes of a dot's dimension for each of its own, if it is a factor.
  int64_t depth = 1;  // The lanes in 128 bytes of the operands.
  bool is_converted = false;
};

void mark(std::map<const Axis*, Use>& uses, const std::vector<Axis*>& open, const Axis* axis,
          Use use) {
  Use& known = uses[axis];
  known = {known.roles | use.roles, use.scale, std::max(known.depth, use.depth),
           known.is_converted || use.is_converted};
  // The last open factor carries the size.
  const auto is_open = [&](const Axis* factor) { return std::ranges::count(open, factor) > 0; };
  const auto last = std::find_if(axis->factors.rbegin(), axis->factors.rend(), is_open);
  for (const Axis* factor : axis->factors)
    use.scale *= is_open(factor) ? 1 : Workload::block(factor);
  for (const Axis* factor : axis->factors) {
    if (is_open(factor)) mark(uses, open, factor, factor == *last ? use : Use{kBatch});
  }
}

std::vector<const Op*> dots_of(const Workload& workload) {
  std::vector<const Op*> dots;
  for (const Workload::Step& step : workload.steps()) {
    if (step.op->kind == OpKind::Dot) dots.push_back(step.op);
  }
  return dots;
}

std::map<const Axis*, Use> uses_of(const Workload& workload, bool transposed) {
  std::map<const Axis*, Use> uses;
  const std::vector<Axis*>& open = workload.open_axes();
  for (const Op* dot : dots_of(workload)) {
    const std::vector<Axis*>& axes = dot->result()->type.axes;
    const Type& a = dot->operands[0]->type;
    if (axes.size() == 3) mark(uses, open, axes[0], {kBatch});
    mark(uses, open, axes[axes.size() - 2], {transposed ? kColumns : kRows});
    mark(uses, open, axes.back(), {transposed ? kRows : kColumns});
    const bool is_converted =
        !cuda::DotSource(dot, 0).is_direct() || !cuda::DotSource(dot, 1).is_direct();
    mark(uses, open, a.axes.back(), {kDepth, 1, 128 / size_bytes(a.dtype), is_converted});
  }
  return uses;
}

std::vector<int64_t> blocks_to_try(const Axis* axis, const Use& use, const CudaSchedule& kind) {
  std::vector<int64_t> sizes;
  if (use.roles == 0) {
    sizes = {16};
  } else if ((use.roles & kBatch) != 0) {
    sizes = {1};
  } else if (!kind.tensor_cores) {
    sizes = use.roles == kDepth ? Ints{16} : Ints{16, 64};
  } else if (use.roles == kDepth) {
    sizes = use.is_converted ? Ints{use.depth, 2 * use.depth, 4 * use.depth, 8 * use.depth}
                             : Ints{use.depth};
  } else if ((use.roles & kRows) != 0) {
    sizes = {64, 128, 192, 256};
  } else {
    sizes = kind.transposed ? Ints{16, 32, 64, 128, 256} : Ints{32, 64, 128, 256};
  }
  if (axis->observable || use.scale > 1)
    std::erase_if(sizes, [](int64_t size) { return !is_power_of_two(size); });
  // An axis of one lane would vanish, and its dot with it.
  const int64_t most = std::max<int64_t>(Workload::most_block(axis), kind.tensor_cores ? 8 : 1);
  for (int64_t& size : sizes) {
    if (use.scale > 1) size = next_power_of_two(ceil_div(size, use.scale));
    size = std::max(std::min(size, most), next_power_of_two(axis->min_block));
  }
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
  return sizes;
}

/// Whether there are two, and the second takes the first's result on its left.
bool is_chained_pair(const std::vector<const Op*>& dots) {
  return dots.size() == 2 && dots[1]->operands[0]->type.axes == dots[0]->result()->type.axes;
}

const Axis* rows_of(const Op* dot) { return dot->result()->type.axes.rbegin()[1]; }

/// A matrix comes in rows of 128 bytes, however few of them are wanted.
int64_t fetched_bytes(const Value* loaded) {
  const int64_t bytes = Workload::elements(loaded->type) * size_bytes(loaded->dtype());
  const int dim = loaded->type.rank() == 2 ? contiguous_dim({loaded->def}) : -1;
  if (dim < 0) return bytes;
  const int64_t row_bytes = Workload::block(loaded->type.axes[dim]) * size_bytes(loaded->dtype());
  return bytes / row_bytes * round_up(row_bytes, 128);
}

/// The cycles of one item on one SM, by unit.
class Estimate {
 public:
  /// `split` is the loop that a cluster shares.
  Estimate(const Workload& workload, const CudaSchedule& schedule, const Op* split, bool is_hopper)
      : kernel_(workload.kernel()), schedule_(schedule), is_hopper_(is_hopper) {
    for (const Workload::Step& step : workload.steps()) {
      double runs = workload.runs(step);
      const bool is_split = schedule.cluster > 1 && !step.loops.empty() && step.loops[0] == split;
      if (is_split) runs = std::ceil(runs / schedule.cluster);
      add(step.op, runs, step.loops.empty() ? nullptr : step.loops.back());
    }
    for (int parts = 1; parts < schedule.cluster; parts *= 2) {
      fixed_bytes_ += 4 * sums_ * schedule.threads;
      exposed_ += kHandoverCycles +
                  4.0 * static_cast<double>(sums_ * schedule.threads) / kHandoverBytesPerCycle;
    }
  }

  /// For as many items as blocks share the SM.
  double cycles(int sharers) const {
    // With more warpgroups, one's vector work hides better under another's dots.
    const int own = std::max(schedule_.warpgroups(), 1);
    const int warpgroups = own * sharers;
    // Narrow weights are converted two at a time.
    const double vector = padding_ * (converts_ || stages_ ? vector_ / 2 : vector_);
    const double busy = std::max(matrix_, vector) +
                        std::min(matrix_, vector) / (stages_ ? 1 : warpgroups * warpgroups);
    const double stalls = converts_ ? vector / warpgroups : 0;
    const double first_fill = converts_ ? static_cast<double>(stage_bytes()) / kL2BytesPerCycle : 0;
    const double spills = static_cast<double>(std::max(registers_, largest_) + kSpareRegisters) /
                          std::min(register_budget(), cuda::kMostThreadRegisters);
    return (sharers * (std::max(busy + stalls, l2_) + 0.1 * std::min(busy, l2_)) + exposed_ +
            kItemCycles + 3 * first_fill) *
           (spills > 1 ? 8 * spills : 1);
  }

  /// The shared memory that the rings need for each iteration of a loop, and what else needs.
  int64_t stage_bytes() const {
    int64_t most = 1;
    for (const auto& [loop, bytes] : stage_bytes_) most = std::max(most, bytes);
    return most;
  }

  /// Of the loop with the most.
  double iterations() const { return iterations_; }

  int64_t sums() const { return sums_; }
  int64_t fixed_bytes() const { return fixed_bytes_; }

  /// Whether the threads make an operand in registers, from what a ring holds.
  bool converts() const { return converts_; }

  bool is_bound_by_l2() const { return l2_ > 0.9 * matrix_ && !has_chain_ && !converts_; }

  /// Whether the threads leave a loop's sums to the tensor cores until it ends.
  bool is_plain_sum() const { return !has_chain_ && !adds_apart_; }

  /// Whether one dot feeds another, so that each has a ring of its own.
  bool has_chain() const { return has_chain_; }
  bool has_long_chain() const { return has_long_chain_; }

 private:
  int register_budget() const {
    if (!schedule_.tensor_cores) return kPlainRegisters;
    if (!schedule_.tma)
      return cuda::starting_registers(schedule_.warpgroups() - 1, schedule_.resident);
    // The compiler holds converted operands within the registers that threads start with.
    return !is_hopper_ || (converts_ && schedule_.resident > 1) ? schedule_.first_registers()
                                                                : schedule_.tile_registers();
  }

  void add(const Op* op, double runs, const Op* loop) {
    if (op->kind == OpKind::Dot) {
      // Loops in different branches, or that follow each other, use the same registers.
      if (std::exchange(last_loop_, loop) != loop && loop != nullptr) {
        largest_ = std::max(largest_, std::exchange(registers_, 0));
        sums_ = 0;
        passing_ = {};
      }
      const Region& region = loop != nullptr ? loop->regions[0] : kernel_.body();
      if (schedule_.tensor_cores && !schedule_.transposed && cuda::is_long_chain(region) &&
          is_half(op->operands[0]->dtype()) && op->result()->type.rank() == 2) {
        add_link(op, runs, region);
      } else {
        add_dot(op, runs);
      }
    } else if (op->kind == OpKind::Load) {
      const int64_t bytes = fetched_bytes(op->result());
      l2_ += runs * static_cast<double>(bytes) / kL2BytesPerCycle;
      if (loop != nullptr) stage_bytes_[loop] += bytes;
      // Beside several other blocks, even one tile can cost a stage.
      if (loop == nullptr && !schedule_.producers) fixed_bytes_ += bytes;
      iterations_ = std::max(iterations_, runs);
    } else if (op->regions.empty() && !op->operands.empty() &&
               op->operands[0]->dtype() != DType::Bool) {
      const Value* tile = is_access(op->kind) ? op->operands.back() : op->operands[0];
      const double cycles =
          static_cast<double>(Workload::elements(tile->type)) * Workload::cost(op) / kLanesPerCycle;
      if (op->kind > OpKind::Reshape ||
          (is_pointwise(op->kind) && tile->type.rank() > 2 && is_float(tile->dtype()))) {
        largest_ = std::max(largest_, Workload::elements(tile->type) / schedule_.threads);
      }
      const bool reduces = op->kind == OpKind::Reduce || op->kind == OpKind::LogSumExp;
      (loop != nullptr ? vector_ : exposed_) += runs * (cycles + (reduces ? kRowStepCycles : 0));
    }
  }

  void add_dot(const Op* dot, double runs) {
    const Type& type = dot->result()->type;
    int64_t m = Workload::block(type.axes[type.rank() - 2]);
    int64_t n = Workload::block(type.axes.back());
    const int64_t k = Workload::block(dot->operands[0]->type.axes.back());
    const int64_t batch = Workload::elements(type) / (m * n);
    if (schedule_.tensor_cores && cuda::has_wgmma_types(dot) && batch == 1) {
      if (schedule_.transposed) std::swap(m, n);
      const int64_t wanted = round_up(m, cuda::kWgmmaRows);
      m = round_up(m, int64_t{cuda::kWgmmaRows} * schedule_.threads / cuda::kWarpgroupThreads);
      padding_ = std::max(padding_, static_cast<double>(m) / static_cast<double>(wanted));
      return add_wgmma(dot, runs, m, round_up(n, 8), round_up(k, 16));
    }
    // A thread's few loads from shared memory feed as many multiply-adds as it has slots.
    const double slots = std::max(static_cast<double>(batch * m * n) / schedule_.threads, 1.0);
    matrix_ += runs * (static_cast<double>(k) * schedule_.threads * (slots + 2 * std::sqrt(slots)) /
                           kPlainMacsPerCycle +
                       10 * kIterationCycles);
    registers_ += static_cast<int64_t>(slots) + (m + n) * k * batch / schedule_.threads;
  }

  /// A dot of a long chain. The results of its first dots are gone by the time that the later ones
  /// hold their operands and results.
  void add_link(const Op* dot, double runs, const Region& region) {
    using cuda::DotOrigin;
    std::vector<const Op*> dots(region.ops.begin(), region.ops.end());
    std::erase_if(dots, [](const Op* op) { return op->kind != OpKind::Dot; });
    const std::vector<Axis*>& axes = dot->result()->type.axes;
    const int64_t groups = schedule_.warpgroups();
    const auto splits = [&](const Op* other) {
      return schedule_.wgmma &&
             cuda::splits_columns(other, dots, Workload::block(rows_of(other)), schedule_.threads);
    };
    const auto lanes = [&](const Axis* axis) {
      int64_t unit = 16;
      for (const Op* other : dots) {
        if (rows_of(other) == axis)
          unit = std::max(unit, cuda::kWgmmaRows * (splits(other) ? 1 : groups));
      }
      return round_up(Workload::block(axis), unit);
    };
    const bool is_split = splits(dot);
    const int64_t m = lanes(rows_of(dot));
    const int64_t n = lanes(axes.back());
    const int64_t k = lanes(dot->operands[0]->type.axes.back());
    const DotOrigin origin = cuda::dot_origin(dot->operands[0]);
    const bool in_registers = origin == DotOrigin::Straight && !is_split;

    const int64_t left_reads = in_registers ? 0 : is_split ? groups : 1;
    const int64_t right_reads =
        schedule_.wgmma ? m / cuda::kWgmmaRows : schedule_.threads / cuda::kWarpThreads;
    const double shared =
        static_cast<double>(2 * k * (left_reads * m + right_reads * n)) / kSharedBytesPerCycle;
    const double macs =
        static_cast<double>(m * n * k) / (schedule_.wgmma ? kTensorMacsPerCycle : kMmaMacsPerCycle);
    matrix_ += runs * (std::max(macs, shared) + kSharedDrag * shared +
                       kIterationCycles * static_cast<double>(groups));
    // It is written in turn to two buffers, or else it is there for the whole loop.
    if (!in_registers) fixed_bytes_ += (origin == DotOrigin::None ? 2 : 4) * m * k;
    if (!in_registers && origin != DotOrigin::None) exposed_ += runs * kStagingCycles;
    const int64_t sums = m * n / schedule_.threads;
    const int64_t before = std::max(passing_[0], passing_[1]);
    const bool is_carried = dot->operands[2]->owner != nullptr;
    passing_[origin == DotOrigin::None ? 0 : 1] +=
        (is_carried ? 0 : sums) + (in_registers ? m * k / 2 / schedule_.threads : 0);
    registers_ += (is_carried ? sums : 0) + std::max(passing_[0], passing_[1]) - before;
    has_long_chain_ = has_chain_ = has_dot_ = true;
  }

  void add_wgmma(const Op* dot, double runs, int64_t m, int64_t n, int64_t k) {
    const int left = schedule_.transposed ? 1 : 0;
    const DType dtype = dot->operands[0]->dtype();
    const bool is_widened = is_fp8(dtype) && !schedule_.wgmma;
    const int64_t depth_bytes = k * (is_widened ? 2 : size_bytes(dtype));
    const bool is_chained =
        std::exchange(has_dot_, true) && !cuda::DotSource(dot, 0).value->is(OpKind::Load);
    // Where a loop runs over k, both operands change with it.
    const Axis* depth = dot->operands[0]->type.axes.back();
    const bool steps_in_k =
        depth->size_hint > 0 || !depth->factors.empty() || dot->operands[2]->owner != nullptr;
    const auto is_computed = [&](int i) {
      return (is_widened || !cuda::DotSource(dot, i).is_direct()) && steps_in_k;
    };
    const bool in_registers = is_chained || is_computed(left);
    has_chain_ |= is_chained;
    converts_ |= in_registers && !is_chained;

    const int64_t readers =
        schedule_.wgmma ? m / cuda::kWgmmaRows : schedule_.threads / cuda::kWarpThreads;
    const auto shared_bytes =
        static_cast<double>(depth_bytes * ((is_chained ? 0 : m) + readers * n));
    const int64_t least = schedule_.wgmma ? 32 : 8;  // Fewer columns take as long.
    const int64_t starts = is_chained ? m / cuda::kWgmmaRows : schedule_.warpgroups();
    const auto macs = static_cast<double>(m * std::max(n, least) * depth_bytes) / 2;
    matrix_ += runs * (std::max(macs / (schedule_.wgmma ? kTensorMacsPerCycle : kMmaMacsPerCycle),
                                shared_bytes / kSharedBytesPerCycle) +
                       kSharedDrag * shared_bytes / kSharedBytesPerCycle +
                       kIterationCycles * static_cast<double>(starts));
    if (is_computed(1 - left)) {
      stages_ = true;
      exposed_ += runs * (kStagingCycles + 3.0 * static_cast<double>(n * k) / kLanesPerCycle);
      fixed_bytes_ += n * depth_bytes;
      registers_ += n * depth_bytes / 4 / schedule_.threads;
    }

    const int64_t sums = m * n / schedule_.threads;
    const Value* acc = dot->operands[2];
    const bool is_scaled = acc->is(OpKind::Broadcast) && steps_in_k && runs > 1 && !is_chained;
    const int64_t copies =
        is_scaled || (cuda::is_promoted(kernel_, dot) && !acc->is(OpKind::Broadcast)) ? 2 : 1;

    adds_apart_ |= copies > 1;
    sums_ += sums;
    registers_ += copies * sums + (in_registers ? m * depth_bytes / 4 / schedule_.threads : 0);
  }

  const Kernel& kernel_;
  const CudaSchedule& schedule_;
  bool is_hopper_;
  double matrix_ = 0;
  double vector_ = 0;
  double padding_ = 1;  // Warpgroups that have no rows do the vector work all the same.
  double exposed_ = 0;
  double l2_ = 0;
  double iterations_ = 1;
  int64_t registers_ = 0;
  int64_t largest_ = 0;  // Slots of any other tile that is held whole.
  int64_t sums_ = 0;
  std::array<int64_t, 2> passing_{};  // Registers of a long chain's first dots, and of the later.
  std::map<const Op*, int64_t> stage_bytes_;
  int64_t fixed_bytes_ = 0;
  bool has_chain_ = false;
  bool has_long_chain_ = false;
  const Op* last_loop_ = nullptr;
  bool has_dot_ = false;
  bool adds_apart_ = false;
  bool converts_ = false;  // A left operand, in registers.
  bool stages_ = false;    // A right one, between barriers.
};

class Search {
 public:
  Search(const Workload& workload, const cuda::Target& target)
      : workload_(workload),
        target_(target),
        split_(workload.is_flattened() ? nullptr : splittable_loop(workload.kernel())),
        is_pair_(is_chained_pair(dots_of(workload))) {}

  std::vector<CudaSchedule> run(bool wants_producers) {
    const std::vector<const Op*> dots = dots_of(workload_);
    const bool flattened = workload_.is_flattened();
    const auto has_loaded_left = [](const Op* dot) { return cuda::DotSource(dot, 0).is_direct(); };
    // Without TMA, producers take a third of the registers, which a dot that feeds another needs.
    const bool has_producers =
        target_.is_hopper() || !is_pair_ || !is_half(dots[0]->operands[0]->dtype());
    for (const bool wgmma : {true, false}) {
      if ((wgmma && !target_.is_hopper()) || std::ranges::none_of(dots, cuda::has_wgmma_types))
        continue;
      const CudaSchedule kind{.tensor_cores = true,
                              .wgmma = wgmma,
                              .producers = wants_producers || !wgmma,
                              .flattened = flattened};
      CudaSchedule straight = kind;
      straight.tma = has_producers;
      search(straight);
      CudaSchedule transposed = kind;
      transposed.transposed = true;
      if (std::ranges::all_of(dots, has_loaded_left)) search(transposed);
    }
    search({.flattened = flattened});
    return std::move(schedules_);
  }

 private:
  void search(const CudaSchedule& kind) {
    uses_ = uses_of(workload_, kind.transposed);
    pick_block(kind, 0, 0);
  }

  void pick_block(const CudaSchedule& kind, size_t next, int searched) {
    if (next == workload_.open_axes().size()) return pick_threads(kind);
    Axis* axis = workload_.open_axes()[next];
    Use use = uses_[axis];
    // An axis of the grid that no dot sees only counts items.
    if (use.roles == 0 && workload_.is_parallel(axis)) use.roles = kBatch;
    std::vector<int64_t> sizes = blocks_to_try(axis, use, kind);
    if (searched >= kMostSearchedAxes) sizes.resize(1);
    for (const int64_t size : sizes) {
      axis->block = size;
      pick_block(kind, next + 1, searched + (sizes.size() > 1 ? 1 : 0));
    }
  }

  static int most_resident(const CudaSchedule& schedule) {
    if (!schedule.producers) return kMostSmallThreads / schedule.threads;
    const bool is_light = schedule.tensor_cores && (schedule.transposed || !schedule.wgmma);
    return is_light && schedule.threads <= 256 ? 2 : 1;
  }

  void pick_threads(CudaSchedule schedule) {
    schedule.blocks = workload_.blocks();
    schedule.l2_group = kL2Group;
    for (const int threads :
         schedule.tensor_cores ? std::vector{128, 256, 384} : std::vector{64, 256}) {
      schedule.threads = threads;
      // A block without producers stalls as one, and needs others beside it.
      for (schedule.resident = schedule.producers ? 1 : 2;
           schedule.resident <= most_resident(schedule); ++schedule.resident) {
        const int most_splits =
            schedule.tensor_cores && target_.is_hopper() && split_ != nullptr ? kMostSplits : 1;
        for (schedule.cluster = 1; schedule.cluster <= most_splits; schedule.cluster *= 2)
          add(schedule);
      }
    }
  }

  bool has_few_rows() const {
    return Workload::most_block(rows_of(dots_of(workload_).back())) <= kFewRows;
  }

  bool has_wide_byte_scores() const {
    const Type& scores = dots_of(workload_).back()->operands[0]->type;
    return size_bytes(scores.dtype) == 1 && Workload::block(scores.axes.back()) > 128;
  }

  void add(CudaSchedule schedule) {
    // A cluster lies within one group of 16 or 18 SMs, and some groups are smaller.
    const int sms = schedule.cluster <= 2 ? target_.sm_count : target_.sm_count * 10 / 11;
    const double blocks = workload_.items() * schedule.cluster;
    if (schedule.cluster > 1 && blocks > kMostSplitBlocks) return;
    // A loop over one item only costs: 5% of a GEMM of 256 cubed, and 12% with 2-bit weights.
    const bool is_one_wave = blocks <= sms && workload_.has_known_items();
    const int sharers =
        static_cast<int>(std::clamp<double>(std::ceil(blocks / sms), 1, schedule.resident));
    // Uneven items are dealt out in pairs.
    const double share = workload_.is_uneven() && blocks >= 2 * sms ? 2 : 1;
    const double waves = share * std::ceil(blocks / share / sms / sharers);
    const Estimate estimate(workload_, schedule, split_, target_.is_hopper());
    // In a long chain the loop over items costs up to 14%, measured on attention's backwards. With
    // few iterations it gains up to 10%.
    const bool has_long_items = estimate.has_long_chain() && estimate.iterations() > kFewIterations;
    schedule.persistent =
        schedule.flattened || (schedule.tensor_cores && schedule.producers &&
                               schedule.cluster == 1 && !is_one_wave && !has_long_items);
    schedule.max_stages =
        static_cast<int>(std::clamp<int64_t>(kBytesInFlight / estimate.stage_bytes(), 6, 12));
    if (schedule.persistent && schedule.wgmma && schedule.transposed && estimate.converts() &&
        has_few_rows())
      schedule.max_stages = kStreamingStages;

    const int64_t room = target_.smem_bytes / schedule.resident - estimate.fixed_bytes();
    const int64_t stages = schedule.tensor_cores ? room / estimate.stage_bytes() : INT64_MAX;
    const bool holds_all =
        !schedule.producers && static_cast<double>(stages) >= estimate.iterations();
    const double starved = stages >= 3 || holds_all ? 1
                           : stages == 2            ? (estimate.has_chain() ? 1 : 1.15)
                                                    : 3;
    // Other things being equal, the plainer schedule does better.
    const bool is_old = target_.is_hopper() && schedule.tensor_cores && !schedule.wgmma;
    const double crowded =
        schedule.threads == cuda::kWarpgroupThreads && estimate.sums() > 128 ? 1.15 : 1;
    const bool fills_gaps =
        !schedule.tma &&
        Workload::elements(dots_of(workload_).back()->result()->type) <= 64 * schedule.threads;
    const double habit = starved * crowded * (schedule.transposed ? 1.06 : 1) * (is_old ? 2 : 1) *
                         (schedule.resident == 1 ? 1
                          : fills_gaps           ? kUnstalled
                                                 : 1.01);
    schedule.estimate_us = habit * waves * estimate.cycles(sharers) / kCyclesPerUs;
    if (is_pair_ && has_wide_byte_scores()) schedule.estimate_us *= kWideByteScores;
    if (schedule.wgmma && schedule.estimate_us > kThrottledUs && estimate.is_bound_by_l2())
      schedule.estimate_us *= kThrottling;
    schedule.multicast = waves >= kLeastPairedWaves && estimate.is_plain_sum();
    schedule.is_brief = schedule.wgmma && is_pair_ && !schedule.flattened &&
                        schedule.cluster == 1 && estimate.iterations() <= 1 && waves <= 2;
    schedules_.push_back(schedule);
  }

  const Workload& workload_;
  const cuda::Target& target_;
  const Op* split_;
  bool is_pair_;
  std::map<const Axis*, Use> uses_;
  std::vector<CudaSchedule> schedules_;
};

}  // namespace

std::vector<CudaSchedule> dot_schedules(const Workload& workload, const cuda::Target& target,
                                        bool wants_producers) {
  return Search(workload, target).run(wants_producers);
}

}  // namespace deuteron
