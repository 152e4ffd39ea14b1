// Clean-ups that any stage may run.
#pragma once

#include "ir/ir.h"

namespace deuteron {

/// Until nothing changes: folds constants and identities, moves pointwise ops before broadcasts,
/// folds extracts, inlines constant branches, merges equal ops, hoists loop invariants and removes
/// dead code.
///
/// Results keep their bits, but for the sign of a zero and for `acc + dot(a, b, 0)`, which becomes
/// `dot(a, b, acc)`.
///
/// Needs: no layouts. Leaves: a constant operand of a commutative op comes second.
void simplify(ir::Kernel& kernel);

/// Removes the ops, carries and `If` results that no effect depends on. See `has_effect`.
/// Layouts are welcome.
void remove_dead_code(ir::Kernel& kernel);

}  // namespace deuteron
