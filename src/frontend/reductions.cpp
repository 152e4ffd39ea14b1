#include "frontend/reductions.h"

#include <algorithm>
#include <functional>

#include "frontend/arithmetic.h"

namespace deuteron::frontend {
namespace {

Tensor reduce_one(Device& device, OpKind combiner, Tensor x, int dim) {
  const ir::Number identity = ir::identity_of(combiner, x.dtype());
  if (x.shape[dim] == empty_axis()) {
    if (combiner == OpKind::Max || combiner == OpKind::Min) {
      throw device.host.error(Code::Shape, "a dimension of size 0 has no maximum or minimum")
          .help("return early from the host code if the input is empty");
    }
    x = splat(device.kernel.constant(x.dtype(), identity), x.shape);
  } else if (x.shape[dim] != nullptr) {
    x = fill_masked(device, x, dim, identity);
    if (x.dims[dim] < 0) x = dense(materialize(device, x), x.shape);
    const int inner = x.dims[dim];
    x.value = device.builder().reduce(combiner, x.value, inner);
    for (int& other : x.dims) other = other == inner ? -1 : other - (other > inner ? 1 : 0);
  }
  x.shape[dim] = nullptr;
  return x;
}

Shape with_matrix(Shape batch, ir::Axis* rows, ir::Axis* columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

[[noreturn]] void refuse_dot(Context& context, std::string_view why, const Tensor& a,
                             const Tensor& b, std::string_view help) {
  throw context
      .error(Code::DotShape,
             fmt("{} in the product of {} and {}", why, describe(a.shape), describe(b.shape)))
      .help(help);
}

/// The leading dimensions of a product.
Shape batch_of(Context& context, const Tensor& a, const Tensor& b) {
  Shape batch(std::max(a.rank(), b.rank()) - 2);
  for (const Tensor* x : {&a, &b}) {
    for (int i = 0; i < x->rank() - 2; ++i) {
      ir::Axis*& axis = batch[batch.size() - (x->rank() - 2) + i];
      const std::optional<ir::Axis*> both = unify(axis, x->shape[i]);
      if (!both) {
        refuse_dot(context, "batch dimensions differ", a, b, "index both with the same tile");
      }
      axis = *both;
    }
  }
  return batch;
}

Tensor expand_matrix(Device& device, Tensor x, const Shape& shape) {
  while (x.shape.size() < shape.size()) x = unsqueeze(x, 0);
  return broadcast_to(device, x, shape);
}

/// The IR's dot has one batch axis at most, so several are merged.
ir::Value* dot_operand(Device& device, const Tensor& x) {
  const Shape batch(x.shape.begin(), x.shape.end() - 2);
  ir::Value* value = materialize(device, x);
  if (real_axes(batch).size() <= 1) return value;
  return device.builder().reshape(
      value, {device.product(real_axes(batch)), x.shape[x.rank() - 2], x.shape.back()});
}

}  // namespace

Tensor lanes_along(Device& device, const Shape& shape, int dim) {
  const Tensor lanes = iota(device, shape[dim], device.kernel.index_dtype);
  Tensor placed = splat(lanes.value, shape);
  placed.dims[dim] = lanes.dims[0];
  return placed;
}

Tensor reduce(Device& device, OpKind combiner, Tensor x, const std::vector<int>& dims) {
  std::vector<int> order = dims;
  std::sort(order.begin(), order.end(), std::greater{});
  for (const int dim : order) x = reduce_one(device, combiner, x, dim);
  x.weak = false;
  return x;
}

DType product_type(const Tensor& a, const Tensor& b) {
  const DType dtype = promote(a.dtype(), b.dtype());
  // An 8-bit float does not hold every 8-bit integer.
  return ir::is_fp8(dtype) && a.dtype() != b.dtype() ? DType::F16 : dtype;
}

DType accumulator_type(Context& context, const Tensor& a, const Tensor& b) {
  require_numbers(context, a.dtype());
  require_numbers(context, b.dtype());
  const DType dtype = product_type(a, b);
  if (ir::is_float(dtype)) return compute_type(dtype);
  if (dtype == DType::I8) return DType::I32;
  throw context.error(Code::Type, fmt("a matrix product cannot take {}", torch_name(dtype)))
      .help("convert the operands to a float dtype or to int8");
}

Tensor dot(Context& context, Tensor a, Tensor b, const std::optional<Tensor>& acc) {
  Device& device = *context.device;
  if (a.rank() < 2 || b.rank() < 2) {
    refuse_dot(context, "an operand is no matrix", a, b, "add a dimension with None");
  }
  const DType wide = accumulator_type(context, a, b);
  const DType narrow = product_type(a, b);
  ir::Axis* left = a.shape.back();
  ir::Axis* right = b.shape[b.rank() - 2];
  const std::optional<ir::Axis*> depth = unify(left, right);
  if (!depth || has_one_lane(left) != has_one_lane(right)) {
    refuse_dot(context, "inner dimensions differ", a, b,
               "index both inner dimensions with the same tile");
  }
  const Shape batch = batch_of(context, a, b);
  ir::Axis* rows = a.shape[a.rank() - 2];
  ir::Axis* columns = b.shape.back();
  const Shape shape = with_matrix(batch, rows, columns);
  const int inner = static_cast<int>(batch.size()) + 1;
  a = expand_matrix(device, cast(device, a, narrow), with_matrix(batch, rows, *depth));
  b = expand_matrix(device, cast(device, b, narrow), with_matrix(batch, *depth, columns));
  const Tensor start = acc ? broadcast_to(device, cast(device, *acc, wide), shape)
                           : splat(device.kernel.constant(wide, int64_t{0}), shape);

  if (!is_real(rows) || !is_real(columns) || !is_real(*depth) || is_empty(batch)) {
    const Tensor products = map(
        device, OpKind::Mul,
        {unsqueeze(cast(device, a, wide), inner + 1), unsqueeze(cast(device, b, wide), inner - 1)});
    const Tensor sums = squeeze(device, reduce(device, OpKind::Add, products, {inner}), inner);
    return acc ? map(device, OpKind::Add, {start, sums}) : sums;
  }
  zero_inner_lanes(device, a, b);
  ir::Value* lhs = dot_operand(device, a);
  ir::Value* rhs = dot_operand(device, b);
  ir::Value* result =
      device.builder().dot(lhs, rhs, dot_operand(device, start),
                           narrow == DType::F32 ? context.host.options.dot_precision : "ieee");
  if (result->type.axes != real_axes(shape)) {
    result = device.builder().reshape(result, real_axes(shape));
  }
  return dense(result, shape);
}

Tensor wide_matmul(Context& context, const Tensor& a, const Tensor& b) {
  Device& device = *context.device;
  Tensor result =
      dot(context, a.rank() == 1 ? unsqueeze(a, 0) : a, b.rank() == 1 ? unsqueeze(b, 1) : b);
  if (a.rank() == 1) result = squeeze(device, result, result.rank() - 2);
  if (b.rank() == 1) result = squeeze(device, result, result.rank() - 1);
  return result;
}

Tensor matmul(Context& context, const Tensor& a, const Tensor& b) {
  return cast(*context.device, wide_matmul(context, a, b), product_type(a, b));
}

}  // namespace deuteron::frontend
