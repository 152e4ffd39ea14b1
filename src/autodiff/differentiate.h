// Reverse-mode differentiation of a launch plan.
#pragma once

#include <vector>

#include "ir/plan.h"

namespace deuteron::autodiff {

struct Request {
  /// The `plan::Input::input` numbers of the tensors whose gradients are wanted. None overlaps
  /// itself, as an expanded tensor does. One of 8-bit floats or of integers is differentiated
  /// straight through: as if it held real numbers.
  std::vector<int> inputs;
  bool deterministic = false;        // Sums are made in a fixed order.
  int processor_count = 1;           // Of the device: how far sums are worth splitting.
  std::vector<int64_t> block_sizes;  // The forward config's, with 0 where it has none.
  std::vector<ir::Number> scalars;   // The plan's slots, with the scalar inputs of a call.
  int64_t widest_dot = 0;  // Up to this square, the device runs a chain of 16-bit dots in one tile.
};

/// Two plans that share their slots' numbers, and a tape: what `forward` pushes, `backward` pops.
struct Derivative {
  /// An input that is written, or what holds a tensor of the result: an allocation, a call back's
  /// tensor, or a `plan::Rebind` of those. It is never a view.
  struct Output {
    plan::TensorSlot slot = -1;
    ir::DType gradient_dtype = ir::DType::F32;
  };

  /// Takes the inputs and config of the original, and has the same result and effects. Its guards
  /// are what a call must meet beyond the original's; that of `Request::scalars` does.
  plan::Plan forward;

  /// Those that depend on a wanted input, by their slots when `forward` returns. Integers are not.
  std::vector<Output> outputs;

  /// Tensor input `i` is the gradient of `outputs[i]`: it is 16-byte aligned and has that tensor's
  /// sizes, and also its strides unless it is an input, whose gradient is contiguous. A place
  /// that several elements share holds the sum of theirs. None is written. There are no scalar
  /// inputs and no guards.
  ///
  /// It returns a tuple with a new tensor, or None for zeros, for each of `Request::inputs`. For an
  /// input that is written, that is the gradient of the value that it had at first.
  ///
  /// Its first tunables are those of `forward`, and its config must give them the block sizes that
  /// `forward` runs with.
  plan::Plan backward;
};

/// Throws an `Error` with `Code::Gradient`, at the line that cannot be differentiated.
Derivative differentiate(const plan::Plan& plan, const Request& request);

}  // namespace deuteron::autodiff
