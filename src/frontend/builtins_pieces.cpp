// Operators that move the lanes of device tensors about.
#include <algorithm>

#include "frontend/arithmetic.h"
#include "frontend/builtins.h"
#include "frontend/creation.h"
#include "frontend/indexing.h"
#include "frontend/pieces.h"

namespace deuteron::frontend {
namespace {

/// The arguments of a call that only device code can make. In host code, Python runs it.
Values bind_on_device(Call& call, std::string_view signature) {
  call.context.require_device(call.title());
  return call.bind(signature);
}

/// The tensors of a sequence, in their common dtype.
Tensors promoted(Context& context, Values values) {
  Tensors tensors;
  if (values.empty()) {
    throw context.error(Code::Argument, "there are no tensors to put together")
        .help("pass at least one");
  }
  for (Value& value : values) value = context.numeric(value);
  const DType dtype = result_type(context, values);
  for (const Value& value : values) tensors.push_back(context.tensor(value, dtype));
  return tensors;
}

/// Unlike the operands of arithmetic, these must agree in all dimensions but `except`.
void require_alike(Call& call, const Tensors& tensors, int except) {
  const Shape& first = tensors[0].shape;
  for (const Tensor& x : tensors) {
    bool agree = x.shape.size() == first.size();
    for (int i = 0; agree && i < x.rank(); ++i) {
      agree = i == except || has_one_lane(first[i]) == has_one_lane(x.shape[i]);
    }
    if (agree) continue;
    throw call.context
        .error(Code::Shape, fmt("{} cannot put the shapes {} and {} together", call.title(),
                                describe(first), describe(x.shape)))
        .help("give them the same dimensions, with None and expand");
  }
}

Tensor stack_along(Context& context, Tensors tensors, int dim) {
  for (Tensor& x : tensors) x = unsqueeze(x, dim);
  return concatenate(context, tensors, dim);
}

Value cat(Call& call) {
  Context& context = call.context;
  const Values a = bind_on_device(call, "tensors dim|axis?");
  const Tensors tensors = promoted(context, context.items(a[0]));
  const int dim = context.dim(a[1].is<None>() ? integer(0) : a[1], tensors[0].rank());
  require_alike(call, tensors, dim);
  return concatenate(context, tensors, dim);
}

Value stack(Call& call) {
  Context& context = call.context;
  const Values a = bind_on_device(call, "tensors dim|axis?");
  const Tensors tensors = promoted(context, context.items(a[0]));
  require_alike(call, tensors, -1);
  return stack_along(context, tensors,
                     context.dim(a[1].is<None>() ? integer(0) : a[1], tensors[0].rank() + 1));
}

Value join_pair(Call& call) {
  const Values a = bind_on_device(call, "tensor0 tensor1");
  const Tensors pair = broadcast(*call.context.device, promoted(call.context, a));
  return stack_along(call.context, pair, pair[0].rank());
}

Value split_pair(Call& call) {
  Context& context = call.context;
  const Tensor x = context.tensor(bind_on_device(call, "tensor")[0]);
  if (x.rank() > 0) context.pin(x.shape.back());
  if (x.rank() == 0 || fixed_lanes(x.shape.back()) != 2) {
    throw context
        .error(Code::Shape, fmt("dl.split needs a last dimension of size 2, not the shape {}",
                                describe(x.shape)))
        .help("reshape it to [..., 2] first");
  }
  const Lanes lanes(context, x, x.rank() - 1, "split");
  return make_sequence({lanes.at(0), lanes.at(1)});
}

Value flip(Call& call) {
  Context& context = call.context;
  const Values a = bind_on_device(call.pack(1), "input dims");
  Tensor x = context.tensor(a[0]);
  for (const Value& dim : context.one_or_more(a[1])) {
    const Lanes lanes(context, x, context.dim(dim, x.rank()), "flip");
    x = lanes.part(lanes.size() - 1, lanes.size(), -1);
  }
  return x;
}

Tensor flattened(Context& context, const Tensor& x) { return reshape(*context.device, x, {{-1}}); }

Tensor rolled(Context& context, const Tensor& x, const Value& shift, int dim) {
  Device& device = *context.device;
  const Lanes lanes(context, x, dim, "roll");
  if (lanes.size() <= 1) return x;
  const Tensor whole = lanes.part(0, lanes.size());
  const Tensor sources =
      map(device, OpKind::Sub,
          {lane_numbers(device, whole.shape, dim), splat(context.index(shift, "a shift"), {})});
  return gather(device, whole, dim,
                map(device, OpKind::Mod, {sources, index_number(device, lanes.size())}));
}

Value roll(Call& call) {
  Context& context = call.context;
  const Values a = bind_on_device(call, "input shifts dims?");
  Tensor x = context.tensor(a[0]);
  const Values shifts = context.one_or_more(a[1]);
  const Values dims = context.one_or_more(a[2]);
  if (shifts.size() != dims.size()) {
    throw context
        .error(Code::Argument,
               fmt("roll has {} shifts for {} dimensions", shifts.size(), dims.size()))
        .help("give one shift for each dimension");
  }
  if (a[2].is<None>()) {
    std::vector<Extent> extents;
    for (ir::Axis* axis : x.shape) extents.push_back(extent_of({axis}));
    return reshape(*context.device, rolled(context, flattened(context, x), shifts[0], 0), extents);
  }
  for (size_t i = 0; i < dims.size(); ++i)
    x = rolled(context, x, shifts[i], context.dim(dims[i], x.rank()));
  return x;
}

/// `x` with the dimensions `dim` and `dim + 1` made one.
Tensor merged(Device& device, const Tensor& x, int dim) {
  std::vector<Extent> extents;
  for (int i = 0; i < x.rank(); ++i) {
    if (i != dim + 1)
      extents.push_back(
          extent_of(i == dim ? Shape{x.shape[i], x.shape[i + 1]} : Shape{x.shape[i]}));
  }
  return reshape(device, x, extents);
}

/// Copies `dim` as a whole, or else each of its lanes.
Tensor repeated(Context& context, const Tensor& x, int dim, const Value& count, bool each_lane) {
  Device& device = *context.device;
  ir::Axis* copies = device.slice(context.static_int(count, "the number of repetitions"));
  if (copies == nullptr) return x;
  if (copies == empty_axis() || is_empty(x.shape)) {
    return extract(device, x, dim, 0, axis_of(device, extent_of({x.shape[dim], copies})));
  }
  const int at = each_lane ? dim + 1 : dim;
  Tensor result = unsqueeze(x, at);
  result.shape[at] = copies;
  check_allocation(context, result.shape);
  return merged(device, result, dim);
}

Value repeat(Call& call) {
  Context& context = call.context;
  const Values a = bind_on_device(call.pack(1), "input repeats|dims");
  Tensor x = context.tensor(a[0]);
  const Values counts = context.one_or_more(a[1]);
  const auto given = static_cast<int>(counts.size());
  if (given < x.rank() && call.name == "Tensor.repeat") {
    throw context.error(Code::Shape, fmt("repeat has {} counts for {} dimensions", given, x.rank()))
        .help("give 1 for each dimension that is not repeated");
  }
  while (x.rank() < given) x = unsqueeze(x, 0);
  for (int i = 0; i < given; ++i) x = repeated(context, x, x.rank() - given + i, counts[i], false);
  return x;
}

Value repeat_interleave(Call& call) {
  Context& context = call.context;
  const Values a = bind_on_device(call, "input repeats dim? * output_size?");
  const Tensor x = context.tensor(a[0]);
  if (a[2].is<None>()) return repeated(context, flattened(context, x), 0, a[1], true);
  return repeated(context, x, context.dim(a[2], x.rank()), a[1], true);
}

/// Lanes count from the start of their tile, as in PyTorch, which sees nothing else.
Value triangle(Call& call, bool is_lower) {
  Context& context = call.context;
  const Values a = bind_on_device(call, "input diagonal?");
  Device& device = *context.device;
  const Tensor x = context.tensor(a[0]);
  if (x.rank() < 2) {
    throw context
        .error(Code::Shape,
               fmt("{} needs a matrix, not the shape {}", call.title(), describe(x.shape)))
        .help("add a dimension with None");
  }
  const Tensor diagonal =
      splat(context.index(a[1].is<None>() ? integer(0) : a[1], "the diagonal"), {});
  const Tensor offset = map(
      device, OpKind::Sub,
      {lane_numbers(device, x.shape, x.rank() - 1), lane_numbers(device, x.shape, x.rank() - 2)});
  const Tensor kept =
      map(device, OpKind::Le, is_lower ? Tensors{offset, diagonal} : Tensors{diagonal, offset});
  return map(device, OpKind::Select,
             {kept, x, splat(device.kernel.constant(x.dtype(), int64_t{0}), {})});
}

void require_same_rank(Call& call, const Tensor& x, const Tensor& index) {
  if (x.rank() == index.rank()) return;
  throw call.context
      .error(Code::Shape, fmt("{} needs indices of the rank of its input, but {} is not like {}",
                              call.title(), describe(index.shape), describe(x.shape)))
      .help("add dimensions with None");
}

Value torch_gather(Call& call) {
  Context& context = call.context;
  const Values a = bind_on_device(call, "input dim index * sparse_grad?");
  Tensor x = context.tensor(a[0]);
  const Tensor index = index_tensor(context, a[2]);
  require_same_rank(call, x, index);
  const int dim = context.dim(a[1], x.rank());
  // Indices that are shorter than the input along another dimension see only its first lanes.
  for (int i = 0; i < x.rank(); ++i) {
    ir::Axis* axis = index.shape[i];
    if (i == dim || axis == x.shape[i] || has_one_lane(x.shape[i])) continue;
    context.pin(axis);
    if (axis == nullptr || is_slice(axis)) context.pin(x.shape[i]);
    if (axis == nullptr ||
        (is_slice(axis) && is_slice(x.shape[i]) && axis->block < x.shape[i]->block)) {
      x = extract(*context.device, x, i, 0, axis);
    }
  }
  return gather_lanes(context, x, dim, index);
}

Value take_along_dim(Call& call) {
  Context& context = call.context;
  const Values a = bind_on_device(call, "input indices dim?");
  const Tensor x = context.tensor(a[0]);
  const Tensor index = index_tensor(context, a[1]);
  if (a[2].is<None>())
    return gather_lanes(context, flattened(context, x), 0, flattened(context, index));
  require_same_rank(call, x, index);
  return gather_lanes(context, x, context.dim(a[2], x.rank()), index);
}

Value index_select(Call& call) {
  Context& context = call.context;
  const Values a = bind_on_device(call, "input dim index");
  const Tensor x = context.tensor(a[0]);
  const Tensor index = index_tensor(context, a[2]);
  if (index.rank() > 1) {
    throw context
        .error(Code::Shape, fmt("index_select needs a vector of indices, not the shape {}",
                                describe(index.shape)))
        .help("use torch.gather");
  }
  return select_lanes(context, x, context.dim(a[1], x.rank()),
                      index.rank() == 0 ? unsqueeze(index, 0) : index);
}

Tensor padded(Context& context, const Tensor& x, int dim, int64_t before, int64_t after,
              const Tensor& filler) {
  Device& device = *context.device;
  if (before == 0 && after == 0) return x;
  const Lanes lanes(context, x, dim, "pad");
  const Tensor moved = lanes.part(-before, before + lanes.size() + after);
  const Tensor numbers = lane_numbers(device, moved.shape, dim);
  const Tensor is_inside =
      map(device, OpKind::And,
          {map(device, OpKind::Le, {index_number(device, before), numbers}),
           map(device, OpKind::Lt, {numbers, index_number(device, before + lanes.size())})});
  return map(device, OpKind::Select, {is_inside, moved, filler});
}

Value pad(Call& call) {
  Context& context = call.context;
  const Values a = bind_on_device(call, "input pad mode? value?");
  Tensor x = context.tensor(a[0]);
  if (!a[2].is<None>() && !same(a[2], std::string("constant"))) {
    throw context.error(Code::Unsupported, "F.pad takes only the mode 'constant' in kernels")
        .help("pick the lanes with torch.gather");
  }
  const Values sizes = context.items(a[1]);
  const auto count = static_cast<int>(sizes.size());
  if (count % 2 != 0 || count > 2 * x.rank()) {
    throw context
        .error(Code::Argument,
               fmt("{} sizes cannot pad a tensor of shape {}", count, describe(x.shape)))
        .help("give two for each dimension, from the last one on");
  }
  const Tensor filler = context.tensor(a[3].is<None>() ? integer(0) : a[3], x.dtype());
  // Larger amounts are refused all the same, and these can be added up.
  const auto amount = [&](const Value& size) {
    return std::clamp(context.static_int(size, "the padding"), INT64_MIN / 4, INT64_MAX / 4);
  };
  for (int i = 0; i < count; i += 2) {
    const int64_t before = amount(sizes[i]);
    x = padded(context, x, x.rank() - 1 - i / 2, before, amount(sizes[i + 1]), filler);
  }
  return x;
}

Value one_hot(Call& call) {
  Context& context = call.context;
  const Values a = bind_on_device(call, "input|tensor num_classes");
  Device& device = *context.device;
  const Tensor index = cast(device, index_tensor(context, a[0]), DType::I64);
  Tensor lanes = iota(device, context.axis(a[1]), DType::I64);
  check_allocation(context, lanes.shape);
  for (int i = 0; i < index.rank(); ++i) lanes = unsqueeze(lanes, 0);
  return cast(device, map(device, OpKind::Eq, {unsqueeze(index, index.rank()), lanes}), DType::I64);
}

}  // namespace

void add_piece_builtins(BuiltinTable& table) {
  table.add("dl.subscript", [](Call& call) {
    const Values a = bind_on_device(call, "tensor index");
    return subscript(call.context, call.context.tensor(a[0]),
                     make_sequence(call.context.one_or_more(a[1])));
  });
  table.add("torch.cat torch.concat torch.concatenate", cat);
  table.add("torch.stack", stack);
  table.add("dl.join", join_pair);
  table.add("dl.split", split_pair);
  table.add("flip", flip);
  table.add("roll", roll);
  table.add("Tensor.repeat tile", repeat);
  table.add("repeat_interleave", repeat_interleave);
  table.add("tril", [](Call& call) { return triangle(call, true); });
  table.add("triu", [](Call& call) { return triangle(call, false); });
  table.add("gather", torch_gather);
  table.add("take_along_dim", take_along_dim);
  table.add("index_select", index_select);
  table.add("F.pad", pad);
  table.add("F.one_hot", one_hot);
  table.add("nonzero argwhere masked_select", [](Call& call) -> Value {
    call.context.require_device(call.title());
    throw call.context
        .error(Code::Unsupported,
               fmt("'{}' is not supported in device code: the size of its result depends on data",
                   call.title()))
        .help("keep all lanes, and pick some with torch.where or the extra_mask of dl.store");
  });
}

}  // namespace deuteron::frontend
