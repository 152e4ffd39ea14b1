// For targets that have no instructions for the 8-bit floats.
#pragma once

#include "ir/ir.h"

namespace deuteron {

/// Spells each `Cast` to or from e4m3 or e5m2 as a `Bitcast` of u8 and arithmetic on wider types.
/// The results are those of `ir::convert`, bit for bit. Dots keep their operands.
///
/// Needs: to run after `bind_block_sizes`, which may make casts. Layouts are welcome.
void expand_fp8_casts(ir::Kernel& kernel);

}  // namespace deuteron
