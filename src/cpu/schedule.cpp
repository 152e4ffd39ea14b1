#include "cpu/schedule.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "cpu/storage.h"
#include "ir/rewrite.h"
#include "passes/integer_facts.h"
#include "passes/pass_runner.h"
#include "passes/tile_slice.h"
#include "schedule/configured_blocks.h"
#include "support/math.h"

namespace deuteron::cpu {
namespace {

using namespace ir;

// Orders of magnitude, not measurements: the model only has to rank block sizes.
constexpr double kCyclesPerUs = 3000;
constexpr double kNestCycles = 20;        // To enter a loop nest.
constexpr double kRowCycles = 2;          // To start its innermost loop.
constexpr double kFoldCycles = 12;        // To combine a vector's lanes.
constexpr double kJumpCycles = 60;        // To start on a new run of addresses.
constexpr double kBytesPerCycle = 12;     // From beyond the core's own caches.
constexpr double kThreadCycles = 2e4;     // The least work that pays for waking a thread.
constexpr int64_t kLargestBlock = 16384;  // Also bounds the length of a sequential sum.
constexpr int64_t kLongestSlice = 32768;
constexpr int64_t kLongestDotSlice = 1024;
// On a Xeon, a GEMM of 1024 cubed is 12% slower with a depth of 512, and 23% with 1024.
constexpr int64_t kDeepestDotBlock = 256;
// With 512 KB of L2, that GEMM is a tenth faster in tiles that spill to L3 than in ones that fit.
// Chained dots, which pass tiles on, are not.
constexpr int64_t kLeastDotRoom = 1 << 20;
constexpr int64_t kUnknownExtent = 64;
constexpr double kEndlessTrips = 8;
constexpr double kAtomicCycles = 20;  // These three are for each lane.
constexpr double kScanCycles = 4;
constexpr double kSortCycles = 60;

int64_t block_of(const Axis* axis) {
  int64_t block = axis->factors.empty() ? axis->block : 1;
  for (const Axis* factor : axis->factors) block *= block_of(factor);
  return block;
}

int64_t extent_of(const Range& range) {
  const Bounds length = known_length(range);
  if (length.low == length.high) return std::max<int64_t>(length.high, 1);
  // A hint at a run-time size comes from one call, and later ones may be larger.
  const int64_t hint = range.axis != nullptr ? range.axis->size_hint : range.end->hint;
  return std::max<int64_t>(std::min(std::max(hint, kUnknownExtent), length.high), 1);
}

double trips_of(const Range& range) {
  return std::ceil(static_cast<double>(extent_of(range)) / static_cast<double>(range.stride()));
}

/// Estimates a kernel's time under the blocks that its axes have at the moment.
class CostModel {
 public:
  CostModel(const Kernel& kernel, const Target& target)
      : kernel_(kernel), target_(target), plan_(kernel) {}

  double iteration_cycles() {
    footprint_bytes_ = 0;
    dot_count_ = 0;
    for (const Range& range : ranges(kernel_.root)) enter(range);
    double cycles = region_cycles(kernel_.body());
    // A dot streams through the second cache anyway; other work is faster within the first.
    if (dot_count_ == 0) cycles *= 1 + 0.05 * doublings_beyond(target_.l1_bytes * 3 / 4);
    const int64_t room = std::max(target_.l2_bytes, dot_count_ == 1 ? kLeastDotRoom : 0);
    return cycles * (1 + 0.5 * doublings_beyond(room * 3 / 4));
  }

  double launch_cycles() {
    double count = 1;
    for (const Range& range : ranges(kernel_.root)) count *= trips_of(range);
    const double each = iteration_cycles();
    const double threads =
        std::clamp<double>(std::floor(count * each / kThreadCycles), 1, target_.threads);
    // Threads do not finish together, which costs a part of an iteration.
    return each * (std::ceil(count / threads) + (threads > 1 ? 0.25 : 0));
  }

 private:
  double doublings_beyond(int64_t bytes) const {
    return std::log2(std::max(1.0, footprint_bytes_ / static_cast<double>(bytes)));
  }

  /// An axis is as wide as its average tile.
  void enter(const Range& range) {
    if (range.axis == nullptr) return;
    widths_[range.axis] = std::ceil(static_cast<double>(extent_of(range)) / trips_of(range));
  }

  double width(const Axis* axis) const {
    if (axis->length != nullptr) {
      return static_cast<double>(
          std::min(std::max(axis->length->hint, kUnknownExtent), axis->block));
    }
    const auto found = widths_.find(axis);
    return found != widths_.end() ? found->second : static_cast<double>(block_of(axis));
  }

  double lanes(const Type& type) const {
    double count = 1;
    for (const Axis* axis : type.axes) count *= width(axis);
    return count;
  }

  /// To visit a tile, at `cycles` a vector, along whichever dimension is best.
  double sweep_cycles(const Type& type, double cycles) const {
    double best = lanes(type) * cycles;
    for (const Axis* axis : type.axes) {
      const double vectors = std::ceil(width(axis) * 4 / target_.vector_bytes());
      best = std::min(best, lanes(type) / width(axis) * vectors * cycles);
    }
    return best;
  }

  double nest_cycles(const Type& type) const {
    if (type.is_scalar()) return 1;
    return kNestCycles + sweep_cycles(type, 1) + lanes(type) / width(type.axes.back()) * kRowCycles;
  }

  double memory_cycles(Access access) const {
    const Type& type = access.value()->type;
    const std::vector<Index> indices = access.indices();
    // The run of consecutive elements grows by each dimension whose stride continues it.
    double run = 1;
    std::set<size_t> joined;
    for (size_t round = 0; round < indices.size(); ++round) {
      for (size_t i = 0; i < indices.size(); ++i) {
        const Value* stride = access.tensor()->strides[i];
        const double step = stride->as_int().value_or(stride->hint) * indices[i].step;
        if (indices[i].dim >= 0 && step == run && joined.insert(i).second) {
          run *= width(type.axes[indices[i].dim]);
        }
      }
    }
    return lanes(type) * (size_bytes(type.dtype) / kBytesPerCycle + kJumpCycles / run);
  }

  double dot_cycles(const Op* op) {
    const Type& result = op->result()->type;
    const Type& left = op->operands[0]->type;
    const Type& right = op->operands[1]->type;
    const auto m = static_cast<int64_t>(width(result.axes[result.rank() - 2]));
    const auto n = static_cast<int64_t>(width(result.axes.back()));
    const auto k = static_cast<int64_t>(width(left.axes.back()));
    const double batches = result.rank() == 3 ? width(result.axes[0]) : 1;
    ++dot_count_;
    footprint_bytes_ += (lanes(left) + lanes(right)) * size_bytes(result.dtype);
    return batches * pick_register_block(target_, result.dtype, m, n).cycles(m, n, k) +
           nest_cycles(left) + nest_cycles(right);
  }

  double loop_cycles(const Op* op) {
    const Range range = ranges(op)[0];
    const auto outer_widths = widths_;
    enter(range);
    const double trips = op->has("endless") ? kEndlessTrips : trips_of(range);
    const double cycles = trips * (kNestCycles + region_cycles(op->regions[0]));
    widths_ = outer_widths;
    return cycles;
  }

  double fold_cycles(const Op* op) const {
    const Type& type = op->operands[0]->type;
    return nest_cycles(type) + sweep_cycles(op->results[0]->type, 1) +
           (op->get("dim") == type.rank() - 1 ? lanes(op->results[0]->type) * kFoldCycles : 0);
  }

  double own_cycles(Op* op) {
    // clang-format off
    switch (op->kind) {
      case OpKind::For: return loop_cycles(op);
      case OpKind::If: return region_cycles(op->regions[0]) + region_cycles(op->regions[1]);
      case OpKind::Dot: return dot_cycles(op);
      case OpKind::Load: return memory_cycles({op});
      case OpKind::Store: return memory_cycles({op}) + nest_cycles(Access{op}.value()->type);
      case OpKind::Atomic: return memory_cycles({op}) + lanes(op->result()->type) * kAtomicCycles;
      case OpKind::Scan: case OpKind::Fold: return lanes(op->operands[0]->type) * kScanCycles;
      case OpKind::Sort: return lanes(op->operands[0]->type) * kSortCycles;
      case OpKind::Print: case OpKind::Break: case OpKind::Assembly: return 1;
      case OpKind::Reduce: return fold_cycles(op);
      case OpKind::LogSumExp: return 2 * fold_cycles(op) + sweep_cycles(op->operands[0]->type, 14);
      default: return sweep_cycles(op->result()->type, cycles_of(op));
    }
    // clang-format on
  }

  double region_cycles(const Region& region) {
    double cycles = 0;
    for (Op* op : region.ops) {
      cycles += own_cycles(op);
      for (const Value* result : op->results) {
        const bool stored = !plan_.is_fused(result);
        const bool read_again = op->kind == OpKind::Load && plan_.evaluations(result) > 1;
        if (stored && is_lanewise(op)) cycles += nest_cycles(result->type);
        // A loop's result shares the buffer of what it yields.
        if ((stored && op->kind != OpKind::For) || read_again) {
          footprint_bytes_ += lanes(result->type) * size_bytes(result->dtype());
        }
      }
    }
    return cycles;
  }

  const Kernel& kernel_;
  const Target& target_;
  StoragePlan plan_;
  std::unordered_map<const Axis*, double> widths_;
  double footprint_bytes_ = 0;  // Of the tiles that are written and read again.
  int dot_count_ = 0;
};

std::vector<Range> ranges_over(const Kernel& kernel, const Axis* axis) {
  std::vector<Range> found;
  walk(kernel.root, [&](Op* op) {
    if (op->kind != OpKind::For && op->kind != OpKind::Parallel) return;
    for (const Range& range : ranges(op)) {
      if (range.axis == axis) found.push_back(range);
    }
  });
  return found;
}

/// The axes that stand at `dim` of some dot's left operand, counted from the end.
std::set<const Axis*> dot_axes(const Kernel& kernel, int dim) {
  std::set<const Axis*> axes;
  for (const Op* dot : ops_of_kind(kernel.root, OpKind::Dot)) {
    const Type& left = dot->operands[0]->type;
    if (left.rank() + dim >= 0) axes.insert(left.axes[left.rank() + dim]);
  }
  return axes;
}

/// Gives the new axes.
std::vector<Axis*> tile_long_slices(Kernel& kernel) {
  const std::set<const Axis*> depths = dot_axes(kernel, -1);
  std::vector<Axis*> tiled;
  for (Axis* axis : std::vector<Axis*>(kernel.axes)) {
    const int64_t longest = depths.contains(axis) ? kLongestDotSlice : kLongestSlice;
    if (axis->block <= longest || !ranges_over(kernel, axis).empty()) continue;
    if (Axis* tile = PassRunner{kernel}("tile_slice", tile_slice, axis)) tiled.push_back(tile);
  }
  return tiled;
}

struct Choice {
  Axis* axis;
  int64_t least;
  int64_t most;

  bool allows(int64_t block) const { return least <= block && block <= most; }
};

/// Asked while open blocks are still 0, so that `extent_of` assumes nothing about them.
Choice choice_for(const Kernel& kernel, Axis* axis) {
  const int64_t least = next_power_of_two(axis->min_block);
  if (dot_axes(kernel, -3).contains(axis)) return {axis, least, least};
  const std::vector<Range> loops = ranges_over(kernel, axis);
  int64_t extent = loops.empty() ? axis->size_hint : 1;
  for (const Range& range : loops) extent = std::max(extent, extent_of(range));
  // The program may size things by an observable block, and expect it within the hint.
  if (axis->observable && axis->size_hint > 0) extent = std::min(extent, axis->size_hint);
  if (axis->max_block > 0) extent = std::min(extent, axis->max_block);
  if (dot_axes(kernel, -1).contains(axis)) extent = std::min(extent, kDeepestDotBlock);
  return {axis, least, std::max(least, next_power_of_two(std::min(extent, kLargestBlock)))};
}

/// Steepest descent. A step doubles one block, halves one, or does both.
void descend(const std::vector<Choice>& choices, CostModel& model) {
  const auto assign = [&](const Ints& blocks) {
    for (size_t i = 0; i < choices.size(); ++i) choices[i].axis->block = blocks[i];
  };
  Ints best;
  for (const Choice& choice : choices) {
    best.push_back(std::clamp<int64_t>(64, choice.least, choice.most));
  }
  assign(best);
  double best_cycles = model.launch_cycles();
  for (Ints from; from != best;) {
    from = best;
    for (size_t up = 0; up <= from.size(); ++up) {
      for (size_t down = 0; down <= from.size(); ++down) {
        Ints blocks = from;
        if (up == down || (up < from.size() && !choices[up].allows(blocks[up] *= 2)) ||
            (down < from.size() && !choices[down].allows(blocks[down] /= 2))) {
          continue;
        }
        assign(blocks);
        if (const double cycles = model.launch_cycles(); cycles < best_cycles) {
          best = blocks;
          best_cycles = cycles;
        }
      }
    }
  }
  assign(best);
}

}  // namespace

double RegisterBlock::cycles(int64_t m, int64_t n, int64_t k) const {
  // A step of k is bound by its multiplications, by its loads, or by the latency of one sum.
  const double step = std::max({rows * vectors, rows + vectors, 6}) + (rows + vectors) / 8.0;
  const auto blocks = static_cast<double>(ceil_div(m, rows) * ceil_div(n, columns()));
  return blocks * (static_cast<double>(k) * step + 3 * rows * vectors + kNestCycles);
}

RegisterBlock pick_register_block(const Target& target, DType dtype, int64_t m, int64_t n) {
  const int registers = target.isa == Isa::Avx512 ? 32 : 16;
  // One register holds a lane of the left operand; without FMA, another holds the product.
  const int spare = target.isa == Isa::Portable || !is_float(dtype) ? 2 : 1;
  const int lanes = target.vector_bytes() / size_bytes(dtype);
  constexpr int64_t kDepth = 128;
  RegisterBlock best{lanes, 1, 1};
  for (int vectors = 1; vectors <= 5; ++vectors) {
    for (int rows = 1; rows <= std::min<int64_t>(m, 8) && (rows + 1) * vectors + spare <= registers;
         ++rows) {
      const RegisterBlock block{lanes, rows, vectors};
      if (block.cycles(m, n, kDepth) < best.cycles(m, n, kDepth)) best = block;
    }
  }
  return best;
}

Schedule schedule(Kernel& kernel, const Target& target, const Config& config) {
  std::vector<Axis*> open = apply_block_sizes(kernel, config);
  for (Axis* axis : tile_long_slices(kernel)) open.push_back(axis);
  std::vector<Choice> choices;
  choices.reserve(open.size());
  for (Axis* axis : open) choices.push_back(choice_for(kernel, axis));
  CostModel model(kernel, target);
  descend(choices, model);
  const double grain = std::ceil(kThreadCycles / std::max(model.iteration_cycles(), 1.0));
  // One thread prints its lines in the order of the iterations.
  const bool prints = !ops_of_kind(kernel.root, OpKind::Print).empty();
  return {block_sizes_of(kernel),
          prints ? INT32_MAX : std::max<int64_t>(static_cast<int64_t>(grain), 1),
          model.launch_cycles() / kCyclesPerUs};
}

}  // namespace deuteron::cpu
