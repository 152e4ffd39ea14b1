#include "frontend/device.h"

#include <algorithm>
#include <array>
#include <utility>

#include "frontend/size_classes.h"
#include "ir/evaluate.h"
#include "ir/rewrite.h"
#include "passes/solve_inductions.h"
#include "passes/tile_slice.h"
#include "support/math.h"

namespace deuteron::frontend {
namespace {

/// A value may use another many times over, so following its operands could take for ever.
constexpr int kMostFoldedOps = 1024;

constexpr int64_t kAddressableBytes = int64_t{1} << 62;

void mark_observable(ir::Axis* axis) {
  if (is_slice(axis)) return;
  axis->observable = true;
  for (ir::Axis* factor : axis->factors) mark_observable(factor);
}

bool is_dimension_of_dot(const ir::Kernel& kernel, const ir::Axis* axis) {
  bool found = false;
  ir::walk(kernel.root, [&](const ir::Op* op) {
    if (op->kind != OpKind::Dot) return;
    for (const ir::Value* operand : op->operands) {
      const Shape& axes = operand->type.axes;
      found = found || std::count(axes.begin(), axes.end(), axis) > 0;
    }
  });
  return found;
}

/// Such a product is left to the device, where it can be seen to be the length of an axis.
bool is_multiple_of_block_size(const Host& host, const Expr& expr) {
  if (expr.kind != ExprKind::Apply || expr.op != OpKind::Mul) return false;
  const auto matches = [&](const Expr& block, const Expr& factor) {
    const int64_t count = as_int(factor).value_or(0);
    return host.block_size_of(block) && count > 0 && count <= 1024;
  };
  return matches(expr.operands[0], expr.operands[1]) || matches(expr.operands[1], expr.operands[0]);
}

std::optional<ir::Number> fold_within(const ir::Value* value, int& budget) {
  const ir::Op* op = value->def;
  if (op == nullptr || !value->is_scalar()) return value->constant;
  if (op->kind == OpKind::BlockSize) {
    const int64_t block = op->get<Shape>("axis")[0]->block;
    return block > 0 ? std::optional<ir::Number>(block) : std::nullopt;
  }
  if (!ir::is_pointwise(op->kind) || --budget < 0) return std::nullopt;
  std::array<ir::Number, 3> numbers;
  for (size_t i = 0; i < op->operands.size(); ++i) {
    const std::optional<ir::Number> number = fold_within(op->operands[i], budget);
    if (!number) return std::nullopt;
    numbers.at(i) = *number;
  }
  const DType dtype = op->operands.back()->dtype();
  if (op->kind == OpKind::Cast) return ir::convert(numbers[0], dtype, value->dtype());
  return ir::evaluate(op->kind, dtype, numbers[0], numbers[1], numbers[2]);
}

}  // namespace

Device::Device(Host& host, const std::string& name) : host(host) {
  const size_t earlier = host.plan.kernels.size();
  kernel.name = earlier == 0 ? name : fmt("{}_{}", name, earlier);
  kernel.loc = host.loc;
  kernel.index_dtype = host.index_dtype();
  kernel.fast_math = host.options.fast_math;
}

void Device::open(const std::vector<ir::Range>& ranges) {
  loops = ir::ranges(ir::make_root(kernel, ranges, host.loc));
  ops = &kernel.body().ops;
}

void Device::launch() {
  // A block size that serves only as the size of a tensor leaves an op that nothing uses.
  ir::for_each_use(kernel.root, [](ir::Value*& value) {
    if (value->is(OpKind::BlockSize)) mark_observable(value->def->get<Shape>("axis")[0]);
  });
  host.loc = kernel.loc;
  const auto may_lie_anywhere = [&](const HostTensor& x) { return x.base < 0 || host.is_alias(x); };
  if (std::any_of(tensors_.begin(), tensors_.end(), may_lie_anywhere)) {
    for (ir::Tensor* tensor : kernel.tensors) tensor->storage = 0;
  }
  if (has_triton_code) solve_inductions(kernel);
  settle_slices();
  if (seed) {
    host.emit(plan::Callback{
        .expression =
            fmt("__import__('torch').randint({}, (), device='{}')", INT64_MAX, host.options.device),
        .result = {.kind = plan::Yield::Kind::Tensor, .slot = seed->base, .dtype = DType::I64}});
  }
  for (const auto& [tensor, slot] : addresses_)
    host.emit(plan::Address{slot, host.slot_of(tensor)});
  for (const HostTensor& tensor : tensors_) {
    launch_.tensors.push_back(tensor.base < 0 ? -1 : host.slot_of(tensor));
  }
  launch_.kernel = static_cast<int>(host.plan.kernels.size());
  host.plan.kernels.push_back(std::move(kernel));
  host.emit(std::move(launch_));
}

ir::Value* Device::emit(OpKind kind, const std::vector<ir::Value*>& operands) {
  const DType dtype = operands.back()->dtype();
  if (ir::is_int(dtype) && operands.size() == 2) {
    const int64_t neutral = kind == OpKind::Mul ? 1 : 0;
    const bool commutes = kind == OpKind::Add || kind == OpKind::Mul;
    if ((commutes || kind == OpKind::Sub) && operands[1]->as_int() == neutral) return operands[0];
    if (commutes && operands[0]->as_int() == neutral) return operands[1];
  }
  std::array<ir::Number, 3> numbers;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i]->constant) return builder().pointwise(kind, operands);
    numbers.at(i) = *operands[i]->constant;
  }
  return kernel.constant(ir::is_comparison(kind) ? DType::Bool : dtype,
                         ir::evaluate(kind, dtype, numbers[0], numbers[1], numbers[2]));
}

ir::Value* Device::cast(ir::Value* value, DType dtype) {
  if (value->dtype() == dtype) return value;
  if (value->dtype() == DType::F4x2 || dtype == DType::F4x2) {
    throw host
        .error(Code::Type,
               "float4_e2m1fn_x2 holds two numbers in a byte, so it cannot be converted")
        .help(
            "unpack it with dl.float4_e2m1fn_x2_to_float32, or take its bits with "
            ".view(torch.uint8)");
  }
  if (!value->constant) return builder().cast(value, dtype);
  return kernel.constant(dtype, ir::convert(*value->constant, value->dtype(), dtype));
}

ir::Value* Device::parameter(const Expr& expr, DType dtype) {
  const Expr simplest = host.resolve(expr);
  if (is_constant(simplest)) return kernel.constant(dtype, simplest.constant);
  for (size_t i = 0; i < kernel.scalars.size(); ++i) {
    if (launch_.scalars[i] == simplest && kernel.scalars[i]->dtype() == dtype) {
      return kernel.scalars[i];
    }
  }
  ir::Value* value = kernel.add_scalar(host.name_of(simplest), dtype);
  if (ir::is_int(dtype)) {
    value->multiple_of = host.multiple_of(simplest);
    value->hint = host.hint(simplest);
  }
  launch_.scalars.push_back(simplest);
  return value;
}

std::optional<Expr> Device::source_of(const ir::Value* value) const {
  const auto found = std::find(kernel.scalars.begin(), kernel.scalars.end(), value);
  if (found == kernel.scalars.end()) return std::nullopt;
  return launch_.scalars[found - kernel.scalars.begin()];
}

ir::Value* Device::scalar(const Expr& expr, DType dtype) {
  if (is_constant(expr)) return kernel.constant(dtype, expr.constant);
  if (host.block_size_of(expr)) {
    return cast(builder().block_size(registered_axis(expr), kernel.index_dtype), dtype);
  }
  if (is_multiple_of_block_size(host, expr)) {
    const DType index = kernel.index_dtype;
    return cast(
        emit(OpKind::Mul, {scalar(expr.operands[0], index), scalar(expr.operands[1], index)}),
        dtype);
  }
  if (ir::is_float(dtype)) {
    return cast(parameter(frontend::cast(expr, DType::F64), std::max(dtype, DType::F32)), dtype);
  }
  const bool as_it_is = expr.type != DType::I64 || dtype == DType::I64;
  return cast(parameter(expr, as_it_is ? expr.type : dtype_of(expr)), dtype);
}

DType Device::dtype_of(const Expr& expr) {
  if (expr.type != DType::I64) return std::min(expr.type, DType::F32);
  return kernel.index_dtype == DType::I32 && host.is_narrow(expr) ? DType::I32 : DType::I64;
}

ir::Tensor* Device::tensor(const HostTensor& tensor) {
  ir::Tensor made{tensor.name.empty() ? "tensor" : tensor.name, tensor.dtype};
  made.alignment_bytes = host.alignment_bytes(tensor);
  made.storage = static_cast<int>(tensors_.size());
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (tensors_[i].base < 0) continue;
    if (same_view(tensors_[i], tensor)) return kernel.tensors[i];
    if (host.may_overlap(tensors_[i], tensor)) {
      made.storage = kernel.tensors[i]->storage;
    }
  }
  for (int i = 0; i < tensor.rank(); ++i) {
    made.sizes.push_back(parameter(tensor.sizes[i], dtype_of(tensor.sizes[i])));
    made.strides.push_back(parameter(tensor.strides[i], dtype_of(tensor.strides[i])));
  }
  tensors_.push_back(tensor);
  return kernel.add_tensor(std::move(made));
}

ir::Tensor* Device::address_space(DType dtype) {
  host.require_wide_indices("a tensor of pointers");
  for (ir::Tensor* known : kernel.tensors) {
    if (known->is_address_space && known->dtype == dtype) return known;
  }
  tensors_.emplace_back();
  return kernel.add_tensor(
      {.name = fmt("memory_{}", dtype),
       .dtype = dtype,
       .sizes = {kernel.constant(DType::I64, kAddressableBytes / ir::size_bytes(dtype))},
       .strides = {kernel.constant(DType::I64, int64_t{1})},
       .alignment_bytes = ir::size_bytes(dtype),
       .is_address_space = true});
}

ir::Tensor* Device::failure() {
  if (!failed_assertion) {
    failed_assertion = host.adopt(DType::I64, {}, {});
    failed_assertion->name = "failed_assertion";
  }
  return tensor(*failed_assertion);
}

ir::Value* Device::address_of(const HostTensor& tensor) {
  const Expr address = host.variable(integer(int64_t{1} << 40), tensor.name + "_address");
  addresses_.emplace_back(tensor, address.slot);
  return parameter(address, DType::I64);
}

ir::Axis* Device::axis(const std::string& key, ir::Axis fresh) {
  ir::Axis*& found = axes_[key];
  if (found == nullptr) found = kernel.add_axis(std::move(fresh));
  return found;
}

ir::Axis* Device::slice(int64_t length) {
  if (length < 0)
    throw host.error(Code::Shape, fmt("a tensor cannot have the size {}", length))
        .help("give a size of 0 or more");
  if (length <= 1) return length == 0 ? empty_axis() : nullptr;
  for (const auto& [known, size] : run_time_slices_) {
    if (host.example(size) == length) host.pin_sizes(size);  // The two may have to meet.
  }
  return axis(fmt("slice {}", length), {fmt("s{}", length), length});
}

ir::Axis* Device::slice(const Expr& length) {
  const Expr size = host.resolve(length);
  if (!host.has_run_time_size(size) || host.decide(less(size, integer(2))) == true) {
    const std::optional<Expr> known = host.specialize(size);
    expect(known.has_value(), "a slice's length is neither constant nor a run-time size");
    return slice(*as_int(*known));
  }
  if (host.options.assumptions.pins_slices || axes_.contains(fmt("slice {}", host.example(size)))) {
    host.pin_sizes(size);
  }
  if (host.decide(less(size, integer(ir::Axis::kUnbounded))) == false) host.pin_sizes(size);
  for (auto& [known, other] : run_time_slices_) {
    if (host.resolve(other) == size) return known;
    if (host.example(other) != host.example(size) || host.decide(equal(other, size)) != true)
      continue;
    // The guard has made one symbol of the two, which may know more than the first did.
    known->length = parameter(other, kernel.index_dtype);
    return known;
  }
  if (!host.depends_on_inputs_alone(size)) {
    host.check(both(less(integer(0), size), less(size, integer(ir::Axis::kUnbounded))), Code::Shape,
               {{"a slice whose length depends on data cannot have ", size, " elements"}},
               "cover it with a dl.tile loop");
  }
  ir::Axis* made = kernel.add_axis({.name = host.name_of(size),
                                    .block = ir::Axis::kUnbounded,
                                    .length = parameter(size, kernel.index_dtype)});
  run_time_slices_.emplace_back(made, size);
  return made;
}

Expr Device::length_of(const ir::Axis* slice) const {
  for (const auto& [known, size] : run_time_slices_) {
    if (known == slice) return size;
  }
  return integer(slice == nullptr ? 1 : slice->block);
}

void Device::pin(const ir::Axis* axis) const {
  if (!is_real(axis)) return;
  for (const ir::Axis* factor : axis->factors) pin(factor);
  if (axis->tunable >= 0) host.pin_tunable(axis->tunable);
  if (axis->length == nullptr) return;
  host.pin_sizes(length_of(axis));
  throw host
      .error(Code::Shape, "this needs a slice of constant length, but its length depends on data")
      .help("cover it with a dl.tile loop");
}

void Device::settle_slices() {
  for (const auto& [slice, size] : run_time_slices_) {
    if (is_dimension_of_dot(kernel, slice) || !can_tile_slice(kernel, slice)) pin(slice);
    slice->length->hint = slice_hint(host.options.assumptions);
    host.note_slice(size);
  }
}

ir::Axis* Device::product(const Shape& factors) {
  if (factors.size() <= 1) return factors.empty() ? nullptr : factors[0];
  for (ir::Axis* known : kernel.axes) {
    if (known->factors == factors) return known;
  }
  const auto name = [](const ir::Axis* factor) { return factor->name; };
  ir::Axis* made = kernel.add_axis({.name = join(factors, "_", name), .factors = factors});
  mark_observable(made);
  return made;
}

ir::Axis* Device::tile_axis(int part, const std::string& name, int64_t block) {
  const Loc& loc = host.loc;
  int tunable = block == 0 ? host.tunable(part, name) : -1;
  if (tunable >= 0 && host.pinned_block(tunable) > 0) {
    block = host.pinned_block(tunable);
    host.note_constant_block({std::exchange(tunable, -1), 1, ir::Axis::kUnbounded}, block);
  }
  return axis(fmt("{}:{}:{}:{}:{}", loc.source->path, loc.line, loc.column, part, block),
              {.name = name, .block = block, .tunable = tunable, .size_hint = 1});
}

ir::Axis* Device::registered_axis(const Expr& expr) {
  const std::optional<Host::BlockSize> size = host.block_size_of(expr);
  if (!size) return nullptr;
  const int64_t block = host.pinned_block(size->tunable);
  const int64_t most = next_power_of_two(size->most);
  return axis(fmt("registered {}", size->tunable), {.name = host.name_of(expr),
                                                    .block = block,
                                                    .tunable = block > 0 ? -1 : size->tunable,
                                                    .min_block = size->least,
                                                    .max_block = most,
                                                    .size_hint = size->most,
                                                    .observable = true});
}

const ir::Range* Device::loop_over(const ir::Axis* axis) const {
  const auto found = std::find_if(loops.rbegin(), loops.rend(),
                                  [&](const ir::Range& range) { return range.axis == axis; });
  return found == loops.rend() ? nullptr : &*found;
}

std::optional<ir::Number> fold(const ir::Value* value) {
  int budget = kMostFoldedOps;
  return fold_within(value, budget);
}

}  // namespace deuteron::frontend
