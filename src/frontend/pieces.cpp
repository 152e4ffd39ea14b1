#include "frontend/pieces.h"

#include <algorithm>
#include <utility>

#include "frontend/creation.h"
#include "frontend/indexing.h"

namespace deuteron::frontend {
namespace {

/// Whether an axis has all its lanes in every tile. The inner parts of a tile count too: they
/// lack lanes only in the tile's last group, and those read as 0.
bool is_whole(const Device& device, ir::Axis* axis) {
  const auto part = device.parts.find(axis);
  if (part != device.parts.end())
    return part->second.stride * axis->block < part->second.whole->block;
  return !is_real(axis) || (axis->block > 0 && valid_multiple(device, axis) == axis->block);
}

Tensor slice_of(Context& context, const Tensor& x, int dim, const Slice& slice) {
  Device& device = *context.device;
  const Lanes lanes(context, x, dim, "slice");
  const SliceLanes range = slice_lanes(context, slice, integer(lanes.size()));
  const std::optional<int64_t> begin = range.begin->as_int();
  if (begin && (range.axis == nullptr || is_slice(range.axis))) {
    context.pin(range.axis);
    return lanes.part(*begin, fixed_lanes(range.axis), range.step);
  }
  const Tensor steps =
      map(device, OpKind::Mul,
          {iota(device, range.axis, range.begin->dtype()), index_number(device, range.step)});
  return select_lanes(context, lanes.part(0, lanes.size()), dim,
                      map(device, OpKind::Add, {splat(range.begin, {}), steps}));
}

Tensor indexed(Context& context, const Tensor& x, int dim, const Value& item) {
  Device& device = *context.device;
  if (const auto* slice = item.as<Slice>()) return slice_of(context, x, dim, *slice);
  const std::optional<int64_t> literal = item.is<Expr>() && item.get<Expr>().type == DType::I64
                                             ? as_int(item.get<Expr>())
                                             : std::nullopt;
  // Every tile has its first lane.
  if (literal == 0 && x.shape[dim] != empty_axis()) {
    return squeeze(device,
                   extract(device, fill_masked(device, x, dim, int64_t{0}), dim, 0, nullptr), dim);
  }
  const auto* tile = item.as<Tile>();
  if (tile != nullptr && is_real(x.shape[dim]) && !is_slice(x.shape[dim])) {
    throw context
        .error(Code::Index, fmt("{} cannot be indexed by a tile along a tile", describe(x)))
        .help("write ':' there; a device tensor holds one tile, whose lanes count from 0");
  }
  if (literal) return Lanes(context, x, dim, "index").at(*literal);
  const Tensor index = tile == nullptr ? index_tensor(context, item) : tile_indices(device, *tile);
  const Lanes lanes(context, x, dim, "index");
  return select_lanes(context, lanes.part(0, lanes.size()), dim, index);
}

}  // namespace

Lanes::Lanes(Context& context, Tensor x, int dim, std::string_view what)
    : context_(&context), x_(std::move(x)), dim_(dim) {
  Device& device = *context.device;
  ir::Axis* axis = x_.shape[dim];
  bool has_parts = false;
  for (ir::Axis* factor : factors_of(axis)) {
    has_parts = has_parts || device.parts.contains(factor);
    context.pin(factor);
    if (is_whole(device, factor)) continue;
    throw context
        .error(Code::Index, fmt("cannot {} a device tensor of shape {} along {}: {}", what,
                                describe(x_.shape), axis->name,
                                factor->block == 0 ? "the compiler chooses its length"
                                                   : "its last tile may be partial"))
        .help(
            "load that dimension with ':', index the host tensor instead, or give dl.tile a "
            "constant block_size that divides the loop's length");
  }
  size_ = fixed_lanes(axis);
  if (has_parts) x_ = fill_masked(device, x_, dim, int64_t{0});
}

Tensor Lanes::part(int64_t begin, int64_t length, int64_t step) const {
  Device& device = *context_->device;
  ir::Axis* axis = device.slice(length);
  if (length > size_) check_allocation(*context_, {axis});
  return extract(device, x_, dim_, begin, axis, step);
}

Tensor Lanes::at(int64_t index) const {
  if (index < -size_ || index >= size_) {
    throw context_
        ->error(Code::Index, fmt("the index {} is outside a dimension of size {}", index, size_))
        .help("lanes count from 0, or from the end, which is -1");
  }
  return squeeze(*context_->device, part(index < 0 ? index + size_ : index, 1), dim_);
}

Tensor gather_lanes(Context& context, const Tensor& x, int dim, const Tensor& index) {
  Device& device = *context.device;
  ir::Axis* axis = x.shape[dim];
  context.pin(axis);
  Tensor lanes = cast(device, index, device.kernel.index_dtype);
  if (is_real(axis) && is_slice(axis)) {
    lanes = map(device, OpKind::Select,
                {map(device, OpKind::Lt, {lanes, index_number(device, 0)}),
                 map(device, OpKind::Add, {lanes, index_number(device, axis->block)}), lanes});
  }
  return gather(device, x, dim, lanes);
}

Tensor select_lanes(Context& context, const Tensor& x, int dim, const Tensor& index) {
  Tensor source = x;
  Tensor lanes = index.rank() == 0 ? unsqueeze(index, 0) : index;
  for (int i = 1; i < lanes.rank(); ++i) source = unsqueeze(source, dim + 1);
  for (int i = 0; i < dim; ++i) lanes = unsqueeze(lanes, 0);
  while (lanes.rank() < source.rank()) lanes = unsqueeze(lanes, lanes.rank());
  const Tensor result = gather_lanes(context, source, dim, lanes);
  return index.rank() == 0 ? squeeze(*context.device, result, dim) : result;
}

Tensor lane_numbers(Device& device, const Shape& shape, int dim) {
  const Tensor lanes = iota(device, shape[dim], device.kernel.index_dtype);
  Tensor result = splat(lanes.value, Shape(shape.size()));
  result.shape[dim] = shape[dim];
  result.dims[dim] = lanes.dims[0];
  return result;
}

Tensor concatenate(Context& context, const Tensors& tensors, int dim) {
  Device& device = *context.device;
  std::vector<Lanes> pieces;
  int64_t total = 0;
  for (const Tensor& x : tensors)
    total += pieces.emplace_back(context, x, dim, "concatenate").size();
  std::optional<Tensor> result;
  int64_t begin = 0;
  for (const Lanes& piece : pieces) {
    if (piece.size() == 0) continue;
    const Tensor placed = piece.part(-begin, total);
    if (result) {
      const Tensor is_earlier =
          map(device, OpKind::Lt,
              {lane_numbers(device, placed.shape, dim), index_number(device, begin)});
      result = map(device, OpKind::Select, {is_earlier, *result, placed});
    } else {
      result = placed;
    }
    begin += piece.size();
  }
  return result.value_or(tensors[0]);
}

Tensor subscript(Context& context, const Tensor& x, const Value& subscript) {
  const auto* list = subscript.as<Sequence>();
  if (list != nullptr && list->kind == Sequence::Kind::List &&
      std::any_of(list->items->begin(), list->items->end(),
                  [](const Value& item) { return item.is_scalar(); })) {
    throw context.error(Code::Index, "a device tensor cannot be indexed by a list of ints")
        .help("use an index tensor, or torch.stack the lanes");
  }
  const Values items = expand_subscript(context, subscript, x.rank());
  const auto is_gather = [](const Value& item) {
    return item.is<Tensor>() && item.get<Tensor>().rank() > 0;
  };
  if (std::count_if(items.begin(), items.end(), is_gather) > 1) {
    throw context.error(Code::Index, "a device tensor takes one index tensor at a time")
        .help("use torch.gather, or index the host tensor that it was loaded from");
  }
  Tensor result = x;
  int dim = 0;
  for (const Value& item : items) {
    const int later = result.rank() - dim - (item.is<None>() ? 0 : 1);
    if (item.is<None>()) {
      result = unsqueeze(result, dim);
    } else if (!is_full_slice(item)) {
      result = indexed(context, result, dim, item);
    }
    dim = result.rank() - later;
  }
  return result;
}

}  // namespace deuteron::frontend
