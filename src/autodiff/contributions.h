// Which iterations of a backward kernel add to which elements of a gradient.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "autodiff/bound_kernel.h"
#include "autodiff/nests.h"

namespace deuteron::autodiff {

/// The attribute of a loop over one chunk of a range with given bounds. The root's first range
/// counts the chunks, which follow each other and make up all of it.
inline constexpr std::string_view kChunked = "chunked";

/// What the iterations of a scope do to the elements that an access names.
enum class Part {
  Apart,     // Each has elements of its own. So has a branch, and a range with one iteration.
  Summed,    // All have the same.
  Colliding  // Nothing is known.
};

/// From `low` up to `high`, both in constants and parameters.
struct Span {
  Affine low;
  Affine high;
};

/// For each dimension of a tensor, the indices that an access keeps within, if they are known.
using Box = std::vector<std::optional<Span>>;

/// An access, and how it moves through its tensor.
struct Reach {
  ir::Access access;
  std::vector<Scope> scopes;
  std::vector<Part> parts;  // One for each scope.
  bool has_lanes_apart = false;
  Box box;
  bool fills_box = false;  // As far as that lies within the tensor.

  bool has(Part part) const;
  /// Whether no element is named twice in a launch.
  bool is_exclusive() const;
  /// Whether all its indices are valid, whatever its mask and the branches round it say.
  bool stays_inside() const;
};

Reach reach_of(const ir::Uses& uses, ir::Access access);

/// The atomic adds to `Sum` buffers, in program order.
std::vector<ir::Op*> contributions_of(const BoundKernel& bound);

/// The indices and the mask of an access.
std::vector<ir::Value*> address_of(ir::Access access);

bool have_same_address(ir::Access a, ir::Access b);
bool are_disjoint(const Box& a, const Box& b);

/// Whether boxes that are disjoint make up all of `tensor`.
bool covers(std::vector<Box> boxes, const ir::Tensor* tensor);

/// Takes ops whose results are unused out of the kernel, and then all that only they needed.
void remove_ops(ir::Kernel& kernel, const std::vector<ir::Op*>& ops);

/// A copy that has only the contributions at these places of `contributions_of`.
BoundKernel with_only(const BoundKernel& bound, const std::vector<size_t>& places);

}  // namespace deuteron::autodiff
