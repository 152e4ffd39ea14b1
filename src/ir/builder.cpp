#include "ir/builder.h"

#include <utility>

namespace deuteron::ir {
namespace {

Op* new_loop(Kernel& kernel, OpKind kind, const std::vector<Range>& ranges, Loc loc) {
  Op* op = kernel.new_op(kind, {}, {}, std::move(loc));
  op->regions.resize(1);
  std::vector<Axis*> axes;
  Ints steps;
  for (const Range& range : ranges) {
    op->operands.insert(op->operands.end(), {range.begin, range.end});
    axes.push_back(range.axis);
    steps.push_back(range.step);
    const std::string name = range.axis != nullptr ? range.axis->name : "i";
    kernel.add_arg(op, 0, {kernel.index_dtype}, name);
    kernel.add_arg(op, 0, {kernel.index_dtype}, name + "_stop");
  }
  op->attrs = {{"axes", axes}, {"steps", steps}};
  return op;
}

Op* new_indexed(Builder& builder, OpKind kind, const std::vector<Index>& indices, Value* last) {
  std::vector<Value*> operands;
  Ints dims;
  Ints steps;
  for (const Index& index : indices) {
    operands.push_back(index.base);
    dims.push_back(index.dim);
    steps.push_back(index.step);
  }
  operands.push_back(last);
  return builder.op(kind, operands, {{"dims", dims}, {"steps", steps}});
}

Op* new_access(Builder& builder, OpKind kind, Tensor* tensor, const std::vector<Index>& indices,
               Value* mask) {
  if (mask == nullptr) mask = builder.kernel().constant(DType::Bool, int64_t{1});
  Op* op = new_indexed(builder, kind, indices, mask);
  op->attrs["tensor"] = tensor;
  return op;
}

Type reduced(const Type& type, int dim) {
  Type result{type.dtype, type.axes};
  result.axes.erase(result.axes.begin() + dim);
  return result;
}

Combination new_combination(Builder& builder, OpKind kind, const std::vector<Value*>& tiles,
                            int dim) {
  Kernel& kernel = builder.kernel();
  Op* op = builder.op(kind, tiles, {{"dim", int64_t{dim}}});
  op->regions.resize(1);
  for (const char* name : {"earlier", "later"}) {
    for (const Value* tile : tiles) kernel.add_arg(op, 0, {tile->dtype()}, name);
  }
  for (const Value* tile : tiles) {
    kernel.add_result(op, kind == OpKind::Scan ? tile->type : reduced(tile->type, dim));
  }
  return {op};
}

}  // namespace

Op* Builder::op(OpKind kind, std::vector<Value*> operands, Attributes attrs) {
  return append(kernel_->new_op(kind, std::move(operands), std::move(attrs), loc));
}

Value* Builder::value(OpKind kind, std::vector<Value*> operands, Type type, Attributes attrs) {
  return kernel_->add_result(op(kind, std::move(operands), std::move(attrs)), std::move(type));
}

Value* Builder::pointwise(OpKind kind, std::vector<Value*> operands) {
  Type type;
  for (const Value* operand : operands) {
    if (!operand->is_scalar()) type = operand->type;
  }
  type.dtype = is_comparison(kind) ? DType::Bool : operands.back()->dtype();
  return value(kind, std::move(operands), std::move(type));
}

Value* Builder::cast(Value* x, DType dtype) {
  return x->dtype() == dtype ? x : value(OpKind::Cast, {x}, x->type.with(dtype));
}

Value* Builder::bitcast(Value* x, DType dtype) {
  return x->dtype() == dtype ? x : value(OpKind::Bitcast, {x}, x->type.with(dtype));
}

Value* Builder::block_size(Axis* axis, DType dtype) {
  return value(OpKind::BlockSize, {}, {dtype}, {{"axis", std::vector<Axis*>{axis}}});
}

Value* Builder::iota(Axis* axis, DType dtype) { return value(OpKind::Iota, {}, {dtype, {axis}}); }

Value* Builder::broadcast(Value* x, std::vector<Axis*> axes, Ints dims) {
  if (axes == x->type.axes && dims == dims_without(x->type.rank(), -1)) return x;
  return value(OpKind::Broadcast, {x}, {x->dtype(), std::move(axes)}, {{"dims", std::move(dims)}});
}

Value* Builder::reshape(Value* x, std::vector<Axis*> axes) {
  return value(OpKind::Reshape, {x}, {x->dtype(), std::move(axes)});
}

Value* Builder::load(Tensor* tensor, const std::vector<Index>& indices, std::vector<Axis*> axes,
                     Value* mask) {
  return kernel_->add_result(new_access(*this, OpKind::Load, tensor, indices, mask),
                             {tensor->dtype, std::move(axes)});
}

Op* Builder::store(Tensor* tensor, const std::vector<Index>& indices, Value* value, Value* mask) {
  Op* op = new_access(*this, OpKind::Store, tensor, indices, mask);
  op->operands.push_back(value);
  return op;
}

Value* Builder::atomic(Tensor* tensor, const std::vector<Index>& indices,
                       const std::vector<Value*>& values, std::string update, std::string order,
                       Value* mask) {
  Op* op = new_access(*this, OpKind::Atomic, tensor, indices, mask);
  op->operands.insert(op->operands.end(), values.begin(), values.end());
  op->attrs["update"] = std::move(update);
  op->attrs["order"] = std::move(order);
  return kernel_->add_result(op, values.back()->type);
}

Value* Builder::extract(Value* source, const std::vector<Index>& indices, std::vector<Axis*> axes) {
  return kernel_->add_result(new_indexed(*this, OpKind::Extract, indices, source),
                             {source->dtype(), std::move(axes)});
}

Combination Builder::scan(const std::vector<Value*>& tiles, int dim, bool reverse) {
  const Combination made = new_combination(*this, OpKind::Scan, tiles, dim);
  made.op->attrs["reverse"] = int64_t{reverse ? 1 : 0};
  return made;
}

Combination Builder::fold(const std::vector<Value*>& tiles, int dim) {
  return new_combination(*this, OpKind::Fold, tiles, dim);
}

Op* Builder::sort(Value* keys, int dim, bool descending) {
  Op* made = op(OpKind::Sort, {keys},
                {{"dim", int64_t{dim}}, {"descending", int64_t{descending ? 1 : 0}}});
  kernel_->add_result(made, keys->type, "sorted");
  kernel_->add_result(made, keys->type.with(DType::I32), "order");
  return made;
}

Value* Builder::reduce(OpKind combiner, Value* x, int dim) {
  return value(OpKind::Reduce, {x}, reduced(x->type, dim),
               {{"dim", int64_t{dim}}, {"combiner", to_text(combiner)}});
}

LogSumExp Builder::log_sum_exp(Value* scores, int dim, double scale, double gain, Value* old_top,
                               Value* old_total) {
  Op* made =
      op(OpKind::LogSumExp, {scores}, {{"dim", int64_t{dim}}, {"scale", scale}, {"gain", gain}});
  const Type row = reduced(scores->type, dim);
  kernel_->add_result(made, row, "top");
  kernel_->add_result(made, row, "total");
  kernel_->add_result(made, scores->type, "weights");
  if (old_top != nullptr) {
    made->operands.insert(made->operands.end(), {old_top, old_total});
    kernel_->add_result(made, row, "rescale");
  }
  return {made};
}

Value* Builder::dot(Value* a, Value* b, Value* acc, std::string precision) {
  return value(OpKind::Dot, {a, b, acc}, acc->type, {{"precision", std::move(precision)}});
}

Loop Builder::loop(const Range& range, const std::vector<Value*>& inits) {
  const Loop made{append(new_loop(*kernel_, OpKind::For, {range}, loc))};
  for (Value* init : inits) add_carry(*kernel_, made, init);
  return made;
}

Loop Builder::endless_loop(const std::vector<Value*>& inits) {
  const Loop made = loop({kernel_->index(0), kernel_->index(Loop::kEndlessRange)}, inits);
  made.op->attrs["endless"] = int64_t{1};
  return made;
}

Op* Builder::begin_if(Value* condition) {
  Op* made = op(OpKind::If, {condition});
  made->regions.resize(2);
  return made;
}

void Builder::finish_if(Op* op) {
  for (const Value* yield : op->regions[0].yields) {
    kernel_->add_result(op, yield->type, yield->name);
  }
}

Op* make_root(Kernel& kernel, const std::vector<Range>& ranges, Loc loc) {
  return kernel.root = new_loop(kernel, OpKind::Parallel, ranges, std::move(loc));
}

size_t add_carry(Kernel& kernel, Loop loop, Value* init) {
  loop.op->operands.push_back(init);
  loop.body().yields.push_back(kernel.add_arg(loop.op, 0, init->type, init->name));
  kernel.add_result(loop.op, init->type, init->name);
  return loop.carry_count() - 1;
}

}  // namespace deuteron::ir
