// Decides how the sums of a backward kernel reach memory.
#pragma once

#include <map>
#include <vector>

#include "autodiff/bound_kernel.h"
#include "autodiff/differentiate.h"

namespace deuteron::autodiff {

/// The gradient of one of the forward kernel's tensors.
struct Target {
  int base = -1;          // Equal for those that may overlap.
  bool overlaps = false;  // Two of its elements may be one, other than by a stride of 0.
  bool is_empty = false;  // Nothing has been added to its base yet.
};

/// What a kernel's atomic adds to a `Sum` buffer amount to.
enum class Write {
  Covering,   // Each element gets exactly one.
  Exclusive,  // None gets more than one.
  Colliding,
  Final,  // They and its stores need only the buffer's dtype, whatever it held before.
};

struct Step {
  BoundKernel bound;
  std::map<int, Write> writes;  // By `Buffer::index`.
  bool is_rehearsal = false;    // It must leave the `Running` buffers as they were.
};

/// Kernels that together do what `backward` does, with few atomics: it may be cut into several,
/// each with the loop order that suits its gradients, and sums over the root's iterations go by way
/// of partial sums. For a deterministic request, no sum depends on the order of atomics.
///
/// `targets` has an entry for each tensor of the forward kernel. New buffers join `scratch`.
std::vector<Step> place_sums(BoundKernel backward, std::vector<Target> targets,
                             std::vector<Scratch>& scratch, const Request& request);

}  // namespace deuteron::autodiff
