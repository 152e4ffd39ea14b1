// Small kernels that run before or after a derived one, and share its parameters.
#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "autodiff/bound_kernel.h"
#include "autodiff/nests.h"

namespace deuteron::autodiff {

/// A copy of `bound` with the root that `build` makes. `bound` keeps its own.
BoundKernel side_kernel(BoundKernel& bound, std::string_view suffix,
                        const std::function<void()>& build);

/// Makes a new root, with one iteration if there are no ranges, and gives a builder for its body.
/// `map` learns the new positions and stops of ranges that have some.
ir::Builder open_root(ir::Kernel& kernel, std::vector<ir::Range> ranges, ir::ValueMap& map);

/// A tile of a tensor.
struct Place {
  std::vector<ir::Index> indices;
  std::vector<ir::Axis*> axes;

  ir::Value* load(ir::Builder& builder, ir::Tensor* tensor) const {
    return builder.load(tensor, indices, axes);
  }
  void fill(ir::Builder& builder, ir::Tensor* tensor) const;
};

/// A range from 0 to `size` whose block size the schedule picks.
ir::Range free_range(BoundKernel& bound, ir::Value* size);

/// Makes a new root whose iterations share out the elements of a tensor with these sizes.
Place over_elements(BoundKernel& bound, const std::vector<ir::Value*>& sizes);

ir::Tensor* add_scratch(BoundKernel& bound, std::vector<Scratch>& all, Scratch scratch);

/// Memory with room for a value from each iteration of some ranges.
class Spill {
 public:
  /// Nothing unless the ranges have given bounds, and each tile's lanes are one of `type`'s axes,
  /// whose others are slices. The memory is contiguous along `fast_dim`, or else the last.
  static std::optional<Spill> make(BoundKernel& bound, std::vector<Scratch>& all,
                                   const std::vector<Scope>& scopes, const ir::Value* value,
                                   int fast_dim = -1);

  ir::Tensor* tensor = nullptr;

  /// Those of the iteration that `map` makes of the ranges' positions. The ranges without lanes
  /// come first, in their order.
  std::vector<ir::Index> indices(ir::Builder& builder, const ir::ValueMap& map) const;

 private:
  struct Dimension {
    ir::Range range;  // Empty for a slice.
    int lanes = -1;
  };
  std::vector<Dimension> dimensions_;
};

/// Turns long slices whose lanes never meet into ranges of the root, so that blocks can share them.
void spread_slices(BoundKernel& bound);

}  // namespace deuteron::autodiff
