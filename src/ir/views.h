// Named access to the operands and attributes of the larger ops.
#pragma once

#include <vector>

#include "ir/ir.h"

namespace deuteron::ir {

/// One tensor dimension's index: element `e` of the access uses `base[e] + step * e[dim]`.
/// `base` is an integer scalar, or an integer tile with the access's axes (a gather or scatter).
struct Index {
  Value* base = nullptr;
  int dim = -1;  // A dimension of the accessed tile, or -1.
  int64_t step = 1;
};

/// load (bases..., mask) and store (bases..., mask, value), with {tensor, dims, steps}.
///
/// `mask` is a scalar bool (the constant true if the user gave none) or has the access's axes; it
/// applies on top of the axes' masks. Several indices may run along one dimension of the tile, and
/// along some none may. A stored value has the tensor's dtype and all of the access's axes.
struct Access {
  Op* op;

  bool is_store() const { return op->kind == OpKind::Store; }
  Tensor* tensor() const { return op->get<Tensor*>("tensor"); }
  Value* mask() const { return op->operands[tensor()->rank()]; }
  bool has_mask() const { return mask()->as_int() != 1; }
  /// The tile that is loaded or stored.
  Value* value() const { return is_store() ? op->operands.back() : op->result(); }
  std::vector<Index> indices() const;
};

/// One dimension of a `Parallel` or `For` op: `position` runs from `begin` while below `end`, in
/// steps of `stride()`, and `stop` is min(position + stride(), end). All four have the kernel's
/// index dtype.
///
/// The op has the operands (begin, end)... and the attributes {axes, steps}; its region has the
/// arguments (position, stop)...
struct Range {
  Value* begin = nullptr;
  Value* end = nullptr;
  Axis* axis = nullptr;  // Null in a loop over scalars,
  int64_t step = 1;      // which steps by this positive number instead.
  Value* position = nullptr;
  Value* stop = nullptr;

  int64_t stride() const { return axis != nullptr ? axis->block : step; }
};

std::vector<Range> ranges(const Op* op);

/// A sequential loop: one `Range`, then the carried values, as operands, region arguments, yields
/// and results alike.
struct Loop {
  Op* op;

  Range range() const { return ranges(op)[0]; }
  Region& body() const { return op->regions[0]; }
  size_t carry_count() const { return op->results.size(); }
  Value*& init(size_t i) const { return op->operands[2 + i]; }
  Value* carried(size_t i) const { return body().args[2 + i]; }
  Value*& next(size_t i) const { return body().yields[i]; }
};

/// The combiner of a `Reduce` op: Add, Mul, Max or Min, held as its name.
OpKind combiner_of(const Op* reduce);

/// The value that leaves others unchanged under Add, Mul, Max or Min.
Number identity_of(OpKind combiner, DType dtype);

/// A maximum together with the exponentials that are measured from it, over the valid lanes of
/// dimension `dim` of f32 or f64 scores. `scale` and `gain` are positive.
///
///   (scores) {dim, scale, gain} -> (top, total, weights)
///     top = max(scale * scores)
///     weights = exp(gain * (scale * scores - top))       unspecified in masked lanes
///     total = sum(weights)
///
/// The running form is one step of an online softmax:
///
///   (scores, old_top, old_total) {dim, scale, gain} -> (top, total, weights, rescale)
///     top = max(old_top, max(scale * scores))
///     rescale = exp(gain * (old_top - top))
///     total = old_total * rescale + sum(weights)
///
/// In the running form alone, 0 stands in for a `top` of -inf in both exponents, so that leading
/// tiles of -inf leave no NaN behind and the result does not depend on the block size.
struct LogSumExp {
  Op* op;

  bool is_running() const { return op->operands.size() == 3; }
  int dim() const { return static_cast<int>(op->get("dim")); }
  double scale() const { return op->get<double>("scale"); }
  double gain() const { return op->get<double>("gain"); }
  Value* scores() const { return op->operands[0]; }
  Value* old_top() const { return op->operands[1]; }
  Value* old_total() const { return op->operands[2]; }
  Value* top() const { return op->results[0]; }
  Value* total() const { return op->results[1]; }
  Value* weights() const { return op->results[2]; }
  Value* rescale() const { return op->results[3]; }
};

/// The elements of a tile whose block sizes are bound.
int64_t element_count(const Type& type);

/// 0, 1, ..., rank - 1, without `dim`: the dimensions that outlast a reduction over `dim`.
Ints dims_without(int rank, int dim);

}  // namespace deuteron::ir
