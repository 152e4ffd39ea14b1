// PyTorch's sums, extremes and softmax.
#include <cmath>
#include <initializer_list>

#include "frontend/formulas.h"
#include "frontend/reduction_call.h"
#include "frontend/reductions.h"

namespace deuteron::frontend {
namespace {

Value accumulate(Call& call, OpKind combiner, bool skips_nan = false) {
  const Values a = call.bind("input dim|axis? keepdim|keepdims? * dtype?");
  const Reduction over(call, a[0], a[1]);
  const DType dtype =
      call.context.dtype(a[3], ir::is_float(over.dtype()) ? over.dtype() : DType::I64);
  const Term x = over.input(dtype);
  return over.finish(over.combine(combiner, skips_nan ? is_nan(x).select(0, x) : x), dtype, a[2]);
}

Value extreme(Call& call, OpKind combiner) {
  const Values a = call.bind("input dim|axis? keepdim|keepdims?");
  const Reduction over(call, a[0], a[1]);
  return over.finish(over.combine(combiner, over.input(over.dtype())), over.dtype(), a[2]);
}

/// `any` adds bools, and `all` multiplies them.
Value quantify(Call& call, OpKind combiner) {
  const Values a = call.bind("input dim|axis? keepdim|keepdims?");
  const Reduction over(call, a[0], a[1]);
  return over.finish(over.combine(combiner, over.input(DType::Bool)), DType::Bool, a[2]);
}

/// The row-major position of the first lane of `x` that is NaN or equals `best`; 0 if no lane is
/// valid. Along one tile it counts from the start of the tensor, as `tile.index` does.
Term position_of(const Reduction& over, const Term& x, const Term& best) {
  Context& context = *x.context;
  Device& device = *context.device;
  const DType dtype = device.kernel.index_dtype;
  Term position = x.lift(splat(device.kernel.index(0), over.shape()));
  for (const int dim : over.dims()) {
    ir::Axis* axis = over.shape()[dim];
    if (dim != over.dims()[0]) position = position * Term{&context, context.size_of(axis)};
    position = position + lanes_along(device, over.shape(), dim);
  }
  const int64_t none = std::get<int64_t>(ir::identity_of(OpKind::Min, dtype));
  const Term first = over.combine(OpKind::Min, (x.equals(best) | is_nan(x)).select(position, none));
  const Term found = first.equals(none).select(0, first);
  ir::Axis* only = over.dims().size() == 1 ? over.shape()[over.dims()[0]] : nullptr;
  const ir::Range* loop = is_real(only) ? device.loop_over(only) : nullptr;
  return loop != nullptr ? found + weak_scalar(loop->position) : found;
}

/// The values and the indices of `torch.max(x, dim)`.
Keywords locate_extreme(Call& call, OpKind combiner) {
  const Values a = call.bind("input dim|axis? keepdim|keepdims?");
  if (a[1].is<Sequence>()) call.context.wrong_type("the dimension", "an int", a[1]);
  const Reduction over(call, a[0], a[1]);
  const Term x = over.input(over.dtype());
  const Term best = over.combine(combiner, x);
  ir::Value* reduced = best.tensor().value;
  if (reduced != x.tensor().value && reduced->is(OpKind::Reduce))
    reduced->def->attrs["first"] = int64_t{1};
  return {{"values", over.finish(best, over.dtype(), a[2])},
          {"indices", over.finish(position_of(over, x, best), DType::I64, a[2])}};
}

/// `torch.max` and `torch.min`: of all elements, of two tensors, or along a dimension.
Value extreme_or_pointwise(Call& call, OpKind combiner) {
  const Values a = call.bind("input other|dim|axis? keepdim|keepdims?");
  if (a[1].is<None>()) return extreme(call, combiner);
  if (!a[1].is<Expr>()) return tensor_op(call.context, combiner, {a[0], a[1]});
  return make_record(locate_extreme(call, combiner));
}

Value both_extremes(Call& call) {
  call.bind("input * dim? keepdim?");
  return make_record({{"min", extreme(call, OpKind::Min)}, {"max", extreme(call, OpKind::Max)}});
}

Value count_nonzero(Call& call) {
  const Values a = call.bind("input dim?");
  const Reduction over(call, a[0], a[1]);
  return over.finish(over.combine(OpKind::Add, over.input(DType::Bool)), DType::I64, None{});
}

Value log_sum_exp(Call& call) {
  const Values a = call.bind("input dim keepdim?");
  const Reduction over(call, a[0], a[1]);
  const DType dtype = float_type(call.context, over.dtype());
  const Term x = over.input(dtype);
  const Term top = over.combine(OpKind::Max, x);
  // An infinite maximum is the answer itself, where subtracting it would give NaN.
  const Term finite = over.combine(OpKind::Add, (x - top).exp()).log() + top;
  return over.finish(is_infinite(top).select(top, finite), dtype, a[2]);
}

enum class Weights { OfLargest, Logarithms, OfSmallest };

Value softmax(Call& call, Weights wanted) {
  const Values a = call.bind("input dim dtype?");
  call.context.static_int(a[1], "the dimension");
  const Reduction over(call, a[0], a[1]);
  const DType dtype = require_floats(call, call.context.dtype(a[2], over.dtype()));
  const Term x = wanted == Weights::OfSmallest ? -over.input(dtype) : over.input(dtype);
  if (is_empty(over.shape())) return x.to(dtype).value;
  const Term shifted = x - over.combine(OpKind::Max, x);
  const Term weights = shifted.exp();
  const Term total = over.combine(OpKind::Add, weights);
  return (wanted == Weights::Logarithms ? shifted - total.log() : weights / total).to(dtype).value;
}

}  // namespace

void add_reduction_builtins(BuiltinTable& table) {
  const auto add = [&](std::string_view names, const BuiltinTable::Implementation& function) {
    table.add(names, on_device(function));
  };
  add("sum", [](Call& call) { return accumulate(call, OpKind::Add); });
  add("nansum", [](Call& call) { return accumulate(call, OpKind::Add, true); });
  add("prod", [](Call& call) { return accumulate(call, OpKind::Mul); });
  add("any", [](Call& call) { return quantify(call, OpKind::Add); });
  add("all", [](Call& call) { return quantify(call, OpKind::Mul); });
  for (const OpKind kind : {OpKind::Max, OpKind::Min}) {
    add(to_text(kind), [kind](Call& call) { return extreme_or_pointwise(call, kind); });
    add(fmt("a{}", kind), [kind](Call& call) { return extreme(call, kind); });
    add(fmt("arg{}", kind), [kind](Call& call) { return locate_extreme(call, kind)[1].second; });
  }
  add("aminmax", both_extremes);
  add("count_nonzero", count_nonzero);
  add("logsumexp torch.special.logsumexp", log_sum_exp);
  add("softmax F.softmax torch.special.softmax",
      [](Call& call) { return softmax(call, Weights::OfLargest); });
  add("log_softmax F.log_softmax torch.special.log_softmax",
      [](Call& call) { return softmax(call, Weights::Logarithms); });
  add("F.softmin", [](Call& call) { return softmax(call, Weights::OfSmallest); });
  add_statistics_builtins(table);
  add_product_builtins(table);
}

}  // namespace deuteron::frontend
