// The shapes of device tensors: broadcasting, reshaping and masks. No dtype is promoted here.
#pragma once

#include <optional>
#include <vector>

#include "frontend/device.h"

namespace deuteron::frontend {

using Tensors = std::vector<Tensor>;

/// A Python number that lives on the device.
inline Tensor weak_scalar(ir::Value* value) { return {value, {}, {}, true}; }

/// `scalar` in every lane.
Tensor splat(ir::Value* scalar, const Shape& shape);

/// The tensor whose `value` has all the real axes of `shape`, in order.
Tensor dense(ir::Value* value, const Shape& shape);
Shape real_axes(Shape shape);
bool is_empty(const Shape& shape);

/// 0, 1, 2, ... along `axis`.
Tensor iota(Device& device, ir::Axis* axis, DType dtype);

/// `x` as a value that has the axes of the dimensions `wanted`, which include all that it varies
/// on.
ir::Value* materialize(Device& device, const Tensor& x, const std::vector<bool>& wanted);
ir::Value* materialize(Device& device, const Tensor& x);

/// The number of lanes of an axis; 0 if the schedule or the launch decides it.
int64_t fixed_lanes(const ir::Axis* axis);

/// The axis that two broadcast to.
std::optional<ir::Axis*> unify(ir::Axis* a, ir::Axis* b);

/// Gives dimension `dim` another axis: one of as many lanes, or any if it has only one.
void retag(Device& device, Tensor& x, int dim, ir::Axis* axis);

/// Brings tensors to one shape. Those of lower rank align by their tile axes, or else to the right.
Tensors broadcast(Device& device, Tensors tensors);
Tensor broadcast_to(Device& device, const Tensor& x, const Shape& shape);

/// A pointwise op on operands whose dtypes already suit it.
Tensor map(Device& device, OpKind kind, Tensors operands);
Tensor cast(Device& device, Tensor x, DType dtype);

Tensor permute(const Tensor& x, const std::vector<int>& order);
Tensor unsqueeze(Tensor x, int dim);

/// Drops a dimension of size 1.
Tensor squeeze(Device& device, const Tensor& x, int dim);

/// `x` without its dimensions, if it has just one element.
std::optional<Tensor> as_scalar(Device& device, Tensor x);
inline bool has_one_lane(const ir::Axis* axis) { return axis == nullptr || axis->block == 1; }

/// The lanes `begin`, `begin + step`, ... of `dim`, as many as `axis` has. Those that `x`
/// lacks or masks are unspecified.
Tensor extract(Device& device, const Tensor& x, int dim, int64_t begin, ir::Axis* axis,
               int64_t step = 1);

/// `torch.take_along_dim`: `index` has the rank of `x`, and their other dimensions broadcast.
Tensor gather(Device& device, Tensor x, int dim, Tensor index);

// Reshaping: see reshape.cpp.

/// The axes that are no products, in row-major order; `axis` itself if it is none.
Shape factors_of(ir::Axis* axis);

/// A size: a constant times the block sizes of some tile axes.
struct Extent {
  int64_t factor = 1;
  Shape tiles;
};
Extent extent_of(const Shape& shape);
ir::Axis* axis_of(Device& device, const Extent& extent);

/// One extent may have the factor -1.
Tensor reshape(Device& device, const Tensor& x, std::vector<Extent> extents);

// Masks: see masks.cpp.

/// Of an axis with a fixed block: a number that divides the count of its valid lanes in every tile.
int64_t valid_multiple(const Device& device, const ir::Axis* axis);

/// Which lanes of `dim` are valid, for whatever reason, as bools of `shape`; nothing if all are.
std::optional<Tensor> valid_lanes(Device& device, const Shape& shape, int dim);

/// The part of `valid_lanes` that the IR's own masks do not cover: that of reshaped and of jagged
/// axes. It may vary along other dimensions too.
std::optional<Tensor> product_mask(Device& device, const Shape& shape, int dim);

/// `product_mask` of the dimensions `chosen`. A load may lack all the parents of a jagged axis, and
/// then reads the lanes that any of them has.
std::optional<Tensor> access_mask(Device& device, const Shape& shape,
                                  const std::vector<bool>& chosen, bool is_load);

/// `x`, with `filler` in the lanes that `product_mask` rules out.
Tensor fill_masked(Device& device, const Tensor& x, int dim, ir::Number filler);

/// `fill_masked` with zeros along the inner dimensions of a matrix product. One operand may lack
/// the parents of a jagged axis.
void zero_inner_lanes(Device& device, Tensor& a, Tensor& b);

}  // namespace deuteron::frontend
