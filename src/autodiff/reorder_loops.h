// Chooses a backward's loop order afresh.
#pragma once

#include <optional>
#include <vector>

#include "autodiff/contributions.h"

namespace deuteron::autodiff {

/// The scopes round a contribution, down to its innermost loop, and what they do to its elements. A
/// summed range from which later bounds are loaded, as a jagged batch's is, counts as colliding.
struct Nest {
  Reach reach;
  std::vector<Part> parts;

  explicit Nest(Reach whole);

  const Scope& scope(size_t i) const { return reach.scopes[i]; }
  ir::Op* innermost() const { return scope(parts.size() - 1).op; }
  bool has_sums() const;
  /// The ranges that are not summed, as far as they can be a root's.
  std::vector<ir::Range> parallel_ranges() const;
};

/// Makes the summed ranges of each nest its innermost loops, and the others the root's:
///
///   parallel i, j: for k: d[i, k] += f(i, j, k)  =>  parallel i, k: for j: d[i, k] += f(i, j, k)
///
/// and then gathers the sums. Every effect of the kernel stands under the innermost loop of just
/// one of `nests`, which all have the same parallel ranges, and nothing that it writes is loaded.
///
/// With more than one of `chunks`, the longest summed range is cut into at most that many, over
/// which the root gets a new first range.
///
/// Gives the kernels that must run first; or nothing, and leaves `bound` useless, if the loops
/// carry values or their bounds cannot be turned round.
std::optional<std::vector<BoundKernel>> reorder_loops(BoundKernel& bound,
                                                      std::vector<Scratch>& scratch,
                                                      const std::vector<Nest>& nests,
                                                      int64_t chunks);

}  // namespace deuteron::autodiff
