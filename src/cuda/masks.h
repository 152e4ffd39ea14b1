// The masks of axes as IR, for the passes that make them explicit.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "cuda/mapping.h"
#include "ir/builder.h"
#include "ir/rewrite.h"

namespace deuteron::cuda {

/// `at` is always an op that the kernel held when this was made; it says which loops apply.
class Masks {
 public:
  Masks(const ir::Kernel& kernel, const Mapping& mapping) : uses_(kernel), mapping_(&mapping) {}

  const ir::Uses& uses() const { return uses_; }

  /// Whether some lane of the axis, padding included, can be masked.
  bool is_partial(const ir::Axis* axis, const ir::Op* at) const;

  /// Whether the axis has the same mask at both ops.
  bool is_same(const ir::Axis* axis, const ir::Op* a, const ir::Op* b) const;

  /// Whether a masked lane can become valid later, because its loop carries a tile of the axis.
  bool is_carried(const ir::Axis* axis, const ir::Op* at) const;

  /// The number of valid lanes, as an i32.
  ir::Value* valid(ir::Builder& builder, const ir::Axis* axis, const ir::Op* at) const;

  /// A bool tile over `axes` that is true in the valid lanes of `dim`.
  ir::Value* lane_mask(ir::Builder& builder, const std::vector<ir::Axis*>& axes, int dim,
                       const ir::Op* at) const;

  /// `value` with `filler` in the masked lanes of `dim`.
  ir::Value* fill(ir::Builder& builder, ir::Value* value, int dim, ir::Number filler,
                  const ir::Op* at) const;

  /// Operand 0 or 1 of a dot, with zeros in all the masked lanes that could show in the result.
  /// Dots that read one tile both ways round share the work.
  ir::Value* dot_operand(ir::Builder& builder, const ir::Op* dot, int operand);

 private:
  ir::Value* clear(ir::Builder& builder, ir::Value* tile, int k, const ir::Op* dot) const;
  bool holds_zeros(const ir::Value* value, int dim, const ir::Op* at) const;

  ir::Uses uses_;
  const Mapping* mapping_;
  std::map<std::pair<const ir::Op*, const ir::Value*>, ir::Value*> cleared_;  // By parent and tile.
};

}  // namespace deuteron::cuda
