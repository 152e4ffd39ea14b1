#include "schedule/workload.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "ir/rewrite.h"
#include "schedule/configured_blocks.h"
#include "schedule/gpu.h"
#include "schedule/shared_loops.h"
#include "support/math.h"

namespace deuteron {

using namespace ir;

namespace {

// The guess for a loop over scalars whose bounds come at run time.
constexpr int64_t kUnknownExtent = 64;

void list_steps(const Region& region, std::vector<Op*> loops, std::vector<Workload::Step>& steps) {
  for (Op* op : region.ops) {
    steps.push_back({op, loops});
    if (is_combination(op->kind)) continue;
    if (op->kind == OpKind::For) loops.push_back(op);
    for (const Region& inner : op->regions) list_steps(inner, loops, steps);
    if (op->kind == OpKind::For) loops.pop_back();
  }
}

double trips(const Range& range) {
  int64_t extent = range.axis != nullptr ? range.axis->size_hint : range.end->hint;
  if (range.position->owner->has("endless")) {
    extent = kUnknownExtent;
  } else if (range.begin->constant && range.end->constant) {
    extent = *range.end->as_int() - *range.begin->as_int();
  } else if (extent <= 0) {
    extent = kUnknownExtent;
  }
  return static_cast<double>(ceil_div(std::max<int64_t>(extent, 1), range.stride()));
}

/// Groups with loaded bounds are taken to share out the rows that they store evenly.
void guess_group_length(const Kernel& kernel, Op* loop) {
  const Range range = ranges(loop)[0];
  const std::vector<Op*> stores = ops_of_kind(loop, OpKind::Store);
  if (range.axis == nullptr || range.end->def == nullptr || stores.empty()) return;
  const Access store{stores[0]};
  const std::vector<Index> indices = store.indices();
  double groups = 1;
  for (const Range& outer : ranges(kernel.root)) {
    if (outer.stride() == 0) return;
    if (std::ranges::count(indices, outer.position, &Index::base) == 0) groups *= trips(outer);
  }
  for (size_t i = 0; i < indices.size(); ++i) {
    if (indices[i].dim < 0 || store.value()->type.axes[indices[i].dim] != range.axis) continue;
    const Value* size = store.tensor()->sizes[i];
    range.axis->size_hint = std::max<int64_t>(
        std::llround(static_cast<double>(size->as_int().value_or(size->hint)) / groups), 1);
  }
}

}  // namespace

std::vector<const Op*> loops_that_follow(const Kernel& kernel, const Range& range) {
  std::set<const Value*> derived{range.position, range.stop};
  const auto is_derived = [&](const Value* value) { return derived.contains(value); };
  std::vector<const Op*> loops;
  walk(kernel.root, [&](const Op* op) {
    if (op->kind == OpKind::For) {
      if (is_derived(op->operands[0]) != is_derived(op->operands[1])) loops.push_back(op);
    } else if ((is_pointwise(op->kind) ||
                (op->kind == OpKind::Load && op->result()->is_scalar())) &&
               std::ranges::any_of(op->operands, is_derived)) {
      derived.insert(op->result());
    }
  });
  return loops;
}

Workload::Workload(Kernel& kernel, const Config& config, bool flatten)
    : kernel_(&kernel),
      item_ranges_(ranges(kernel.root)),
      open_axes_(apply_block_sizes(kernel, config)) {
  if (flatten) flat_loops_ = independent_loops(kernel);
  for (Op* loop : flat_loops_) {
    guess_group_length(kernel, loop);
    item_ranges_.push_back(ranges(loop)[0]);
  }
  list_steps(kernel.body(), {}, steps_);
  for (Step& step : steps_) {
    std::erase_if(step.loops,
                  [&](const Op* loop) { return std::ranges::count(flat_loops_, loop) > 0; });
  }
  for (const Range& range : item_ranges_) {
    if (range.axis == nullptr || range.axis->block == 1) continue;
    for (const Op* loop : loops_that_follow(kernel, range)) leaders_[loop] = range;
  }
  for (Axis* axis : open_axes_) axis->block = next_power_of_two(axis->min_block);
}

bool Workload::is_parallel(const Axis* axis) const {
  return std::ranges::count(item_ranges_, axis, &Range::axis) > 0;
}

double Workload::items() const {
  double product = 1;
  for (const Range& range : item_ranges_) product *= trips(range);
  return product;
}

bool Workload::has_known_items() const {
  return std::ranges::all_of(item_ranges_, [](const Range& range) {
    return range.begin->constant && range.end->constant;
  });
}

double Workload::runs(const Step& step) const {
  double product = 1;
  for (const Op* loop : step.loops) {
    const Range range = ranges(loop)[0];
    double count = trips(range);
    if (const auto leader = leaders_.find(loop); leader != leaders_.end()) {
      // Taken to reach the end of the leading tile, wherever that stands.
      const double ratio =
          static_cast<double>(leader->second.stride()) / static_cast<double>(range.stride());
      const double partial = std::max(1 - ratio, 0.0) / 2;  // A last tile counts whole.
      count = std::clamp((trips(leader->second) + 1) / 2 * ratio + partial, 1.0, count);
    }
    product *= count;
  }
  return product;
}

int64_t Workload::largest_tile() const {
  int64_t largest = 1;
  for (const Step& step : steps_) {
    for (const Value* result : step.op->results)
      largest = std::max(largest, elements(result->type));
  }
  return largest;
}

std::vector<int64_t> Workload::blocks() const {
  std::vector<int64_t> sizes;
  for (const Axis* axis : kernel_->axes) sizes.push_back(axis->factors.empty() ? axis->block : 0);
  return sizes;
}

int64_t Workload::block(const Axis* axis) {
  return axis->factors.empty() ? axis->block : elements({DType::Bool, axis->factors});
}

int64_t Workload::elements(const Type& type) {
  constexpr double kCeiling = 1e15;  // Beyond any memory, and well within an int64.
  double product = 1;
  for (const Axis* axis : type.axes) product *= static_cast<double>(block(axis));
  return static_cast<int64_t>(std::min(product, kCeiling));
}

double Workload::cost(const Op* op) {
  // The special-function unit has an eighth of the lanes.
  if (op->kind == OpKind::LogSumExp || (op->kind >= OpKind::Exp && op->kind <= OpKind::Lgamma))
    return 8;
  if (cuda::is_butterfly(op->kind)) {
    const double steps = std::log2(block(op->operands[0]->type.axes[op->get("dim")]));
    return op->kind == OpKind::Sort ? 4 * steps * steps
                                    : 3 * steps * static_cast<double>(op->operands.size());
  }
  return op->kind >= OpKind::Iota && op->kind <= OpKind::Reshape ? 0 : 1;
}

int64_t Workload::most_block(const Axis* axis) {
  int64_t extent = axis->size_hint > 0 ? axis->size_hint : kUnknownExtent;
  if (axis->max_block > 0) extent = std::min(extent, axis->max_block);
  return next_power_of_two(std::max(extent, axis->min_block));
}

}  // namespace deuteron
