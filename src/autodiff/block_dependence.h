// Whether what a kernel writes depends on a block size.
#pragma once

#include "autodiff/draft.h"

namespace deuteron::autodiff {

enum class BlockDependence {
  None,
  /// The bounds of its tiles reach loop bounds and branch conditions. Kernels do that to skip what
  /// a mask rules out anyway.
  Unlikely,
  Possible,
};

/// Of the draft, once its softmaxes are prepared. Roundings do not count.
BlockDependence dependence_on_block(const Draft& draft, const ir::Axis* axis);

}  // namespace deuteron::autodiff
