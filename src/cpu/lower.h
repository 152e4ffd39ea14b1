// Brings a kernel down to what the CPU emitter prints.
#pragma once

#include <set>

#include "ir/ir.h"

namespace deuteron::cpu {

/// Spells out `LogSumExp`, moves arithmetic on bools to integers, and gives a dot's operands the
/// dtype of its result.
///
/// Needs: block sizes bound.
void expand_ops(ir::Kernel& kernel);

/// The emitter masks an axis by stopping its loops short, so it never computes a masked lane. This
/// finds the axes whose masked lanes can still be seen (through a reshape, a carry, or an inner
/// loop over the same axis), and makes their masks explicit in accesses, reductions and dots:
///
///   for t: acc += load(x, t)   =>   for t: acc += load(x, t, iota < stop - position)
///
/// Gives those axes, all of whose lanes the emitter must compute.
///
/// Needs: `expand_ops`.
std::set<const ir::Axis*> spell_out_visible_masks(ir::Kernel& kernel);

}  // namespace deuteron::cpu
