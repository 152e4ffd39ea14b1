// The memory that holds each gradient while a backward plan is being written.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "autodiff/place_sums.h"
#include "autodiff/plan_facts.h"
#include "autodiff/plan_writer.h"

namespace deuteron::autodiff {

/// A gradient starts out empty, which means zero and takes no memory. It lies like its tensor if
/// views must find their way in it. It has the tensor's dtype for as long as stores alone make it,
/// and the `sum_dtype` once there are atomics or host loops.
///
/// Which tensor a variable stands for is known only at run time. So all of its family share one
/// buffer, and the forward works out where each lies in it.
class GradientBuffers {
 public:
  /// `narrow_dtype` is that of the gradients of 8-bit floats and integers.
  GradientBuffers(const PlanFacts& facts, PlanWriter& writer, ir::DType narrow_dtype);

  /// What the forward must run for the layouts' sake: at its start, and after a statement.
  plan::Block prologue() const;
  plan::Block notes_after(const plan::Statement& statement) const;

  bool is_empty(TensorSlot base) const { return !states_.contains(facts_.family(base)); }
  ir::DType dtype_of(TensorSlot base) const { return states_.at(facts_.family(base)).dtype; }
  ir::DType final_dtype(TensorSlot base) const;
  Target target_of(const Operand& operand) const;
  /// Like `Target::overlaps`, but of run-time strides only if they are no slice's or reshape's.
  bool overlaps_itself(const Operand& operand) const;

  /// Takes the caller's tensor as the gradient, if that is empty and would lie the same.
  bool adopt(TensorSlot base, TensorSlot given);
  /// All of `base`, as an operand, and how the caller's gradient of it lies.
  std::pair<Operand, Strided> whole(TensorSlot base, TensorSlot given) const;

  /// Makes it a buffer of the `sum_dtype` that may be written.
  void make_summable(TensorSlot base);
  /// Gives the gradient memory that suits a kernel's write. Says if its elements are all zero, or
  /// need not be kept.
  bool prepare(const Operand& operand, Write write);
  /// From here on it is empty.
  void release(TensorSlot base);

  /// Gives `tensor` the dtype, strides, alignment and storage of the operand's gradient, and gives
  /// the slot of that. `forward` is the tensor that it is the gradient of.
  TensorSlot bind(BoundKernel& bound, ir::Tensor* tensor, const Operand& operand,
                  int alignment_elements);

  /// Makes the kernels that follow work on a copy, until `restore`.
  void back_up(TensorSlot base);
  void restore();

  /// A tensor of its own in the final dtype; nothing if it is empty. But that of a call back's view
  /// may be a view too: where its elements share a place, that holds the sum of their gradients.
  std::optional<TensorSlot> finish(TensorSlot base);

 private:
  struct Layout {
    std::vector<plan::Expr> sizes;
    std::vector<plan::Expr> strides;
    bool is_dense = true;
    bool has_own_strides = false;  // They are not the tensor's.
    plan::Expr span;
    plan::Expr offset;  // In its family's buffer.
  };

  struct State {
    TensorSlot slot = -1;
    ir::DType dtype = ir::DType::F32;
    bool is_borrowed = false;
  };

  Layout layout_for(TensorSlot slot, const Base& base);
  void place_in_family(TensorSlot slot, Layout& layout);
  State allocate(TensorSlot base, ir::DType dtype);
  Strided flat(TensorSlot base, const State& state) const;
  void convert(TensorSlot base, ir::DType dtype);
  bool is_all_of_base(const Operand& operand) const;

  const PlanFacts& facts_;
  PlanWriter& writer_;
  ir::DType narrow_dtype_;
  std::map<TensorSlot, Layout> layouts_;
  std::map<TensorSlot, plan::Block> notes_;  // By base: they follow the statement that makes it.
  std::map<TensorSlot, plan::Expr> totals_;  // By family: the size of its buffer so far.
  std::map<TensorSlot, State> states_;       // By family.
  std::map<TensorSlot, State> originals_;
};

}  // namespace deuteron::autodiff
