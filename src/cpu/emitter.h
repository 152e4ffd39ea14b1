// Prints a lowered kernel as C++.
#pragma once

#include "cpu/program.h"
#include "cpu/schedule.h"
#include "ir/ir.h"

namespace deuteron::cpu {

/// Fills in the entry and the source of a program.
///
/// Needs: the passes of cpu/lower.h.
Program emit(const ir::Kernel& kernel, const Target& target, const Schedule& schedule);

}  // namespace deuteron::cpu
