// Prints a lowered kernel as C++.
#pragma once

#include <set>

#include "cpu/program.h"
#include "cpu/schedule.h"
#include "ir/ir.h"

namespace deuteron::cpu {

/// Fills in the entry, the source and the scratch size of a program.
///
/// Needs: the passes of cpu/lower.h, which give `whole_axes`.
Program emit(const ir::Kernel& kernel, const Target& target, const Schedule& schedule,
             const std::set<const ir::Axis*>& whole_axes);

}  // namespace deuteron::cpu
