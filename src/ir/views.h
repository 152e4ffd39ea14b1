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

/// The first operands of an access or an extract, with its attributes {dims, steps}.
std::vector<Index> indices_of(const Op* op);

/// load (bases..., mask), store (bases..., mask, value) and atomic (bases..., mask, [expected,]
/// value), with {tensor, dims, steps}.
///
/// `mask` is a scalar bool (the constant true if the user gave none) or has the access's axes; it
/// applies on top of the axes' masks. Several indices may run along one dimension of the tile, and
/// along some none may. A stored value has the tensor's dtype and all of the access's axes.
///
/// An atomic gives the old values, and 0 in masked lanes. Its {update} is add, and, or, xor, max,
/// min, xchg or cas, which alone has `expected` and compares bits; its {order} is relaxed, acquire,
/// release or acq_rel. It takes integers and floats of 16 bits or more and the 8-bit integers; and,
/// or and xor no floats. max and min propagate NaN. Lanes that name one element all count, in any
/// order.
struct Access {
  Op* op;

  bool is_store() const { return op->kind == OpKind::Store; }
  bool is_atomic() const { return op->kind == OpKind::Atomic; }
  bool writes() const { return op->kind != OpKind::Load; }
  Tensor* tensor() const { return op->get<Tensor*>("tensor"); }
  Value* mask() const { return op->operands[tensor()->rank()]; }
  bool has_mask() const { return mask()->as_int() != 1; }
  /// The tile that is loaded or stored.
  Value* value() const { return writes() ? op->operands.back() : op->result(); }
  std::vector<Index> indices() const { return indices_of(op); }
};

/// extract (bases..., source) {dims, steps}: a load from a tile, with an `Index` for each of its
/// dimensions. Slices, flips and gathers of tiles are extracts; a step may be negative. An index
/// outside the source's valid lanes gives an unspecified value, and no fault.
struct Extract {
  Op* op;

  Value* source() const { return op->operands.back(); }
  std::vector<Index> indices() const { return indices_of(op); }
};

/// scan (tiles...) {dim, reverse} -> the inclusive scans of the valid lanes of one dimension
/// fold (tiles...) {dim} -> those lanes combined, without the dimension
///
/// The tiles share their axes. The region is an associative function of scalars: it takes one for
/// each tile that stand for the lanes that the scan meets first, then as many for the later ones,
/// and yields their combination. It holds only pointwise ops, and may use scalars from outside.
struct Combination {
  Op* op;

  int dim() const { return static_cast<int>(op->get("dim")); }
  bool is_reverse() const { return op->kind == OpKind::Scan && op->get("reverse") != 0; }
  Region& body() const { return op->regions[0]; }
  Value* earlier(size_t i) const { return body().args[i]; }
  Value* later(size_t i) const { return body().args[op->operands.size() + i]; }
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
/// and results alike. With the attribute {endless} it has a `Break`, and runs until that leaves it;
/// its range is then from 0 to `kEndlessRange`, and its position is unused.
struct Loop {
  static constexpr int64_t kEndlessRange = 1 << 30;

  Op* op;

  bool is_endless() const { return op->has("endless"); }

  Range range() const { return ranges(op)[0]; }
  Region& body() const { return op->regions[0]; }
  size_t carry_count() const { return op->results.size(); }
  Value*& init(size_t i) const { return op->operands[2 + i]; }
  Value* carried(size_t i) const { return body().args[2 + i]; }
  Value*& next(size_t i) const { return body().yields[i]; }
};

/// The combiner of a `Reduce` op: Add, Mul, Max, Min, Fmax or Fmin, held as its name.
OpKind combiner_of(const Op* reduce);

/// The value that leaves others unchanged under one of those.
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
