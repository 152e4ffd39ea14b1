#include "autodiff/jagged_stores.h"

#include <algorithm>
#include <utility>

#include "autodiff/side_kernels.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

// Each block checks all the bounds, so it must have more than that to fill.
constexpr int64_t kLeastElementsOfBound = 16;

struct Batch {
  Scope sequences;
  Scope rows;
  size_t dim = 0;
};

/// Whether one sequence with all the rows would cover the tensor.
bool would_cover(BoundKernel& bound, const Reach& reach, const Batch& batch) {
  Kernel& kernel = bound.kernel;
  const std::vector<Value*> root = kernel.root->operands;
  const std::vector<Value*> loop = batch.rows.op->operands;
  const std::vector<Value*>& args = kernel.body().args;
  const size_t place = std::ranges::find(args, batch.sequences.range.position) - args.begin();
  kernel.root->operands[place] = batch.rows.op->operands[0] = kernel.index(0);
  kernel.root->operands[place + 1] = kernel.index(1);
  batch.rows.op->operands[1] = reach.access.tensor()->sizes[batch.dim];
  const Reach whole = reach_of(Uses(kernel), reach.access);
  kernel.root->operands = root;
  batch.rows.op->operands = loop;
  return whole.fills_box && covers({whole.box}, reach.access.tensor());
}

std::optional<Batch> batch_of(BoundKernel& bound, const Reach& reach) {
  const auto summed = std::ranges::find(reach.parts, Part::Summed);
  if (summed == reach.parts.end()) return std::nullopt;
  Batch batch{reach.scopes[summed - reach.parts.begin()]};
  const auto rows = std::ranges::find_if(
      reach.scopes, [](const Scope& it) { return !it.is_branch() && !has_given_bounds(it.range); });
  if (!batch.sequences.is_root() || batch.sequences.range.stride() != 1 ||
      rows == reach.scopes.end())
    return std::nullopt;
  batch.rows = *rows;
  const std::vector<Index> indices = reach.access.indices();
  batch.dim = std::ranges::find(indices, rows->range.position, &Index::base) - indices.begin();
  const Cone cone({rows->range.begin, rows->range.end});
  const auto is_simple = [](const Op* op) {
    return (is_pointwise(op->kind) || op->kind == OpKind::Load) && op->result()->is_scalar();
  };
  const auto follows_other = [&](const Scope& it) {
    return it.range.position != batch.sequences.range.position && cone.follows(it);
  };
  const bool fits = batch.dim < indices.size() && std::ranges::all_of(cone.ops(), is_simple) &&
                    std::ranges::none_of(reach.scopes, follows_other) &&
                    !cone.uses(batch.sequences.range.stop) && would_cover(bound, reach, batch);
  return fits ? std::optional(batch) : std::nullopt;
}

/// A scalar that follows `position`, for a tile of positions.
Value* for_each_lane(Builder& builder, Value* scalar, Value* position, Value* positions) {
  ValueMap map;
  map.set(position, positions);
  const Cone cone({scalar});
  for (const Op* op : cone.ops()) {
    const Op* copy = clone(builder, op, map);
    if (!std::ranges::all_of(copy->operands, &Value::is_scalar))
      copy->result()->type.axes = positions->type.axes;
  }
  return map(scalar)->is_scalar() ? builder.splat(map(scalar), positions->type.axes) : map(scalar);
}

Value* check_ranges(BoundKernel& bound, Builder& outside, const Batch& batch, Value* size) {
  using enum OpKind;
  const Kernel& kernel = bound.kernel;
  const Range& all = batch.sequences.range;
  const Loop loop =
      outside.loop({all.begin, all.end, free_range(bound, all.end).axis}, {kernel.index(1)});
  Builder builder = outside.inside(loop.body());
  const Range tile = loop.range();
  Value* own = builder.pointwise(Add, {tile.position, builder.iota(tile.axis, kernel.index_dtype)});
  Value* earlier =
      builder.pointwise(Max, {builder.pointwise(Sub, {own, kernel.index(1)}), all.begin});
  Value* begin = for_each_lane(builder, batch.rows.range.begin, all.position, own);
  Value* end = for_each_lane(builder, batch.rows.range.end, all.position, own);
  Value* expected = builder.pointwise(
      Select, {builder.pointwise(Eq, {own, all.begin}), kernel.index(0),
               for_each_lane(builder, batch.rows.range.end, all.position, earlier)});
  Value* has_next =
      builder.pointwise(Lt, {builder.pointwise(Add, {own, kernel.index(1)}), all.end});
  Value* fits = builder.pointwise(
      And, {builder.pointwise(Eq, {begin, expected}), builder.pointwise(Le, {begin, end})});
  fits = builder.pointwise(
      And, {fits, builder.pointwise(Or, {has_next, builder.pointwise(Eq, {end, size})})});
  loop.next(0) = builder.pointwise(
      Min, {loop.carried(0), builder.reduce(Min, builder.cast(fits, kernel.index_dtype), 0)});
  return outside.pointwise(And, {outside.pointwise(Ne, {loop.op->result(), kernel.index(0)}),
                                 outside.pointwise(Lt, {all.begin, all.end})});
}

/// Fills one of `chunks` pieces of dimension `dim`.
void fill_chunk(BoundKernel& bound, Builder builder, Tensor* tensor, size_t dim, Value* chunk,
                int64_t chunks) {
  using enum OpKind;
  const Kernel& kernel = bound.kernel;
  Place place;
  for (int i = 0; i < tensor->rank(); ++i) {
    Range range = free_range(bound, tensor->sizes[i]);
    if (i == static_cast<int>(dim)) {
      Value* length = builder.pointwise(
          Add, {builder.pointwise(FloorDiv, {range.end, kernel.index(chunks)}), kernel.index(1)});
      range.begin = builder.pointwise(Mul, {chunk, length});
      range.end =
          builder.pointwise(Min, {builder.pointwise(Add, {range.begin, length}), range.end});
    }
    // Small tiles, since the check that all blocks make has no use for many threads.
    range.axis->block = i + 1 == tensor->rank() ? 128 : i + 2 == tensor->rank() ? 8 : 1;
    range.axis->tunable = -1;
    const Loop loop = builder.loop(range);
    builder = builder.inside(loop.body());
    place.indices.push_back({loop.range().position, i});
    place.axes.push_back(range.axis);
  }
  place.fill(builder, tensor);
}

}  // namespace

std::optional<BoundKernel> store_if_ranges_tile(BoundKernel& bound, std::vector<Scratch>& scratch,
                                                const Reach& reach, int processor_count) {
  const std::optional<Batch> batch = batch_of(bound, reach);
  if (!batch) return std::nullopt;
  Kernel& kernel = bound.kernel;
  Tensor* tensor = reach.access.tensor();
  Tensor* flag = add_scratch(bound, scratch, {"ranges_tile", DType::Bool});
  double elements = 1;
  for (Value* size : tensor->sizes)
    elements *= static_cast<double>(likely_length({kernel.index(0), size}));
  const double worth =
      elements / kLeastElementsOfBound / static_cast<double>(likely_length(batch->sequences.range));
  const auto chunks = static_cast<int64_t>(std::clamp<double>(worth, 1, processor_count));

  BoundKernel check = side_kernel(bound, "gaps", [&] {
    ValueMap map;
    Builder builder = open_root(kernel, {{kernel.index(0), kernel.index(chunks)}}, map);
    Value* chunk = kernel.body().args[0];
    Value* size = bound.value_of(bound.expr_of(tensor->sizes[batch->dim]));
    Value* tiles = check_ranges(bound, builder, *batch, size);
    builder.store(flag, {}, tiles, builder.pointwise(OpKind::Eq, {chunk, kernel.index(0)}));
    fill_chunk(bound, builder.inside(builder.begin_if(tiles)->regions[1]), tensor, batch->dim,
               chunk, chunks);
  });

  std::vector<Op*> first;
  Value* tiles = Builder(kernel, first, kernel.loc).load(flag, {}, {});
  kernel.body().ops.insert(kernel.body().ops.begin(), first[0]);
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap&) {
    if (op != reach.access.op) return false;
    Op* branch = builder.begin_if(tiles);
    builder.inside(branch->regions[0])
        .store(tensor, indices_of(op), reach.access.value(), reach.access.mask());
    branch->regions[1].ops.push_back(op);
    return true;
  });
  return check;
}

}  // namespace deuteron::autodiff
