#include "frontend/tensors.h"

#include <algorithm>
#include <utility>

namespace deuteron::frontend {
namespace {

bool is_tile(const ir::Axis* axis) { return is_real(axis) && !is_slice(axis); }

/// `x` with leading dimensions of size 1.
Tensor pad(Tensor x, size_t rank) {
  x.dims.insert(x.dims.begin(), rank - x.shape.size(), -1);
  x.shape.insert(x.shape.begin(), rank - x.shape.size(), nullptr);
  return x;
}

/// `x` with each axis where `shape` has it, if `shape` has them all in the same order.
std::optional<Tensor> place_by_identity(const Tensor& x, const Shape& shape) {
  Tensor placed = splat(x.value, Shape(shape.size()));
  int at = static_cast<int>(shape.size());
  for (int i = x.rank() - 1; i >= 0; --i) {
    if (x.shape[i] == nullptr) continue;
    while (--at >= 0 && shape[at] != x.shape[i]) {
    }
    if (at < 0) return std::nullopt;
    placed.shape[at] = x.shape[i];
    placed.dims[at] = x.dims[i];
  }
  return placed;
}

/// `x` at the rank of `shape`. Slices of one length share an axis by chance, so their identity
/// counts only where PyTorch's alignment would fail.
Tensor align(const Tensor& x, const Shape& shape) {
  if (x.shape.size() == shape.size()) return x;
  const Tensor padded = pad(x, shape.size());
  for (size_t i = 0; i < shape.size(); ++i) {
    ir::Axis* axis = padded.shape[i];
    if (is_tile(axis) ? axis != shape[i] : !unify(axis, shape[i])) {
      return place_by_identity(x, shape).value_or(padded);
    }
  }
  return padded;
}

/// Renumbers `x.dims` for a value that has lost its dimension `inner`.
void drop_inner(Tensor& x, int inner) {
  for (int& other : x.dims) other = other == inner ? -1 : other - (other > inner ? 1 : 0);
}

}  // namespace

Tensor splat(ir::Value* scalar, const Shape& shape) {
  return {scalar, shape, std::vector<int>(shape.size(), -1)};
}

Tensor dense(ir::Value* value, const Shape& shape) {
  Tensor x{value, shape};
  int next = 0;
  for (const ir::Axis* axis : shape) x.dims.push_back(is_real(axis) ? next++ : -1);
  return x;
}

Shape real_axes(Shape shape) {
  std::erase_if(shape, [](const ir::Axis* axis) { return !is_real(axis); });
  return shape;
}

bool is_empty(const Shape& shape) {
  return std::find(shape.begin(), shape.end(), empty_axis()) != shape.end();
}

Tensor iota(Device& device, ir::Axis* axis, DType dtype) {
  return dense(is_real(axis) ? device.builder().iota(axis, dtype)
                             : device.kernel.constant(dtype, int64_t{0}),
               {axis});
}

ir::Value* materialize(Device& device, const Tensor& x, const std::vector<bool>& wanted) {
  Shape axes;
  ir::Ints dims(x.value->type.rank());
  for (int i = 0; i < x.rank(); ++i) {
    if (x.dims[i] >= 0) dims[x.dims[i]] = static_cast<int64_t>(axes.size());
    if (wanted[i] && is_real(x.shape[i])) axes.push_back(x.shape[i]);
  }
  return device.builder().broadcast(x.value, axes, dims);
}

ir::Value* materialize(Device& device, const Tensor& x) {
  return materialize(device, x, std::vector<bool>(x.shape.size(), true));
}

int64_t fixed_lanes(const ir::Axis* axis) {
  if (axis == nullptr) return 1;
  if (axis->factors.empty()) return axis->length == nullptr ? axis->block : 0;
  int64_t lanes = 1;
  for (const ir::Axis* factor : axis->factors) lanes *= fixed_lanes(factor);
  return lanes;
}

void retag(Device& device, Tensor& x, int dim, ir::Axis* axis) {
  const int inner = x.dims[dim];
  if (inner >= 0 && x.shape[dim] != axis) {
    Shape axes = x.value->type.axes;
    axes[inner] = axis;
    if (has_one_lane(x.shape[dim])) {
      axes.erase(axes.begin() + inner);
      drop_inner(x, inner);
    }
    x.value = device.builder().reshape(x.value, axes);
  }
  x.shape[dim] = axis;
}

std::optional<ir::Axis*> unify(ir::Axis* a, ir::Axis* b) {
  if (a == b || b == nullptr) return a;
  if (has_one_lane(a)) return a != nullptr && has_one_lane(b) ? a : b;
  if (has_one_lane(b)) return a;
  // A constant size matches a tile whose block size is fixed at it.
  if (fixed_lanes(a) == fixed_lanes(b) && fixed_lanes(a) > 0 && is_slice(a) != is_slice(b)) {
    return is_slice(a) ? b : a;
  }
  return std::nullopt;
}

Tensors broadcast(Device& device, Tensors tensors) {
  int rank = 0;
  for (const Tensor& x : tensors) rank = std::max(rank, x.rank());
  Shape shape(rank);
  Tensors aligned = tensors;
  for (int next = rank; next >= 0; --next) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].rank() != next) continue;
      aligned[i] = align(tensors[i], shape);
      const Shape before = shape;
      for (int dim = 0; dim < rank; ++dim) {
        const std::optional<ir::Axis*> axis = unify(shape[dim], aligned[i].shape[dim]);
        if (axis) {
          shape[dim] = *axis;
          continue;
        }
        throw device.host
            .error(Code::Shape, fmt("the shapes {} and {} do not broadcast", describe(before),
                                    describe(tensors[i].shape)))
            .help(
                "each dimension needs the same tile or size on both sides; add missing ones with "
                "None");
      }
    }
  }
  for (Tensor& x : aligned) {
    for (int dim = 0; dim < rank; ++dim) retag(device, x, dim, shape[dim]);
  }
  return aligned;
}

Tensor broadcast_to(Device& device, const Tensor& x, const Shape& shape) {
  Tensor result = x;
  while (result.shape.size() > shape.size() && has_one_lane(result.shape[0])) {
    result = squeeze(device, result, 0);
  }
  bool fits = result.shape.size() <= shape.size();
  if (fits) result = align(result, shape);
  for (int dim = 0; fits && dim < result.rank(); ++dim) {
    fits = has_one_lane(result.shape[dim]) || unify(shape[dim], result.shape[dim]) == shape[dim];
    if (fits) retag(device, result, dim, shape[dim]);
  }
  if (!fits) {
    throw device.host
        .error(Code::Shape, fmt("a tensor of shape {} does not fit the shape {}", describe(x.shape),
                                describe(shape)))
        .help("each dimension needs the same tile or size, or the size 1");
  }
  result.weak = false;
  return result;
}

Tensor map(Device& device, OpKind kind, Tensors operands) {
  const bool weak =
      std::all_of(operands.begin(), operands.end(), [](const Tensor& x) { return x.weak; });
  operands = broadcast(device, std::move(operands));
  Tensor result = splat(nullptr, operands[0].shape);
  result.weak = weak;
  std::vector<bool> varies(result.shape.size());
  const Tensor* first_tile = nullptr;
  bool agree = true;
  for (const Tensor& x : operands) {
    if (x.value->is_scalar()) continue;
    if (first_tile == nullptr) first_tile = &x;
    agree = agree && x.dims == first_tile->dims;
    for (int i = 0; i < x.rank(); ++i) varies[i] = varies[i] || x.dims[i] >= 0;
  }
  for (int i = 0, next = 0; i < result.rank(); ++i) {
    if (varies[i]) result.dims[i] = agree ? first_tile->dims[i] : next++;
  }
  std::vector<ir::Value*> values;
  for (const Tensor& x : operands) {
    values.push_back(agree || x.value->is_scalar() ? x.value : materialize(device, x, varies));
  }
  result.value = device.emit(kind, values);
  return result;
}

Tensor cast(Device& device, Tensor x, DType dtype) {
  x.value = device.cast(x.value, dtype);
  return x;
}

Tensor permute(const Tensor& x, const std::vector<int>& order) {
  Tensor result = x;
  for (int i = 0; i < x.rank(); ++i) {
    result.shape[i] = x.shape[order[i]];
    result.dims[i] = x.dims[order[i]];
  }
  return result;
}

Tensor unsqueeze(Tensor x, int dim) {
  x.shape.insert(x.shape.begin() + dim, nullptr);
  x.dims.insert(x.dims.begin() + dim, -1);
  x.weak = false;
  return x;
}

Tensor squeeze(Device& device, const Tensor& x, int dim) {
  Tensor result = x;
  retag(device, result, dim, nullptr);
  result.shape.erase(result.shape.begin() + dim);
  result.dims.erase(result.dims.begin() + dim);
  return result;
}

std::optional<Tensor> as_scalar(Device& device, Tensor x) {
  if (!std::all_of(x.shape.begin(), x.shape.end(), has_one_lane)) return std::nullopt;
  while (x.rank() > 0) x = squeeze(device, x, 0);
  return x;
}

Tensor extract(Device& device, const Tensor& x, int dim, int64_t begin, ir::Axis* axis,
               int64_t step) {
  if (axis == x.shape[dim] && begin == 0 && step == 1) return x;
  Tensor result = x;
  result.shape[dim] = axis;
  const int inner = x.dims[dim];
  if (inner < 0) return result;
  if (axis == empty_axis())
    return splat(device.kernel.constant(x.dtype(), int64_t{0}), result.shape);
  Shape axes;
  std::vector<ir::Index> indices;
  for (int i = 0; i < x.value->type.rank(); ++i) {
    ir::Axis* kept = i == inner ? axis : x.value->type.axes[i];
    indices.push_back({device.kernel.index(i == inner ? begin : 0)});
    if (kept == nullptr) continue;
    indices.back().dim = static_cast<int>(axes.size());
    indices.back().step = i == inner ? step : 1;
    axes.push_back(kept);
  }
  if (axis == nullptr) drop_inner(result, inner);
  result.value = device.builder().extract(x.value, indices, axes);
  return result;
}

Tensor gather(Device& device, Tensor x, int dim, Tensor index) {
  for (int i = 0; i < x.rank(); ++i) {
    if (i == dim) continue;
    const std::optional<ir::Axis*> axis = unify(x.shape[i], index.shape[i]);
    if (!axis) {
      throw device.host
          .error(Code::Shape, fmt("indices of shape {} do not fit a tensor of shape {}",
                                  describe(index.shape), describe(x.shape)))
          .help(fmt("each dimension but {} needs the same tile or size, or the size 1", dim));
    }
    retag(device, x, i, *axis);
    retag(device, index, i, *axis);
  }
  if (is_empty(index.shape))
    return splat(device.kernel.constant(x.dtype(), int64_t{0}), index.shape);
  if (x.shape[dim] == empty_axis()) {
    throw device.host.error(Code::Index, "a dimension of size 0 has nothing to gather")
        .help("test the size first");
  }
  if (x.dims[dim] < 0) return {x.value, index.shape, x.dims};
  Tensor result = splat(nullptr, index.shape);
  std::vector<bool> varies(x.rank());
  std::vector<ir::Index> indices(x.value->type.rank());
  Shape axes;
  for (int i = 0; i < x.rank(); ++i) {
    varies[i] = index.dims[i] >= 0 || (i != dim && x.dims[i] >= 0);
    if (!varies[i]) continue;
    result.dims[i] = static_cast<int>(axes.size());
    axes.push_back(index.shape[i]);
    if (x.dims[i] >= 0) indices[x.dims[i]] = {device.kernel.index(0), result.dims[i]};
  }
  index = cast(device, index, device.kernel.index_dtype);
  indices[x.dims[dim]] = {index.value->is_scalar() ? index.value
                                                   : materialize(device, index, varies)};
  result.value = device.builder().extract(x.value, indices, axes);
  return result;
}

}  // namespace deuteron::frontend
