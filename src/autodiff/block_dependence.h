// Whether what a kernel writes depends on a block size.
#pragma once

#include "autodiff/draft.h"
#include "autodiff/iterations.h"

namespace deuteron::autodiff {

enum class BlockDependence {
  None,
  /// The bounds of its tiles reach loop bounds and branch conditions, but only to skip what a mask
  /// rules out anyway, or by way of a quotient that all elements of a tile have. So each launch of
  /// the backward may cut it in its own way, as long as tiles with such a quotient stay aligned.
  Harmless,
  Possible,
};

/// Of the draft, once its softmaxes are prepared. Roundings do not count.
BlockDependence dependence_on_block(const Draft& draft, const Iterations& iterations,
                                    const ir::Axis* axis);

}  // namespace deuteron::autodiff
