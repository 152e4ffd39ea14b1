// Turns a backward kernel into statements of the backward plan.
#pragma once

#include <functional>
#include <vector>

#include "autodiff/gradient_buffers.h"

namespace deuteron::autodiff {

/// What the `Buffer`s of a backward kernel refer to.
struct Surroundings {
  /// For each tensor of the forward kernel: what it is, and a number of elements that its offset is
  /// a multiple of.
  std::vector<Operand> operands;
  std::vector<int> alignments;
  std::vector<Scratch> scratch;
  std::vector<TensorSlot> scratch_slots;  // Of the first ones, which exist already.
  /// Gives the slot of a `Before` or `After` buffer, and corrects the parameter if that is a copy.
  std::function<TensorSlot(BoundKernel&, ir::Tensor*)> primal;
};

/// Places the sums of `backward`, and appends its launches with the allocations that they need.
void write_steps(BoundKernel backward, Surroundings& around, GradientBuffers& gradients,
                 PlanWriter& writer, const Request& request);

}  // namespace deuteron::autodiff
