// Reverse mode over one kernel.
#pragma once

#include <optional>
#include <vector>

#include "autodiff/bound_kernel.h"

namespace deuteron::autodiff {

/// For each tensor of `kernel`, whether a write makes it depend differentiably on the tensors that
/// are `active` at the launch. Tensors with the same `storage` that is written count as one. It
/// throws nothing: what cannot be differentiated counts as a dependence.
std::vector<bool> written_from(const ir::Kernel& kernel, const std::vector<bool>& active);

/// What is asked of one tensor of a forward kernel.
struct TensorRole {
  /// The gradient of its contents before the launch is wanted. If the kernel writes the tensor too,
  /// or another of its storage, then that is `Buffer::Kind::Running`, and otherwise a `Sum`.
  bool is_active = false;

  /// Set if it is written, and its contents after the launch have a gradient: the dtype of the
  /// `Incoming` buffer. A `Running` one, which has the `sum_dtype`, may be used in its place, and
  /// must be if `is_active` or if a write can replace or repeat another.
  std::optional<ir::DType> incoming;

  bool overlaps_itself = false;  // Two of its elements may be one, other than by a stride of 0.
};

struct Reversal {
  BoundKernel forward;  // Also stores what the backward should not compute again.
  /// In the forward's loop order: each active load has become an atomic add to a `Sum`. Loops whose
  /// carries are only summed or merged by a log-sum-exp carry nothing but sums of gradients.
  BoundKernel backward;
  std::vector<Scratch> saved;  // What the `Scratch` buffers of both mean.
};

/// `forward` has been simplified, and its log-sum-exps found. `configured` has the config's block
/// sizes, with 0 where it has none.
///
/// In the backward, an axis whose `tunable` is `kFreeAxis` may have any block size up to its
/// `max_block`. One that keeps its number gets the forward's.
///
/// Throws an `Error` with `Code::Gradient` at what cannot be differentiated.
Reversal reverse_kernel(const BoundKernel& forward, const std::vector<TensorRole>& roles,
                        const std::vector<int64_t>& configured);

constexpr int kFreeAxis = 1 << 20;

}  // namespace deuteron::autodiff
