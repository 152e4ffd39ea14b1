// Products of matrices and vectors.
#include "frontend/device_builtins.h"
#include "frontend/reductions.h"

namespace deuteron::frontend {
namespace {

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
  const Values a = call.bind("input mat1|batch1 mat2|batch2 out_dtype? * beta? alpha?");
  const Term acc = input_of(call, a[0]);
  const Tensor left = context.tensor(a[1]);
  const Tensor right = context.tensor(a[2]);
  const DType dtype = context.dtype(a[3], promote(acc.dtype(), product_type(left, right)));
  const DType wide = ir::is_float(dtype) ? compute_type(dtype) : DType::I32;
  Term start = acc.to(wide);
  if (!a[4].is<None>()) {
    // A beta of 0 ignores the input, even its NaN.
    const Term beta = input_of(call, context.tensor(a[4], wide));
    start = beta.equals(0).select(0, start * beta);
  }
  if (!a[5].is<None>()) {
    const Term alpha{&context, context.tensor(a[5], wide)};
    return (start + alpha * dot(context, left, right)).to(dtype).value;
  }
  Call product{context, call.name, {left, right, start.value}};
  return context.tensor(language_dot(product), dtype);
}

Value multiply(Call& call) {
  const Values a = call.bind("input other|mat2|vec out_dtype?");
  const Tensor left = call.context.tensor(a[0]);
  const Tensor right = call.context.tensor(a[1]);
  return call.context.tensor(wide_matmul(call.context, left, right),
                             call.context.dtype(a[2], product_type(left, right)));
}

Value linear(Call& call) {
  Context& context = call.context;
  const Values a = call.bind("input weight bias?");
  const Tensor x = context.tensor(a[0]);
  const Tensor weight = context.tensor(a[1]);
  if (weight.rank() != 2) context.wrong_type("the weight", "a matrix", weight);
  const Term product{&context, wide_matmul(context, x, permute(weight, {1, 0}))};
  return (a[2].is<None>() ? product : product + input_of(call, a[2]))
      .to(product_type(x, weight))
      .value;
}

Tensor vector_of(Context& context, const Value& value) {
  Tensor x = context.tensor(value);
  if (x.rank() != 1) context.wrong_type("an operand", "a vector", value);
  return x;
}

Value outer(Call& call) {
  const Values a = call.bind("input vec2");
  const Tensor column = unsqueeze(vector_of(call.context, a[0]), 1);
  return tensor_op(call.context, OpKind::Mul,
                   {column, unsqueeze(vector_of(call.context, a[1]), 0)});
}

Value inner(Call& call) {
  const Values a = call.bind("input tensor|other");
  const Tensor left = vector_of(call.context, a[0]);
  return matmul(call.context, left, vector_of(call.context, a[1]));
}

}  // namespace

void add_product_builtins(BuiltinTable& table) {
  table.add("dl.dot", on_device(language_dot));
  table.add("addmm baddbmm", on_device(add_product));
  table.add("matmul mm bmm mv torch.linalg.matmul", on_device(multiply));
  table.add("F.linear", on_device(linear));
  table.add("outer", on_device(outer));
  table.add("dot", on_device(inner));
}

}  // namespace deuteron::frontend
