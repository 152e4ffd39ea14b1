#pragma once

#include "ir/ir.h"

namespace deuteron {

/// Skips the first and last tiles of a loop where a mask on lane indices rules out every lane:
///
///   for j = 0 to n:  softmax step on select(i >= j, s, -inf)
///     =>  for j = 0 to min(n, the tile after i's last lane):  the same
///
/// A mask is made of `<`, `<=`, `and`, `or` and `not` on sums of lane indices and scalars; any
/// other part of it is taken to hold anywhere. All that the loop carries must be sums that the mask
/// zeroes, or belong to a log-sum-exp whose scores it sets to -inf. Its only effects may be
/// atomic adds of what the mask zeroes.
///
/// Leaves: at least one iteration, and any bound that the program computes itself. A NaN or an
/// infinity in a skipped tile no longer spreads by way of a weight of 0.
void narrow_loops(ir::Kernel& kernel);

}  // namespace deuteron
