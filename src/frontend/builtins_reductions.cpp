// PyTorch's reductions and matrix products.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "frontend/arithmetic.h"
#include "frontend/builtins.h"
#include "frontend/reductions.h"

namespace deuteron::frontend {
namespace {

/// One call's input and dimensions. Reduced dimensions stay, with the size 1, until `finish`.
class Reduction {
 public:
  Reduction(Call& call, const Value& input, const Value& dims)
      : context_(call.context), input_(context_.tensor(input)) {
    input_.weak = false;
    const int rank = input_.rank();
    for (const Value& dim : dims.is<None>() ? Values{} : context_.one_or_more(dims)) {
      const int at = context_.dim(dim, std::max(rank, 1));
      if (std::find(dims_.begin(), dims_.end(), at) != dims_.end()) {
        throw context_.error(Code::Shape, fmt("the dimension {} is named twice", at));
      }
      dims_.push_back(at);
    }
    if (dims_.empty() || rank == 0) {
      dims_.resize(rank);
      std::iota(dims_.begin(), dims_.end(), 0);
    }
    std::sort(dims_.begin(), dims_.end());
  }

  DType dtype() const { return input_.dtype(); }

  /// The input, converted to `dtype` and then to what that accumulates in.
  Term input(DType dtype) const {
    const DType wide = dtype == DType::Bool ? DType::I32 : compute_type(dtype);
    return {&context_, context_.tensor(context_.tensor(input_, dtype), wide)};
  }

  Term combine(OpKind combiner, const Term& x) const {
    return {&context_, reduce(*context_.device, combiner, x.value.get<Tensor>(), dims_)};
  }

  /// The number of lanes that are reduced, masked ones included.
  Term count() const {
    Term lanes{&context_, integer(1)};
    for (const int dim : dims_) {
      warn_if_partial(input_.shape[dim]);
      lanes = lanes * Term{&context_, context_.size_of(input_.shape[dim])};
    }
    return lanes;
  }

  Value finish(const Term& x, DType dtype, const Value& keepdim) const {
    Tensor result = context_.tensor(x.value, dtype);
    if (context_.static_bool(keepdim, "keepdim")) return result;
    for (size_t i = dims_.size(); i-- > 0;) result = squeeze(*context_.device, result, dims_[i]);
    return result;
  }

 private:
  void warn_if_partial(const ir::Axis* axis) const {
    if (!is_real(axis)) return;
    for (const ir::Axis* factor : axis->factors) warn_if_partial(factor);
    const ir::Range* loop = context_.device->loop_over(axis);
    if (loop == nullptr || axis->block == 1) return;
    const std::optional<int64_t> begin = loop->begin->as_int();
    const std::optional<int64_t> end = loop->end->as_int();
    if (begin && end && axis->block > 0 && (*end - *begin) % axis->block == 0) return;
    context_.host.warn(
        "MeanOverPartialTile",
        fmt("this divides by the block size of '{}', even on a partial tile; divide a "
            "sum by tile.end - tile.begin to count valid lanes only",
            axis->name));
  }

  Context& context_;
  Tensor input_;
  std::vector<int> dims_;
};

DType require_floats(Call& call, DType dtype) {
  if (ir::is_float(dtype)) return dtype;
  throw call.context
      .error(Code::Type, fmt("{} needs floats, not {}", call.title(), torch_name(dtype)))
      .help("convert the input with .float()");
}

Value accumulate(Call& call, OpKind combiner) {
  const Values a = call.bind("input dim|axis? keepdim|keepdims? * dtype?");
  const Reduction over(call, a[0], a[1]);
  const DType dtype =
      call.context.dtype(a[3], ir::is_float(over.dtype()) ? over.dtype() : DType::I64);
  return over.finish(over.combine(combiner, over.input(dtype)), dtype, a[2]);
}

/// `dtype` is that of the input if it is not given.
Value extreme(Call& call, OpKind combiner, std::optional<DType> dtype = std::nullopt) {
  const Values a = call.bind("input dim|axis? keepdim|keepdims?");
  const Reduction over(call, a[0], a[1]);
  const DType result = dtype.value_or(over.dtype());
  return over.finish(over.combine(combiner, over.input(result)), result, a[2]);
}

/// `torch.max` and `torch.min`: of all elements, or of two tensors.
Value extreme_or_pointwise(Call& call, OpKind combiner) {
  const Values a = call.bind("input other|dim? keepdim?");
  if (a[1].is<None>()) return extreme(call, combiner);
  if (a[1].is<Tensor>()) return tensor_op(call.context, combiner, {a[0], a[1]});
  throw call.context
      .error(Code::Unsupported,
             fmt("{} along a dimension, with indices, is not supported", call.title()))
      .help(fmt("a{} gives the values", combiner));
}

Value mean(Call& call) {
  const Values a = call.bind("input dim|axis? keepdim|keepdims? * dtype?");
  const Reduction over(call, a[0], a[1]);
  const DType dtype = require_floats(call, call.context.dtype(a[3], over.dtype()));
  const Term total = over.combine(OpKind::Add, over.input(dtype));
  return over.finish(total / over.count(), dtype, a[2]);
}

Value log_sum_exp(Call& call) {
  const Values a = call.bind("input dim keepdim?");
  const Reduction over(call, a[0], a[1]);
  const DType dtype = float_type(over.dtype());
  const Term x = over.input(dtype);
  const Term top = over.combine(OpKind::Max, x);
  // An infinite maximum is the answer itself, where subtracting it would give NaN.
  const Term finite =
      (over.combine(OpKind::Add, (x - top).apply(OpKind::Exp))).apply(OpKind::Log) + top;
  const Term is_infinite = top.apply(OpKind::Abs).apply(OpKind::Eq, top.number(INFINITY));
  return over.finish(is_infinite.select(top, finite), dtype, a[2]);
}

Value softmax(Call& call, bool logarithmic) {
  const Values a = call.bind("input dim dtype?");
  call.context.static_int(a[1], "the dimension");
  const Reduction over(call, a[0], a[1]);
  const DType dtype = require_floats(call, call.context.dtype(a[2], over.dtype()));
  const Term x = over.input(dtype);
  if (is_empty(x.value.get<Tensor>().shape)) return call.context.tensor(x.value, dtype);
  const Term shifted = x - over.combine(OpKind::Max, x);
  const Term weights = shifted.apply(OpKind::Exp);
  const Term total = over.combine(OpKind::Add, weights);
  return call.context.tensor(
      (logarithmic ? shifted - total.apply(OpKind::Log) : weights / total).value, dtype);
}

Value language_dot(Call& call) {
  Context& context = call.context;
  const Values a = call.bind("mat1 mat2 acc? out_dtype?");
  const Tensor left = context.tensor(a[0]);
  const Tensor right = context.tensor(a[1]);
  const DType wide = accumulator_type(context, left, right);
  if (a[2].is<None>()) return context.tensor(dot(context, left, right), context.dtype(a[3], wide));
  const Tensor acc = context.tensor(a[2]);
  if (acc.weak || category(acc.dtype()) != category(wide) ||
      (wide == DType::I32 && acc.dtype() != wide)) {
    context.wrong_type("acc", fmt("a tensor of {}", torch_name(wide)), a[2]);
  }
  if (acc.dtype() == DType::F64 && wide != DType::F64) {
    return tensor_op(context, OpKind::Add, {acc, dot(context, left, right)});
  }
  return context.tensor(dot(context, left, right, acc), acc.dtype());
}

Value add_product(Call& call) {
  Context& context = call.context;
  const Values a = call.bind("input mat1|batch1 mat2|batch2");
  const Tensor acc = context.tensor(a[0]);
  const DType dtype =
      promote(acc.dtype(), promote(context.tensor(a[1]).dtype(), context.tensor(a[2]).dtype()));
  const DType wide = ir::is_float(dtype) ? compute_type(dtype) : DType::I32;
  Call product{context, call.name, {a[1], a[2], context.tensor(acc, wide)}};
  return context.tensor(language_dot(product), dtype);
}

}  // namespace

void add_reduction_builtins(BuiltinTable& table) {
  table.add("sum", [](Call& call) { return accumulate(call, OpKind::Add); });
  table.add("prod", [](Call& call) { return accumulate(call, OpKind::Mul); });
  table.add("amax", [](Call& call) { return extreme(call, OpKind::Max); });
  table.add("amin", [](Call& call) { return extreme(call, OpKind::Min); });
  table.add("any", [](Call& call) { return extreme(call, OpKind::Max, DType::Bool); });
  table.add("all", [](Call& call) { return extreme(call, OpKind::Min, DType::Bool); });
  table.add("max", [](Call& call) { return extreme_or_pointwise(call, OpKind::Max); });
  table.add("min", [](Call& call) { return extreme_or_pointwise(call, OpKind::Min); });
  table.add("mean", mean);
  table.add("logsumexp", log_sum_exp);
  table.add("softmax F.softmax", [](Call& call) { return softmax(call, false); });
  table.add("log_softmax F.log_softmax", [](Call& call) { return softmax(call, true); });
  table.add("dl.dot", language_dot);
  table.add("addmm baddbmm", add_product);
  table.add("outer", [](Call& call) {
    const Values a = call.bind("input vec2");
    const auto vector = [&](const Value& value, int new_dim) {
      if (call.context.tensor(value).rank() != 1)
        call.context.wrong_type("an operand", "a vector", value);
      return unsqueeze(value.get<Tensor>(), new_dim);
    };
    return tensor_op(call.context, OpKind::Mul, {vector(a[0], 1), vector(a[1], 0)});
  });
  table.add("matmul mm bmm", [](Call& call) {
    const Values a = call.bind("input other|mat2");
    const Tensor left = call.context.tensor(a[0]);
    return matmul(call.context, left, call.context.tensor(a[1]));
  });
}

}  // namespace deuteron::frontend
