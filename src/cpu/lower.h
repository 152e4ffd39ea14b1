// Brings a kernel down to what the CPU emitter prints.
#pragma once

#include "ir/ir.h"

namespace deuteron::cpu {

/// Spells out `LogSumExp`, moves arithmetic on bools to integers, and gives a dot's operands the
/// dtype of its result.
///
/// Needs: block sizes bound.
void expand_ops(ir::Kernel& kernel);

/// The emitter masks an axis by stopping its loops short, so it never computes a masked lane. This
/// finds the axes whose masked lanes can still be seen (through a reshape, a carry, or an inner
/// loop over the same axis), makes their masks explicit, and leaves them as slices:
///
///   for t: acc += load(x, t)   =>   for i step B: acc += load(x, i, iota < stop - i)
///
/// Needs: `expand_ops`.
void spell_out_visible_masks(ir::Kernel& kernel);

}  // namespace deuteron::cpu
