// Builds the scalar code by which a block counts work items.
#pragma once

#include <cstdint>
#include <utility>

#include "ir/builder.h"
#include "ir/views.h"

namespace deuteron::cuda {

/// Unsigned scalar arithmetic that folds what it can, to keep the emitted code short.
class Counting {
 public:
  explicit Counting(ir::Builder& builder) : builder_(builder) {}

  ir::Value* number(int64_t value) const {
    return builder_.kernel().constant(ir::DType::U32, value);
  }

  ir::Value* operator()(ir::OpKind kind, ir::Value* a, ir::Value* b) const;

  /// An empty range of the root launches nothing.
  ir::Value* trips(const ir::Range& range, bool may_be_empty = false) const;

 private:
  ir::Builder& builder_;
};

/// The running sums of counts that `width` threads of a warp hold, a power of two of them. The
/// other threads hold copies.
class WarpSums {
 public:
  WarpSums(ir::Builder& builder, int64_t width);

  /// Which of the counts this thread holds.
  ir::Value* lane() const { return lane_; }

  /// Takes this thread's count, and gives the sum of all.
  ir::Value* add_up(ir::Value* own);

  /// For a number below that sum, the lane whose count covers it, and its place within that count.
  std::pair<ir::Value*, ir::Value*> find(ir::Value* number) const;

 private:
  ir::Value* sum_up_to(ir::Value* lane) const;

  ir::Builder& builder_;
  Counting count_;
  int64_t width_;
  ir::Value* lane_;
  ir::Value* sum_ = nullptr;  // With this thread's own count.
};

}  // namespace deuteron::cuda
