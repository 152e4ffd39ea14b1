// Sizes and views, of host tensors and of device tensors.
#include <algorithm>
#include <numeric>

#include "frontend/arithmetic.h"
#include "frontend/builtins.h"
#include "frontend/host_views.h"
#include "frontend/reductions.h"
#include "frontend/transfers.h"

namespace deuteron::frontend {
namespace {

Values sizes_of(Context& context, const Value& x) {
  if (const auto* tensor = x.as<HostTensor>()) return {tensor->sizes.begin(), tensor->sizes.end()};
  Values sizes(rank_of(context, x));
  for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = context.size_of(x.get<Tensor>().shape[i]);
  return sizes;
}

Value product_of(Context& context, const Values& factors) {
  Value result = integer(1);
  for (const Value& factor : factors) result = arithmetic(context, OpKind::Mul, {result, factor});
  return result;
}

const HostTensor& in_memory(Context& context, const Value& x) {
  if (!x.is<HostTensor>()) context.wrong_type("what has strides", "a host tensor", x);
  return x.get<HostTensor>();
}

Value one_or_all(Context& context, const Values& all, const Value& dim, Sequence::Kind kind) {
  if (dim.is<None>()) return make_sequence(all, kind);
  return all[context.dim(dim, static_cast<int>(all.size()))];
}

void add_metadata(BuiltinTable& table) {
  table.add("Tensor.size", [](Call& call) {
    const Values a = call.bind("self dim?");
    return one_or_all(call.context, sizes_of(call.context, a[0]), a[1], Sequence::Kind::Size);
  });
  table.add("Tensor.stride", [](Call& call) {
    const Values a = call.bind("self dim?");
    const Sizes& strides = in_memory(call.context, a[0]).strides;
    return one_or_all(call.context, {strides.begin(), strides.end()}, a[1], Sequence::Kind::Tuple);
  });
  table.add("Tensor.dim Tensor.ndimension",
            [](Call& call) { return integer(rank_of(call.context, call.bind("self")[0])); });
  table.add("numel", [](Call& call) {
    return product_of(call.context, sizes_of(call.context, call.bind("input")[0]));
  });
  table.add("Tensor.element_size", [](Call& call) {
    return integer(ir::size_bytes(dtype_of(call.context, call.bind("self")[0])));
  });
  table.add("is_floating_point", [](Call& call) {
    return boolean(ir::is_float(dtype_of(call.context, call.bind("input")[0])));
  });
  table.add("Tensor.is_contiguous", [](Call& call) {
    return is_contiguous_or_empty(call.context.host, in_memory(call.context, call.bind("self")[0]));
  });
}

Value permuted(const Value& x, const std::vector<int>& order) {
  if (x.is<HostTensor>()) return permute(x.get<HostTensor>(), order);
  return permute(x.get<Tensor>(), order);
}

Value transposed(Context& context, const Value& x, const Value& a, const Value& b) {
  const int rank = rank_of(context, x);
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  const int first = context.dim(a, rank);
  const int second = context.dim(b, rank);
  std::swap(order[first], order[second]);
  return permuted(x, order);
}

Value permute_dims(Call& call) {
  const Values a = call.pack(1).bind("input dims");
  const int rank = rank_of(call.context, a[0]);
  std::vector<int> order;
  for (const Value& dim : call.context.items(a[1])) order.push_back(call.context.dim(dim, rank));
  std::vector<int> each(rank);
  std::iota(each.begin(), each.end(), 0);
  if (!std::is_permutation(order.begin(), order.end(), each.begin(), each.end())) {
    throw call.context
        .error(Code::Shape, fmt("permute must name each of the {} dimensions once", rank))
        .help("to swap just two, use transpose");
  }
  return permuted(a[0], order);
}

Value moved(Call& call) {
  Context& context = call.context;
  const Values a = call.bind("input source destination");
  const int rank = rank_of(context, a[0]);
  const Values sources = context.one_or_more(a[1]);
  const Values places = context.one_or_more(a[2]);
  std::vector<int> order(rank, -1);
  const auto is_placed = [&](int dim) {
    return std::find(order.begin(), order.end(), dim) != order.end();
  };
  bool is_valid = sources.size() == places.size();
  for (size_t i = 0; is_valid && i < sources.size(); ++i) {
    const int source = context.dim(sources[i], rank);
    int& place = order[context.dim(places[i], rank)];
    is_valid = place < 0 && !is_placed(source);
    place = source;
  }
  if (!is_valid) {
    throw context.error(Code::Shape, "movedim needs one destination for each source")
        .help("name no dimension twice");
  }
  for (int dim = 0; dim < rank; ++dim) {
    if (!is_placed(dim)) *std::find(order.begin(), order.end(), -1) = dim;
  }
  return permuted(a[0], order);
}

Value squeezed(Call& call) {
  Context& context = call.context;
  const Values a = call.bind("input dim?");
  const int rank = rank_of(context, a[0]);
  std::vector<bool> chosen(rank, a[1].is<None>());
  if (!a[1].is<None>()) {
    for (const Value& dim : context.one_or_more(a[1])) chosen[context.dim(dim, rank)] = true;
  }
  Value x = a[0];
  for (int dim = rank - 1; dim >= 0; --dim) {
    if (!chosen[dim]) continue;
    if (const auto* tensor = x.as<HostTensor>()) {
      if (context.static_bool(equal(tensor->sizes[dim], integer(1)), "whether this size is 1")) {
        x = select(context.host, *tensor, dim, integer(0));
      }
    } else if (has_one_lane(x.get<Tensor>().shape[dim])) {
      x = squeeze(*context.device, x.get<Tensor>(), dim);
    }
  }
  return x;
}

/// A run-time slice that keeps its size need not become a constant.
Extent extent_within(Context& context, const Shape& shape, const Value& size) {
  for (ir::Axis* axis : real_axes(shape)) {
    if (axis->length == nullptr || !size.is<Expr>()) continue;
    const Host& host = context.host;
    if (host.resolve(context.device->length_of(axis)) == host.resolve(size.get<Expr>()))
      return {1, {axis}};
  }
  return context.extent(size);
}

Value reshaped(Call& call, const Value& x, const Values& sizes) {
  Context& context = call.context;
  if (const auto* tensor = x.as<HostTensor>()) {
    const Sizes all =
        infer_sizes(context.host, *tensor, context.host_ints(make_sequence(sizes), "a size"));
    const View viewed = view(context.host, *tensor, all);
    if (!call.name.starts_with("Tensor.view"))
      return view_or_copy(context, *tensor, viewed.tensor, viewed.is_possible);
    require_layout(context.host, viewed.is_possible,
                   "the strides of this tensor do not allow this view",
                   "use reshape, which copies where it must");
    return viewed.tensor;
  }
  const Tensor tensor = context.tensor(x);
  std::vector<Extent> extents;
  for (const Value& size : sizes) extents.push_back(extent_within(context, tensor.shape, size));
  return reshape(*context.device, tensor, extents);
}

/// The extents of `shape`, with `last` in the place of its last dimension.
std::vector<Extent> with_last(const Shape& shape, const std::vector<Extent>& last) {
  std::vector<Extent> extents;
  for (size_t i = 0; i + 1 < shape.size(); ++i) extents.push_back(extent_of({shape[i]}));
  extents.insert(extents.end(), last.begin(), last.end());
  return extents;
}

/// Unsigned integers as narrower or wider ones, the low bits first.
Tensor regroup_bits(Device& device, Tensor x, DType dtype) {
  const DType wide = std::max(x.dtype(), dtype);
  const int narrow_bytes = ir::size_bytes(std::min(x.dtype(), dtype));
  const int64_t ratio = ir::size_bytes(wide) / narrow_bytes;
  const int rank = x.rank();
  const Shape shape = x.shape;
  const bool widens = dtype == wide;

  if (rank == 0 || (widens && fixed_lanes(shape.back()) % ratio != 0)) {
    throw device.host
        .error(Code::Shape, fmt("a tensor of shape {} cannot be viewed as a dtype of {} bytes",
                                describe(shape), ir::size_bytes(dtype)))
        .help(
            "the last dimension changes by the ratio of the sizes; it must exist, and divide by "
            "it");
  }
  Tensor shifts = map(device, OpKind::Mul,
                      {iota(device, device.slice(ratio), wide),
                       splat(device.kernel.constant(wide, int64_t{8} * narrow_bytes), {})});
  while (shifts.rank() <= rank) shifts = unsqueeze(shifts, 0);
  if (!widens) {
    x = cast(device, map(device, OpKind::Shr, {unsqueeze(x, rank), shifts}), dtype);
    return reshape(device, x, with_last(shape, {{-1}}));
  }
  x = cast(device, reshape(device, x, with_last(shape, {{-1}, {ratio}})), dtype);
  return squeeze(device, reduce(device, OpKind::Add, map(device, OpKind::Shl, {x, shifts}), {rank}),
                 rank);
}

Value reinterpreted(Context& context, const Value& input, DType dtype) {
  if (const auto* x = input.as<HostTensor>()) return view_as_dtype(context.host, *x, dtype);
  Tensor x = context.tensor(input);
  Device& device = *context.device;
  const auto convert = [&](DType to) {
    const bool has_bool = to == DType::Bool || x.dtype() == DType::Bool;
    x.value = has_bool ? device.cast(x.value, to) : device.builder().bitcast(x.value, to);
  };
  x.weak = false;
  if (x.dtype() == dtype) return x;
  const bool resizes = ir::size_bytes(x.dtype()) != ir::size_bytes(dtype);
  if (resizes || dtype == DType::Bool || x.dtype() == DType::Bool)
    convert(ir::bits_type(x.dtype()));
  if (resizes && x.rank() > 0) context.pin(x.shape.back());
  if (resizes) x = regroup_bits(device, x, ir::bits_type(dtype));
  convert(dtype);
  return x;
}

Value flattened(Call& call) {
  Context& context = call.context;
  const Values a = call.bind("input start_dim? end_dim?");
  Values sizes = sizes_of(context, a[0]);
  if (sizes.empty()) sizes.emplace_back(integer(1));
  const auto rank = static_cast<int>(sizes.size());
  const auto first = sizes.begin() + (a[1].is<None>() ? 0 : context.dim(a[1], rank));
  const auto last = sizes.begin() + (a[2].is<None>() ? rank - 1 : context.dim(a[2], rank));
  if (last < first)
    throw context.error(Code::Shape, "start_dim comes after end_dim").help("swap them");
  *first = product_of(context, {first, last + 1});
  sizes.erase(first + 1, last + 1);
  return reshaped(call, a[0], sizes);
}

Value unflattened(Call& call) {
  Context& context = call.context;
  const Values a = call.bind("input dim sizes");
  Values sizes = sizes_of(context, a[0]);
  const Values parts = context.items(a[2]);
  const int dim = context.dim(a[1], static_cast<int>(sizes.size()));
  sizes.insert(sizes.erase(sizes.begin() + dim), parts.begin(), parts.end());
  return reshaped(call, a[0], sizes);
}

Value expanded(Context& context, const Value& x, const Values& sizes) {
  if (const auto* tensor = x.as<HostTensor>()) {
    return expand(context.host, *tensor, context.host_ints(make_sequence(sizes), "a size"));
  }
  const Tensor tensor = context.tensor(x);
  Shape shape;
  for (const Value& size : sizes) {
    const int own = tensor.rank() - static_cast<int>(sizes.size() - shape.size());
    const bool keeps = own >= 0 && size.is<Expr>() && as_int(size.get<Expr>()) == -1;
    shape.push_back(keeps ? tensor.shape[own] : context.axis(size));
  }
  return broadcast_to(*context.device, tensor, shape);
}

Value broadcast_all(Call& call) {
  Context& context = call.context;
  Values all = context.items(call.pack(0).bind("tensors")[0]);
  if (all.empty() || all[0].is<HostTensor>()) {
    Sizes sizes;
    for (const Value& x : all)
      sizes = broadcast_sizes(context.host, sizes, in_memory(context, x).sizes);
    for (Value& x : all) x = expand(context.host, x.get<HostTensor>(), sizes);
    return make_sequence(all);
  }
  Tensors tensors;
  for (const Value& x : all) tensors.push_back(context.tensor(x));
  tensors = broadcast(*context.device, tensors);
  return make_sequence({tensors.begin(), tensors.end()});
}

}  // namespace

void add_view_builtins(BuiltinTable& table) {
  add_metadata(table);
  table.add("permute", permute_dims);
  table.add("transpose swapaxes swapdims", [](Call& call) {
    const Values a = call.bind("input dim0|axis0 dim1|axis1");
    return transposed(call.context, a[0], a[1], a[2]);
  });
  table.add("t", [](Call& call) {
    const Value x = call.bind("input")[0];
    const int rank = rank_of(call.context, x);
    if (rank > 2)
      throw call.context.error(Code::Shape, "t() takes at most two dimensions")
          .help("use transpose");
    return rank < 2 ? x : permuted(x, {1, 0});
  });
  table.add("squeeze", squeezed);
  table.add("unsqueeze", [](Call& call) -> Value {
    const Values a = call.bind("input dim");
    const int dim = call.context.dim(a[1], rank_of(call.context, a[0]) + 1);
    if (a[0].is<HostTensor>()) return unsqueeze(a[0].get<HostTensor>(), dim);
    return unsqueeze(a[0].get<Tensor>(), dim);
  });
  table.add("movedim moveaxis", moved);
  table.add("reshape Tensor.view", [](Call& call) {
    const bool takes_dtype = call.arguments.size() == 2
                                 ? call.arguments[1].is<DType>()
                                 : !call.keywords.empty() && call.keywords[0].first == "dtype";
    if (takes_dtype && call.name == "Tensor.view") {
      const Values a = call.bind("self dtype");
      return reinterpreted(call.context, a[0], call.context.dtype(a[1], DType::F32));
    }
    const Values a = call.pack(1).bind("input shape|size");
    return reshaped(call, a[0], call.context.items(a[1]));
  });
  table.add("Tensor.reshape_as Tensor.view_as", [](Call& call) {
    const Values a = call.bind("self other");
    return reshaped(call, a[0], sizes_of(call.context, a[1]));
  });
  table.add("flatten", flattened);
  table.add("unflatten", unflattened);
  table.add("Tensor.expand broadcast_to", [](Call& call) {
    const Values a = call.pack(1).bind("input size|shape");
    return expanded(call.context, a[0], call.context.items(a[1]));
  });
  table.add("Tensor.expand_as", [](Call& call) {
    const Values a = call.bind("self other");
    return expanded(call.context, a[0], sizes_of(call.context, a[1]));
  });
  table.add("torch.broadcast_tensors", broadcast_all);
}

}  // namespace deuteron::frontend
