#include "autodiff/vector_scatters.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "autodiff/contributions.h"
#include "autodiff/side_kernels.h"
#include "passes/access_facts.h"
#include "passes/effects.h"
#include "passes/simplify.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

constexpr int64_t kLeastPlanes = 8;  // They fill a sector.
constexpr int64_t kMostLanes = 32;
// A scattered add takes about as long as clearing and copying this many numbers.
constexpr double kElementsOfTerm = 2;
constexpr double kUsualTrips = 3;

/// A range of the root that runs over the planes.
struct Planes {
  Loop loop;  // Over the scalars of one tile, at the end of the root. Null if they are lanes.
  Range range;
  size_t dim = 0;  // Of the gradient.
};

/// Whether the loop's body can work on all its iterations at once.
bool can_widen(Loop loop) {
  const Value* position = loop.range().position;
  std::unordered_set<const Value*> varying{position};
  const auto varies = [&](const Value* value) { return varying.contains(value); };
  bool holds = true;
  walk(loop.op, [&](Op* op) {
    holds &= std::ranges::count(op->operands, loop.range().stop) == 0;
    if (op == loop.op) return;
    if (!op->regions.empty()) holds &= op->results.empty() && !op->has("endless");
    if (std::ranges::none_of(op->operands, varies)) return;
    varying.insert(op->results.begin(), op->results.end());
    if (!is_access(op->kind)) {
      holds &= is_pointwise(op->kind) && std::ranges::count(op->operands, position) == 0;
      return;
    }
    for (const Index& index : indices_of(op))
      holds &= index.base == position ? index.dim < 0 : !varies(index.base);
  });
  return holds;
}

/// The dimension that `position` indexes, if all the adds go to one tensor, have it in the same
/// place, and are scattered.
std::optional<size_t> common_dim(const std::vector<Op*>& adds, const Value* position) {
  const Tensor* tensor = Access{adds[0]}.tensor();
  const auto dim_of = [&](const Op* op) {
    return static_cast<size_t>(std::ranges::find(op->operands, position) - op->operands.begin());
  };
  const size_t dim = dim_of(adds[0]);
  const auto scatters_alike = [&](Op* op) {
    return Access{op}.tensor() == tensor && dim_of(op) == dim && contiguous_dim({op}) < 0;
  };
  if (dim >= tensor->sizes.size() || !std::ranges::all_of(adds, scatters_alike))
    return std::nullopt;
  return dim;
}

std::optional<Planes> planes_in_loop(const BoundKernel& bound) {
  const Kernel& kernel = bound.kernel;
  const std::vector<Op*> all = contributions_of(bound);
  if (all.empty() || kernel.body().ops.back()->kind != OpKind::For) return std::nullopt;
  const Loop loop{kernel.body().ops.back()};
  const Range own = loop.range();
  const std::vector<Range> outer = ranges(kernel.root);
  const auto range = std::ranges::find(outer, own.begin, &Range::position);
  const Uses uses(kernel);
  if (range == outer.end() || range->stop != own.end || own.stride() != 1 || loop.is_endless() ||
      loop.carry_count() > 0 || uses.of(own.begin).size() + uses.of(own.end).size() > 2 ||
      likely_length(*range) < kLeastPlanes || !can_widen(loop)) {
    return std::nullopt;
  }
  bool has_lanes = false;
  walk(kernel.root, [&](const Op* op) { has_lanes |= has_axis(op, range->axis); });
  const std::optional<size_t> dim = common_dim(all, own.position);
  if (has_lanes || !dim) return std::nullopt;
  return Planes{loop, *range, *dim};
}

/// Whether the kernel does the same under any block size of a range of its root.
bool ignores_block(const Kernel& kernel, const Range& range) {
  bool holds = true;
  walk(kernel.root, [&](Op* op) {
    if (op == kernel.root) return;
    holds &= std::ranges::count(op->operands, range.stop) == 0;
    const bool has_lanes = has_axis(op, range.axis);
    if (!is_access(op->kind)) {
      const bool is_plain = is_pointwise(op->kind) || op->kind == OpKind::Broadcast ||
                            (op->kind == OpKind::For && ranges(op)[0].axis != range.axis);
      holds &= std::ranges::count(op->operands, range.position) == 0 && (is_plain || !has_lanes) &&
               !has_effect(op);
      return;
    }
    const auto is_whole_tile = [&](const Index& index) {
      return index.base == range.position && index.dim >= 0 && index.step == 1 &&
             Access{op}.value()->type.axes[index.dim] == range.axis;
    };
    const auto tiles = std::ranges::count_if(indices_of(op), is_whole_tile);
    holds &= tiles == std::ranges::count(op->operands, range.position) &&
             tiles == (has_lanes || has_effect(op) ? 1 : 0);
  });
  return holds && !range.axis->observable &&
         std::ranges::count(ranges(kernel.root), range.axis, &Range::axis) == 1;
}

std::optional<Planes> planes_in_lanes(const BoundKernel& bound) {
  const std::vector<Op*> all = contributions_of(bound);
  if (all.empty()) return std::nullopt;
  for (const Range& range : ranges(bound.kernel.root)) {
    const std::optional<size_t> dim = common_dim(all, range.position);
    if (!dim || range.axis == nullptr || likely_length(range) < kLeastPlanes) continue;
    const auto shares_places = [&](const Op* op) {
      const std::vector<Index> indices = indices_of(op);
      const auto is_gathered = [](const Index& index) { return !index.base->is_scalar(); };
      const auto is_alike = [&](const Index& index) {
        return is_uniform_along(index.base, indices[*dim].dim);
      };
      return std::ranges::any_of(indices, is_gathered) && std::ranges::all_of(indices, is_alike);
    };
    if (ignores_block(bound.kernel, range) && std::ranges::all_of(all, shares_places))
      return Planes{{}, range, *dim};
  }
  return std::nullopt;
}

/// A guess at how often `op` runs for each run of `outer`.
double terms_of(const Uses& uses, const Op* op, const Op* outer) {
  double terms = 1;
  for (op = uses.parent(op); op != outer && op != nullptr; op = uses.parent(op))
    terms *= op->kind == OpKind::For ? kUsualTrips : 1;
  return terms;
}

bool is_worthwhile(const BoundKernel& bound, const Planes& planes, const Tensor* tensor) {
  const Op* once = planes.loop.op != nullptr ? planes.loop.op : bound.kernel.root;
  const Uses uses(bound.kernel);
  double terms = 0;
  for (Op* op : contributions_of(bound)) terms += terms_of(uses, op, once);
  for (const Range& range : ranges(bound.kernel.root))
    terms *= static_cast<double>(likely_length(range));
  double elements = 1;
  for (Value* size : tensor->sizes)
    elements *= static_cast<double>(likely_length({bound.kernel.index(0), size}));
  return terms * kElementsOfTerm >= elements;
}

/// Gives what follows from `position` a last dimension, whose lanes go on from there.
class Widener {
 public:
  Widener(Kernel& kernel, const Value* position, Axis* axis)
      : kernel_(kernel), axis_(axis), varying_{position}, position_(position) {}

  void visit(Region& region) {
    rebuild(kernel_, region, [&](Op* op, Builder& builder) {
      for (Region& inner : op->regions) visit(inner);
      const auto varies = [&](const Value* value) { return varying_.contains(value); };
      if (std::ranges::any_of(op->operands, varies)) widen(op, builder);
      builder.append(op);
    });
  }

 private:
  void widen(Op* op, Builder builder) {
    Value* result = op->result();
    const int rank = result->type.rank();
    result->type.axes.push_back(axis_);
    for (size_t i = 0; i < op->operands.size(); ++i) {
      Value*& operand = op->operands[i];
      const bool is_added = op->kind == OpKind::Atomic && i + 1 == op->operands.size();
      if (operand == position_) {
        std::get<Ints>(op->attrs.at("dims"))[i] = rank;
        std::get<Ints>(op->attrs.at("steps"))[i] = 1;
      } else if (!varying_.contains(operand) && (!operand->is_scalar() || is_added)) {
        operand =
            builder.broadcast(operand, result->type.axes, dims_without(operand->type.rank(), -1));
      } else if (operand->type.rank() == 1 && rank > 0 && varying_.contains(operand)) {
        operand = builder.broadcast(operand, result->type.axes, {rank});
      }
    }
    varying_.insert(result);
  }

  Kernel& kernel_;
  Axis* axis_;
  std::unordered_set<const Value*> varying_;
  const Value* position_;
};

/// Puts the loop's body in the root, with its iterations along `axis`.
void widen(Kernel& kernel, const Planes& planes, Axis* axis) {
  Widener(kernel, planes.loop.range().position, axis).visit(planes.loop.body());
  std::vector<Op*>& ops = kernel.body().ops;
  ops.pop_back();
  ops.insert(ops.end(), planes.loop.body().ops.begin(), planes.loop.body().ops.end());
  ValueMap map;
  map.set(planes.loop.range().position, planes.range.position);
  replace_uses(kernel.root, map);
}

template <typename T>
std::vector<T> with_last(std::vector<T> items, size_t place) {
  std::rotate(items.begin() + static_cast<ptrdiff_t>(place),
              items.begin() + static_cast<ptrdiff_t>(place) + 1, items.end());
  return items;
}

}  // namespace

std::optional<Regrouped> scatter_vectors(BoundKernel& bound, std::vector<Scratch>& scratch) {
  std::optional<Planes> planes = planes_in_loop(bound);
  if (!planes) planes = planes_in_lanes(bound);
  if (!planes) return std::nullopt;
  Kernel& kernel = bound.kernel;
  Tensor* gradient = Access{contributions_of(bound)[0]}.tensor();
  if (!is_worthwhile(bound, *planes, gradient)) return std::nullopt;
  Axis* axis = free_range(bound, planes->range.end).axis;
  axis->max_block = kMostLanes;
  axis->min_block = kLeastPlanes;
  if (planes->loop.op != nullptr) {
    widen(kernel, *planes, axis);
  } else {
    replace_axis(kernel.root, planes->range.axis, axis);
  }
  const std::vector<Value*>& args = kernel.body().args;
  const size_t place = (std::ranges::find(args, planes->range.position) - args.begin()) / 2;
  std::get<std::vector<Axis*>>(kernel.root->attrs.at("axes"))[place] = axis;

  Scratch regrouped{gradient->name + "_regrouped", gradient->dtype};
  for (const Value* size : with_last(gradient->sizes, planes->dim))
    regrouped.sizes.push_back(bound.expr_of(size));
  Tensor* sums = add_scratch(bound, scratch, regrouped);
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap&) {
    if (op->kind != OpKind::Atomic) return false;
    const Access access{op};
    builder.atomic(sums, with_last(access.indices(), planes->dim), {access.value()}, "add",
                   "relaxed", access.mask());
    return true;
  });
  simplify(kernel);

  const auto at_root = [&] { return Builder(kernel, kernel.body().ops, kernel.loc); };
  BoundKernel clear = side_kernel(bound, "clear", [&] {
    const Place place = over_elements(bound, sums->sizes);
    Builder builder = at_root();
    place.fill(builder, sums);
  });
  BoundKernel total = side_kernel(bound, "total", [&] {
    const Place place = over_elements(bound, sums->sizes);
    Builder builder = at_root();
    std::vector<Index> indices = place.indices;
    std::rotate(indices.begin() + static_cast<ptrdiff_t>(planes->dim), indices.end() - 1,
                indices.end());
    builder.atomic(gradient, indices, {place.load(builder, sums)}, "add", "relaxed");
  });
  return Regrouped{std::move(clear), std::move(total)};
}

}  // namespace deuteron::autodiff
