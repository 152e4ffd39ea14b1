#include "autodiff/side_kernels.h"

#include <algorithm>
#include <utility>

#include "autodiff/reverse_kernel.h"
#include "ir/plan_arithmetic.h"
#include "passes/effects.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

constexpr size_t kMostTiledDimensions = 3;
constexpr int64_t kLeastSpreadSlice = 64;

bool is_slice(const Axis* axis) { return axis->block > 0 && axis->factors.empty(); }

bool keeps_lanes_apart(Op* op, const Axis* axis) {
  if (op->kind == OpKind::Parallel || op->kind == OpKind::For) {
    return std::ranges::count(op->get<std::vector<Axis*>>("axes"), axis) == 0;
  }
  if (op->kind == OpKind::BlockSize) return op->get<std::vector<Axis*>>("axis")[0] != axis;
  if (!has_axis(op, axis)) return !has_effect(op);
  for (const auto* values : {&op->operands, &op->results}) {
    for (const Value* value : *values) {
      if (std::ranges::count(value->type.axes, axis) > 1) return false;
    }
  }
  if (op->kind == OpKind::Reduce) return has_axis(op->result(), axis);
  return is_pointwise(op->kind) || is_access(op->kind) || op->kind == OpKind::Iota ||
         op->kind == OpKind::Broadcast;
}

}  // namespace

BoundKernel side_kernel(BoundKernel& bound, std::string_view suffix,
                        const std::function<void()>& build) {
  Op* root = bound.kernel.root;
  build();
  BoundKernel side = bound.clone();
  side.kernel.name = fmt("{}_{}", side.kernel.name, suffix);
  bound.kernel.root = root;
  return side;
}

Builder open_root(Kernel& kernel, std::vector<Range> ranges, ValueMap& map) {
  if (ranges.empty()) ranges.push_back({kernel.index(0), kernel.index(1)});
  const std::vector<Range> made = ir::ranges(make_root(kernel, ranges, kernel.loc));
  for (size_t i = 0; i < made.size(); ++i) {
    if (ranges[i].position != nullptr)
      map.set({ranges[i].position, ranges[i].stop}, {made[i].position, made[i].stop});
  }
  return {kernel, kernel.body().ops, kernel.loc};
}

void Place::fill(Builder& builder, Tensor* tensor) const {
  builder.store(tensor, indices,
                builder.splat(builder.kernel().constant(tensor->dtype, 0.0), axes));
}

Range free_range(BoundKernel& bound, Value* size) {
  Range range{bound.kernel.index(0), bound.value_of(bound.expr_of(size))};
  range.axis = bound.kernel.add_axis({.name = fmt("d{}", bound.kernel.axes.size()),
                                      .tunable = kFreeAxis,
                                      .size_hint = std::max<int64_t>(likely_length(range), 1)});
  return range;
}

Place over_elements(BoundKernel& bound, const std::vector<Value*>& sizes) {
  std::vector<Range> all;
  for (Value* size : sizes) {
    all.push_back(free_range(bound, size));
    if (all.size() + kMostTiledDimensions <= sizes.size() || size->as_int() == 1)
      all.back().axis = nullptr;
  }
  ValueMap map;
  open_root(bound.kernel, all, map);
  Place place;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const Range range = ranges(bound.kernel.root)[i];
    place.indices.push_back({range.position});
    if (range.axis == nullptr) continue;
    place.indices.back().dim = static_cast<int>(place.axes.size());
    place.axes.push_back(range.axis);
  }
  return place;
}

Tensor* add_scratch(BoundKernel& bound, std::vector<Scratch>& all, Scratch scratch) {
  all.push_back(std::move(scratch));
  return bound.tensor_for(static_cast<int>(all.size()) - 1, all.back());
}

std::optional<Spill> Spill::make(BoundKernel& bound, std::vector<Scratch>& all,
                                 const std::vector<Scope>& scopes, const Value* value,
                                 int fast_dim) {
  const std::vector<Axis*>& axes = value->type.axes;
  Spill spill;
  for (const Scope& scope : scopes) {
    const int64_t count = std::ranges::count(axes, scope.range.axis);
    if (!has_given_bounds(scope.range) || count > 1 || (count == 0 && scope.range.stride() != 1))
      return std::nullopt;
    if (count == 0) spill.dimensions_.push_back({scope.range});
  }
  for (int dim = 0; dim < std::ssize(axes); ++dim) {
    const auto is_its = [&](const Scope& scope) { return scope.range.axis == axes[dim]; };
    const int64_t count = std::ranges::count_if(scopes, is_its);
    if (count > 1 || (count == 0 && !is_slice(axes[dim]))) return std::nullopt;
    spill.dimensions_.push_back(
        {count == 0 ? Range{} : std::ranges::find_if(scopes, is_its)->range, dim});
  }
  std::stable_partition(spill.dimensions_.begin(), spill.dimensions_.end(),
                        [&](const Dimension& it) { return it.lanes < 0 || it.lanes != fast_dim; });
  Scratch scratch{value->name.empty() ? "part" : value->name, value->dtype()};
  for (const Dimension& dimension : spill.dimensions_) {
    const Range& range = dimension.range;
    if (range.end == nullptr) {
      scratch.sizes.push_back(bound.expr_of(slice_length(bound.kernel, axes[dimension.lanes])));
    } else if (range.begin->as_int() == 0 && range.end->hint > 0) {
      scratch.sizes.push_back(bound.expr_of(range.end));
    } else {
      scratch.sizes.push_back(
          larger(bound.expr_of(range.end) - bound.expr_of(range.begin), plan::integer(0)));
    }
  }
  spill.tensor = add_scratch(bound, all, std::move(scratch));
  return spill;
}

std::vector<Index> Spill::indices(Builder& builder, const ValueMap& map) const {
  std::vector<Index> all;
  for (const Dimension& dimension : dimensions_) {
    const Range& range = dimension.range;
    all.push_back({range.end == nullptr
                       ? builder.kernel().index(0)
                       : builder.pointwise(OpKind::Sub, {map(range.position), range.begin}),
                   dimension.lanes});
  }
  return all;
}

void spread_slices(BoundKernel& bound) {
  Kernel& kernel = bound.kernel;
  for (Axis* axis : std::vector(kernel.axes)) {
    bool spreads = is_slice(axis) && axis->block >= kLeastSpreadSlice;
    bool is_used = false;
    walk(kernel.root, [&](Op* op) {
      spreads = spreads && keeps_lanes_apart(op, axis);
      is_used = is_used || has_axis(op, axis);
    });
    if (!spreads || !is_used) continue;
    std::vector<Range> all = ranges(kernel.root);
    all.push_back({kernel.index(0), slice_length(kernel, axis), axis});
    *axis = {.name = axis->name, .tunable = kFreeAxis};
    axis->size_hint = likely_length(all.back());
    std::vector<Op*> body = kernel.body().ops;
    ValueMap map;
    open_root(kernel, all, map);
    kernel.body().ops = std::move(body);
    replace_uses(kernel.root, map);
    Value* position = ranges(kernel.root).back().position;
    shift_lanes(kernel, kernel.body(), axis, position, kernel.index(0), position);
  }
}

}  // namespace deuteron::autodiff
