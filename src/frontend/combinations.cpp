#include "frontend/combinations.h"

#include <algorithm>
#include <set>
#include <utility>

namespace deuteron::frontend {
namespace {

std::vector<ir::Value*> materialize_all(Device& device, const Tensors& tensors) {
  std::vector<ir::Value*> tiles;
  for (const Tensor& x : tensors) tiles.push_back(materialize(device, x));
  return tiles;
}

int real_dim(const Shape& shape, int dim) {
  return static_cast<int>(std::count_if(shape.begin(), shape.begin() + dim, is_real));
}

/// Moves what does not depend on the region's arguments, such as a load of a scalar, out of it.
void hoist_invariants(Device& device, ir::Region& body) {
  std::set<const ir::Value*> varying(body.args.begin(), body.args.end());
  for (ir::Op* op : std::exchange(body.ops, {})) {
    const bool is_scalar_op = op->regions.empty() && op->results.size() == 1 &&
                              op->kind != OpKind::Atomic && op->result()->is_scalar();
    const bool varies = std::any_of(op->operands.begin(), op->operands.end(),
                                    [&](const ir::Value* x) { return varying.contains(x); });
    if (!is_scalar_op || (varies && !ir::is_pointwise(op->kind))) {
      throw Error(Code::Unsupported, op->loc,
                  "a combining function can only compute pointwise on its arguments")
          .note(device.host.loc, "it is used here")
          .help("choose with torch.where, and load, store and loop outside the function");
    }
    if (varies) varying.insert(op->result());
    (varies ? body.ops : *device.ops).push_back(op);
  }
}

/// Fills the region of the latest op, and gives the op's results.
Tensors finish(Device& device, ir::Combination made, const Shape& shape, const Combiner& combiner) {
  Tensors earlier;
  Tensors later;
  for (size_t i = 0; i < made.op->operands.size(); ++i) {
    earlier.push_back(splat(made.earlier(i), {}));
    later.push_back(splat(made.later(i), {}));
  }
  device.ops->pop_back();
  std::vector<ir::Op*>* outer = std::exchange(device.ops, &made.body().ops);
  for (const Tensor& x : combiner(earlier, later)) made.body().yields.push_back(x.value);
  device.ops = outer;
  hoist_invariants(device, made.body());
  device.ops->push_back(made.op);
  Tensors results;
  for (ir::Value* result : made.op->results) results.push_back(dense(result, shape));
  return results;
}

/// `combiner` for values that come with one more: whether they count.
Combiner skipping_invalid(Device& device, const Combiner& combiner) {
  return [&device, combiner](const Tensors& earlier, const Tensors& later) {
    Tensors both = combiner({earlier.begin(), earlier.end() - 1}, {later.begin(), later.end() - 1});
    for (size_t i = 0; i < both.size(); ++i) {
      both[i] = map(device, OpKind::Select, {later.back(), both[i], earlier[i]});
      both[i] = map(device, OpKind::Select, {earlier.back(), both[i], later[i]});
    }
    both.push_back(map(device, OpKind::Or, {earlier.back(), later.back()}));
    return both;
  };
}

/// An axis with the lanes of a tile axis, which the IR does not mask.
ir::Axis* unmasked_axis(Device& device, ir::Axis* axis) {
  for (ir::Axis* known : device.kernel.axes) {
    if (known->factors == Shape{axis}) return known;
  }
  axis->observable = true;
  return device.kernel.add_axis(
      {.name = axis->name + "_all", .observable = true, .factors = {axis}});
}

}  // namespace

Tensors scan(Device& device, const Tensors& tensors, int dim, bool reverse,
             const Combiner& combiner) {
  const Shape& shape = tensors[0].shape;
  if (!is_real(shape[dim]) || is_empty(shape)) return tensors;
  std::vector<ir::Value*> tiles = materialize_all(device, tensors);
  const std::optional<Tensor> valid = product_mask(device, shape, dim);
  if (valid) tiles.push_back(materialize(device, *valid));
  Tensors results = finish(device, device.builder().scan(tiles, real_dim(shape, dim), reverse),
                           shape, valid ? skipping_invalid(device, combiner) : combiner);
  results.resize(tensors.size());
  return results;
}

Tensors fold_lanes(Device& device, Tensors tensors, int dim, const Tensors& fillers,
                   const Combiner& combiner) {
  Shape shape = tensors[0].shape;
  ir::Axis* axis = shape[dim];
  if (axis == nullptr) return tensors;
  const bool is_tile = device.loop_over(axis) != nullptr;
  const std::optional<Tensor> valid =
      is_tile ? valid_lanes(device, shape, dim) : product_mask(device, shape, dim);
  for (size_t i = 0; valid && i < tensors.size(); ++i) {
    tensors[i] = map(device, OpKind::Select, {*valid, tensors[i], fillers[i]});
  }
  std::vector<ir::Value*> tiles = materialize_all(device, tensors);
  if (valid && is_tile) {
    shape[dim] = unmasked_axis(device, axis);
    for (ir::Value*& tile : tiles) tile = device.builder().reshape(tile, real_axes(shape));
  }
  shape[dim] = nullptr;
  if (axis != empty_axis()) {
    return finish(device, device.builder().fold(tiles, real_dim(shape, dim)), shape, combiner);
  }
  for (size_t i = 0; i < tensors.size(); ++i) tensors[i] = splat(fillers[i].value, shape);
  return tensors;
}

}  // namespace deuteron::frontend
