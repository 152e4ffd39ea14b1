#include "frontend/host_operations.h"

#include <algorithm>
#include <utility>

#include "frontend/arithmetic.h"
#include "frontend/builtins.h"
#include "frontend/host_loops.h"
#include "frontend/host_views.h"
#include "frontend/reductions.h"
#include "frontend/transfers.h"

namespace deuteron::frontend {
namespace {

/// A reduction is split into parts until it has about this many elements in flight. That fills a
/// GPU, and keeps each running sum short.
constexpr int64_t kWideEnough = int64_t{1} << 18;
constexpr int64_t kLeastPartOfRow = 8192;
constexpr int64_t kLeastPartOfColumn = 128;
constexpr int64_t kMostParts = 1024;

Expr divide_up(const Expr& a, const Expr& b) {
  return apply(OpKind::FloorDiv, {a + b - integer(1), b});
}

DType accumulator_of(DType dtype) {
  return dtype == DType::Bool ? DType::I32 : compute_type(dtype);
}

/// A tensor that has a layout but no memory yet, since only its kernel will tell its dtype.
HostTensor layout_for(Host& host, const Values& operands) {
  Sizes sizes;
  for (const Value& operand : operands) {
    if (const auto* x = operand.as<HostTensor>()) sizes = broadcast_sizes(host, sizes, x->sizes);
  }
  for (const Value& operand : operands) {
    const auto* x = operand.as<HostTensor>();
    if (x != nullptr && x->sizes == sizes)
      return {.sizes = sizes, .strides = strides_like(host, *x)};
  }
  return {.sizes = sizes, .strides = contiguous_strides(sizes)};
}

bool is_lane_by_lane(const std::vector<ir::Op*>& ops, size_t first) {
  return std::all_of(ops.begin() + static_cast<int>(first), ops.end(), [](const ir::Op* op) {
    return ir::is_pointwise(op->kind) || op->kind == OpKind::Broadcast;
  });
}

/// PyTorch refuses to write to a tensor whose elements share memory.
bool repeats_elements(const HostTensor& x) {
  for (int i = 0; i < x.rank(); ++i) {
    if (as_int(x.strides[i]) == 0 && as_int(x.sizes[i]) != 1) return true;
  }
  return false;
}

std::optional<HostTensor> generate_map(Context& context, Values operands,
                                       const std::function<Value(const Values&)>& compute,
                                       bool is_in_place) {
  Host& host = context.host;
  HostTensor result = is_in_place ? operands[0].get<HostTensor>() : layout_for(host, operands);
  if (repeats_elements(result)) return std::nullopt;
  std::vector<HostTensor> tensors{result};
  for (Value& operand : operands) {
    const auto* x = operand.as<HostTensor>();
    if (x == nullptr) continue;
    if (is_in_place && host.may_overlap(*x, result) && !same_view(*x, result)) {
      operand = copy_of(context, *x, x->dtype, contiguous_strides(x->sizes));
    }
    if (x->rank() > 0) tensors.push_back(expand(host, *x, result.sizes));
  }
  coalesce(host, tensors, result.rank());

  HostLoop loop(context, "map", tensors[0].sizes, 2);
  auto next = tensors.begin();
  for (Value& operand : operands) {
    if (const auto* x = operand.as<HostTensor>()) operand = loop.load(x->rank() > 0 ? *++next : *x);
  }
  const size_t load_count = loop.device.ops->size();
  const Value computed = compute(operands);
  if (!computed.is<Tensor>() || !is_lane_by_lane(*loop.device.ops, load_count)) return std::nullopt;
  const Tensor& value = computed.get<Tensor>();
  if (!is_in_place) {
    result = host.allocate(value.dtype(), result.sizes, result.strides);
    tensors[0].base = result.base;
    tensors[0].dtype = result.dtype;
  } else if (category(value.dtype()) > category(result.dtype)) {
    return std::nullopt;
  }
  loop.store(tensors[0], value);
  loop.launch();
  return result;
}

/// One kernel of a reduction. It combines `chunk` elements of the last dimension of `x` at a time,
/// into a tensor that has the number of such parts as its first dimension.
HostTensor reduce_parts(Context& context, const HostTensor& x, const std::optional<Expr>& chunk,
                        const HostReduction& reduction, const std::optional<Expr>& final_count) {
  Host& host = context.host;
  const Expr length = x.sizes.back();
  const DType wide = accumulator_of(reduction.dtype);
  Sizes sizes(x.sizes.begin(), x.sizes.end() - 1);
  const Expr parts = chunk ? larger(divide_up(length, *chunk), integer(1)) : integer(1);
  sizes.insert(sizes.begin(), parts);
  const HostTensor result =
      host.allocate(final_count ? reduction.dtype : wide, sizes, contiguous_strides(sizes));
  std::vector<HostTensor> tensors{x, select(host, result, 0, integer(0))};
  coalesce(host, tensors, x.rank() - 1);
  for (HostTensor& tensor : tensors) {
    tensor.sizes.insert(tensor.sizes.begin(), parts);
    tensor.strides.insert(tensor.strides.begin(),
                          tensor.base == x.base ? integer(0) : result.strides[0]);
  }
  host.admit_index(length);

  HostLoop loop(context, "reduce", tensors[1].sizes, as_int(tensors[1].sizes.back()) == 1 ? 0 : 1);
  Device& device = loop.device;
  ir::Value* begin = device.kernel.index(0);
  ir::Value* end = device.parameter(length, device.kernel.index_dtype);
  if (chunk) {
    ir::Value* step = device.parameter(*chunk, device.kernel.index_dtype);
    begin = device.emit(OpKind::Mul, {device.loops[0].position, step});
    end = device.emit(OpKind::Min, {device.emit(OpKind::Add, {begin, step}), end});
  }
  const Tensor identity =
      splat(device.kernel.constant(wide, ir::identity_of(reduction.combiner, wide)), loop.shape());
  Tensor total = loop.carry(
      begin, end, host.hint(chunk.value_or(length)), identity, [&](const Tensor& so_far) {
        Tensor tile = loop.load(tensors[0]);
        if (tile.dtype() != wide || reduction.dtype == DType::Bool)
          tile = cast(device, cast(device, tile, reduction.dtype), wide);
        const int last = tile.rank() - 1;
        return map(
            device, reduction.combiner,
            {so_far, squeeze(device, reduce(device, reduction.combiner, tile, {last}), last)});
      });
  if (final_count && reduction.averages) {
    total = map(device, OpKind::Div, {total, context.tensor(cast(*final_count, DType::F64), wide)});
  }
  loop.store(tensors[1], total);
  loop.launch();
  return result;
}

/// How many elements of the last dimension one program should take, if not all.
std::optional<Expr> chunk_for(const Host& host, const HostTensor& x) {
  const bool is_row = as_int(x.strides.back()) == 1;
  const int64_t least = is_row ? kLeastPartOfRow : kLeastPartOfColumn;
  const int64_t length = host.hint(x.sizes.back());
  const int64_t results = host.hint(product({x.sizes.begin(), x.sizes.end() - 1}));
  const int64_t in_flight = is_row ? results * kMostParts : results;
  if (length < 4 * least || in_flight >= kWideEnough) return std::nullopt;
  return divide_up(larger(x.sizes.back(), integer(1)), integer(least * kMostParts)) *
         integer(least);
}

HostTensor moved_last(const HostTensor& x, int dim) {
  std::vector<int> order;
  for (int i = 0; i < x.rank(); ++i) {
    if (i != dim) order.push_back(i);
  }
  order.push_back(dim);
  return permute(x, order);
}

}  // namespace

void warn_of_host_operation(Host& host) {
  host.warn("TensorOperationInWrapper",
            "this runs as a kernel of its own on every call; move it into a dl.tile loop");
}

Expr item_of(Context& context, const HostTensor& x) {
  Host& host = context.host;
  const Expr count = product(x.sizes);
  host.check(equal(count, integer(1)), Code::Shape,
             {{"a tensor of ", count, " elements is not one number"}},
             "index or reduce it first, as in x[0] or x.any()");
  const DType type = x.dtype == DType::Bool ? DType::Bool
                     : ir::is_int(x.dtype)  ? DType::I64
                                            : DType::F64;
  const HostTensor element{x.base, x.dtype, {}, {}, x.offset, x.name};
  const HostTensor source = x.dtype == type ? element : copy_of(context, element, type, {});
  const Expr number = host.learned_number(type, "item");
  host.emit(plan::Read{number.slot, host.slot_of(source)});
  return number;
}

std::optional<HostTensor> map_tensors(Context& context, const Values& operands,
                                      const std::function<Value(const Values&)>& compute,
                                      bool is_in_place) {
  Host& host = context.host;
  const Loc loc = host.loc;
  const auto statement_count = static_cast<int>(host.block->size());
  const auto kernel_count = static_cast<int>(host.plan.kernels.size());
  const int region = std::exchange(host.region, -1);  // Nothing is learnt from checks that may go.
  std::optional<HostTensor> result;
  try {
    result = generate_map(context, operands, compute, is_in_place);
  } catch (const Error&) {
    host.loc = loc;  // PyTorch will compute it, or say what is wrong.
  }
  host.region = region;
  if (result) {
    warn_of_host_operation(host);
  } else {
    host.block->erase(host.block->begin() + statement_count, host.block->end());
    host.plan.kernels.erase(host.plan.kernels.begin() + kernel_count, host.plan.kernels.end());
  }
  return result;
}

HostTensor reduce_tensor(Context& context, const HostTensor& x, const std::vector<bool>& reduced,
                         const HostReduction& reduction) {
  Host& host = context.host;
  std::vector<int> order;
  for (const bool wanted : {true, false}) {
    for (int dim = 0; dim < x.rank(); ++dim) {
      if (reduced[dim] == wanted) order.push_back(dim);
    }
  }
  const auto kept = static_cast<int>(std::count(reduced.begin(), reduced.end(), false));
  std::vector<HostTensor> tensors{permute(x, order)};
  coalesce(host, tensors, x.rank() - kept);
  HostTensor rest = tensors[0];
  const Expr count = product({rest.sizes.begin(), rest.sizes.end() - kept});

  // What is left to reduce comes first; each kernel takes the innermost dimension of it.
  for (bool may_split = true;;) {
    const int dim = rest.rank() - kept - 1;
    rest = moved_last(rest, dim);
    const std::optional<Expr> chunk = may_split ? chunk_for(host, rest) : std::nullopt;
    const bool is_final = dim == 0 && !chunk;
    rest = reduce_parts(context, rest, chunk, reduction,
                        is_final ? std::optional(count) : std::nullopt);
    if (!chunk) rest = select(host, rest, 0, integer(0));
    if (is_final) return rest;
    may_split = !chunk;
  }
}

HostTensor scan_tensor(Context& context, const HostTensor& x, int dim, OpKind combiner,
                       DType dtype) {
  Host& host = context.host;
  const HostTensor result = host.allocate(dtype, x.sizes, contiguous_strides(x.sizes));
  std::vector<HostTensor> tensors{moved_last(result, dim), moved_last(x, dim)};
  coalesce(host, tensors, x.rank() - 1);
  const Sizes rows(tensors[0].sizes.begin(), tensors[0].sizes.end() - 1);

  HostLoop loop(context, "scan", rows, as_int(rows.back()) == 1 ? 0 : 1);
  Device& device = loop.device;
  const DType wide = accumulator_of(dtype);
  const Tensor identity =
      splat(device.kernel.constant(wide, ir::identity_of(combiner, wide)), loop.shape());
  ir::Value* end = device.parameter(x.sizes[dim], device.kernel.index_dtype);
  loop.carry(device.kernel.index(0), end, host.hint(x.sizes[dim]), identity,
             [&](const Tensor& before) {
               const Tensor tile = cast(device, cast(device, loop.load(tensors[1]), dtype), wide);
               const int last = tile.rank() - 1;
               Call scan{context,
                         combiner == OpKind::Add ? "torch.cumsum" : "torch.cumprod",
                         {tile, integer(last)}};
               const Tensor within = context.tensor(invoke(scan), wide);
               loop.store(tensors[0], map(device, combiner, {unsqueeze(before, last), within}));
               return map(device, combiner,
                          {before, squeeze(device, reduce(device, combiner, tile, {last}), last)});
             });
  loop.launch();
  return result;
}

HostTensor count_up(Context& context, const Expr& begin, const Expr& step, const Expr& count,
                    DType dtype) {
  const HostTensor result = context.host.allocate(dtype, {count}, {integer(1)});
  HostLoop loop(context, "arange", {count}, 1);
  Device& device = loop.device;
  const ir::Range& range = device.loops[0];
  const Tensor index = map(
      device, OpKind::Add,
      {splat(device.cast(range.position, DType::I64), {}), iota(device, range.axis, DType::I64)});
  const Tensor distance = map(device, OpKind::Mul, {index, context.tensor(step, DType::I64)});
  loop.store(result, map(device, OpKind::Add, {distance, context.tensor(begin, DType::I64)}));
  loop.launch();
  return result;
}

}  // namespace deuteron::frontend
