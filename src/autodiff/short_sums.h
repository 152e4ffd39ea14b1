// When computing dots again costs less than adding their products atomically.
#pragma once

#include "ir/ir.h"

namespace deuteron::autodiff {

/// Whether the device can run all the dots of `kernel` as one chain; see `Request::widest_dot`.
bool has_narrow_dots(const ir::Kernel& kernel, int64_t widest);

/// Whether the sums that `kernel` adds to memory are so many, and have so few terms each, that
/// clearing and rounding a float32 copy of them would take longer than running `kernel` does.
bool has_short_sums(ir::Kernel kernel, int64_t widest);

}  // namespace deuteron::autodiff
