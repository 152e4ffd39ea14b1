// For a loop whose bounds follow an outer range, finds the outer tiles that visit each inner one.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "autodiff/contributions.h"

namespace deuteron::autodiff {

/// The two loops trade places, so the inner range becomes its *hull*, over all outer iterations.
///
/// That is exact only if each tile of the hull is visited whole or not at all. So the outer range
/// is taken to have run in *granules*, as it may have if its block size is free, and the inner
/// bounds must be multiples of a *unit*. The tiles of the backward divide those.
struct Inversion {
  size_t outer = 0;  // Places among the scopes. Those between are scalar loops, and disappear.
  size_t inner = 0;
  int64_t granule = 0;
  int64_t unit = 0;
  std::vector<Affine> hull_begins;  // The largest holds,
  std::vector<Affine> hull_ends;    // and the least.

  /// If all other bounds are the granule's position plus something fixed: those offsets.
  bool is_affine = true;
  std::vector<Affine> begin_offsets;
  std::vector<Affine> end_offsets;

  /// Otherwise, for each unit: a count of runs, and for each run its begin, its end, and how often
  /// it visits. The leading dimensions are the positions of `table_scopes`.
  ir::Tensor* table = nullptr;
  std::vector<size_t> table_scopes;
};

/// `parts` are those of `reach`, and the bounds of the scope `inner` follow summed ones.
std::optional<Inversion> invert_bounds(const Reach& reach, const std::vector<Part>& parts,
                                       size_t inner);

/// Sets the table, and gives the kernel that fills it by running the loops without their work.
std::optional<BoundKernel> tabulate_visits(BoundKernel& bound, std::vector<Scratch>& scratch,
                                           const std::vector<Scope>& scopes, Inversion& inversion);

/// The `Min` or `Max` of terms that are given.
plan::Expr extreme_expr(const BoundKernel& bound, ir::OpKind kind,
                        const std::vector<Affine>& terms);

using StandIn = std::function<ir::Value*(ir::Value*)>;

/// The inner range's new bounds.
ir::Range hull_of(ir::Builder& builder, const Inversion& inversion, const StandIn& stand_in);

/// The part of `outer` that visits the inner tile at `position`, if the inversion is affine.
ir::Range visitors_of(ir::Builder& builder, const Inversion& inversion, ir::Range outer,
                      ir::Value* position, const StandIn& stand_in);

/// Where the table's entries for the inner tile at `position` are, all but the last index.
std::vector<ir::Index> table_row(ir::Builder& builder, const Inversion& inversion,
                                 const std::vector<Scope>& scopes, ir::Value* position,
                                 const StandIn& stand_in);

}  // namespace deuteron::autodiff
