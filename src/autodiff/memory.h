// Where the backward finds the gradients of a kernel's tensors, and the values that it loaded.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "autodiff/activity.h"
#include "autodiff/iterations.h"

namespace deuteron::autodiff {

class Memory {
 public:
  /// Throws an `Error` at an access that cannot be differentiated.
  Memory(Draft& draft, const Iterations& iterations, const Activity& is_active,
         const std::vector<TensorRole>& roles);

  /// A tensor that has what `load` gave in the forward; null if the kernel wrote there both before
  /// and after it.
  ir::Tensor* source_of(ir::Access load) const;

  /// Whether the reverse of the write has anything to do.
  bool has_gradient(ir::Access write) const;

  /// Whether the reverse of the loop must take its iterations from the last to the first.
  bool is_ordered(ir::Op* loop) const;

  /// Adds to the gradient of what was loaded.
  void give(ir::Builder& builder, ir::Access load, const ir::ValueMap& primals,
            ir::Value* gradient) const;

  /// The gradient of what was written. What a store replaced is left with none.
  ir::Value* take(ir::Builder& builder, ir::Access write, const ir::ValueMap& primals) const;

 private:
  const TensorRole& role_of(const ir::Tensor* tensor) const;
  ir::Tensor* buffer(Buffer::Kind kind, const ir::Tensor* tensor, ir::DType dtype) const;
  bool is_running(const ir::Tensor* tensor) const { return running_.contains(tensor->storage); }
  const std::vector<ir::Access>& writes_to(const ir::Tensor* tensor) const;

  void check(ir::Access access) const;
  bool can_compare(const ir::Tensor* tensor) const;
  bool may_be_replaced(ir::Access write) const;
  bool has_one_taker(ir::Access store) const;

  Draft& draft_;
  const Iterations& iterations_;
  const Activity& is_active_;
  const std::vector<TensorRole>& roles_;
  std::map<int, std::vector<ir::Access>> writes_;  // By storage.
  std::set<int> running_;                          // The storages whose gradients are `Running`.
  bool has_fence_;
};

}  // namespace deuteron::autodiff
