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

/// A loop over scalars that ends the root's body, and divides a tile of one of its ranges.
struct Planes {
  Loop loop;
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

std::optional<Planes> planes_of(const BoundKernel& bound) {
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
  const Tensor* tensor = Access{all[0]}.tensor();
  const auto dim_of = [&](const Op* op) {
    return static_cast<size_t>(std::ranges::find(op->operands, own.position) -
                               op->operands.begin());
  };
  const auto scatters_alike = [&](Op* op) {
    return Access{op}.tensor() == tensor && dim_of(op) == dim_of(all[0]) &&
           dim_of(op) < tensor->sizes.size() && contiguous_dim({op}) < 0;
  };
  if (has_lanes || !std::ranges::all_of(all, scatters_alike)) return std::nullopt;
  return Planes{loop, *range, dim_of(all[0])};
}

bool is_worthwhile(const BoundKernel& bound, const Tensor* tensor) {
  const Uses uses(bound.kernel);
  double terms = 0;
  for (Op* op : contributions_of(bound))
    terms += uses.parent(uses.parent(op)) == bound.kernel.root ? 1 : 4;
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
    for (Op* op : std::exchange(region.ops, {})) {
      for (Region& inner : op->regions) visit(inner);
      const auto varies = [&](const Value* value) { return varying_.contains(value); };
      if (std::ranges::any_of(op->operands, varies)) widen(op, {kernel_, region.ops, op->loc});
      region.ops.push_back(op);
    }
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

/// Puts the loop's body in the root, whose range of planes gets lanes of its own.
void widen(BoundKernel& bound, const Planes& planes) {
  Kernel& kernel = bound.kernel;
  Axis* axis = free_range(bound, planes.range.end).axis;
  axis->max_block = kMostLanes;
  axis->min_block = kLeastPlanes;
  Widener(kernel, planes.loop.range().position, axis).visit(planes.loop.body());
  std::vector<Op*>& ops = kernel.body().ops;
  ops.pop_back();
  ops.insert(ops.end(), planes.loop.body().ops.begin(), planes.loop.body().ops.end());
  std::vector<Value*>& args = kernel.body().args;
  const size_t place = (std::ranges::find(args, planes.range.position) - args.begin()) / 2;
  std::get<std::vector<Axis*>>(kernel.root->attrs.at("axes"))[place] = axis;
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
  const std::optional<Planes> planes = planes_of(bound);
  if (!planes) return std::nullopt;
  Kernel& kernel = bound.kernel;
  Tensor* gradient = Access{contributions_of(bound)[0]}.tensor();
  if (!is_worthwhile(bound, gradient)) return std::nullopt;
  widen(bound, *planes);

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
