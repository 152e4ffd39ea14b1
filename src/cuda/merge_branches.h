// One branch in place of several, where registers are short.
#pragma once

#include "ir/ir.h"

namespace deuteron::cuda {

/// Every tile that is live at a branch is held whole. So a stretch of lane-by-lane work whose
/// branches mostly do nothing, as those round masks, gets one version without them and one with:
///
///   a = f(s); b = if (x) a else g(a); c = h(a, b)
///
///   c = if (x) {a = f(s); h(a, a)} else {a = f(s); b = if (x) a else g(a); h(a, b)}
///
/// In the second version, the branches give way to selects, unless they load.
void merge_branches(ir::Kernel& kernel, ir::Region& region);

}  // namespace deuteron::cuda
