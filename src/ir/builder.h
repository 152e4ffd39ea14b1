// Appends ops to a region and works out their types.
#pragma once

#include <string>
#include <vector>

#include "ir/ir.h"
#include "ir/views.h"

namespace deuteron::ir {

/// It neither folds nor checks: `simplify` and `verify` do.
class Builder {
 public:
  Builder(Kernel& kernel, std::vector<Op*>& ops, Loc loc = {})
      : loc(std::move(loc)), kernel_(&kernel), ops_(&ops) {}

  Loc loc;  // Given to each new op.

  Kernel& kernel() const { return *kernel_; }

  std::vector<Op*>* ops() const { return ops_; }

  /// A builder for the end of `region`.
  Builder inside(Region& region) const { return {*kernel_, region.ops, loc}; }

  Op* append(Op* op) { return ops_->emplace_back(op); }
  Op* op(OpKind kind, std::vector<Value*> operands, Attributes attrs = {});
  Value* value(OpKind kind, std::vector<Value*> operands, Type type, Attributes attrs = {});

  /// Any pointwise op but a conversion.
  Value* pointwise(OpKind kind, std::vector<Value*> operands);
  Value* cast(Value* x, DType dtype);
  Value* bitcast(Value* x, DType dtype);

  Value* block_size(Axis* axis, DType dtype);
  Value* iota(Axis* axis, DType dtype);
  Value* broadcast(Value* x, std::vector<Axis*> axes, Ints dims);
  Value* splat(Value* scalar, std::vector<Axis*> axes) {
    return broadcast(scalar, std::move(axes), {});
  }
  Value* reshape(Value* x, std::vector<Axis*> axes);

  Value* load(Tensor* tensor, const std::vector<Index>& indices, std::vector<Axis*> axes,
              Value* mask = nullptr);
  Op* store(Tensor* tensor, const std::vector<Index>& indices, Value* value, Value* mask = nullptr);

  /// `values` are (value) or (expected, value).
  Value* atomic(Tensor* tensor, const std::vector<Index>& indices,
                const std::vector<Value*>& values, std::string update, std::string order,
                Value* mask = nullptr);
  Value* extract(Value* source, const std::vector<Index>& indices, std::vector<Axis*> axes);

  /// These have an empty region, whose yields are still to be set.
  Combination scan(const std::vector<Value*>& tiles, int dim, bool reverse);
  Combination fold(const std::vector<Value*>& tiles, int dim);
  Op* sort(Value* keys, int dim, bool descending);

  Value* reduce(OpKind combiner, Value* x, int dim);
  /// The running form, if `old_top` and `old_total` are given.
  LogSumExp log_sum_exp(Value* scores, int dim, double scale, double gain, Value* old_top = nullptr,
                        Value* old_total = nullptr);
  /// `precision`, for f32 operands, is the least that the user accepts: "tf32", "tf32x3" or "ieee".
  Value* dot(Value* a, Value* b, Value* acc, std::string precision = "ieee");

  /// A loop with an empty body. Each carried value is yielded unchanged until `next(i)` is set.
  Loop loop(const Range& range, const std::vector<Value*>& inits = {});

  /// The same, with no end but the `Break` that the caller puts in it.
  Loop endless_loop(const std::vector<Value*>& inits = {});

  /// An `If` with two empty regions. `finish_if` gives it results once they have their yields.
  Op* begin_if(Value* condition);
  void finish_if(Op* op);

 private:
  Kernel* kernel_;
  std::vector<Op*>* ops_;
};

/// Makes `kernel.root`, with an empty body. `position` and `stop` of the ranges are ignored.
Op* make_root(Kernel& kernel, const std::vector<Range>& ranges, Loc loc = {});

/// Makes a loop carry one more value, and gives its index.
size_t add_carry(Kernel& kernel, Loop loop, Value* init);

}  // namespace deuteron::ir
