// Running a launch plan for a caller in Python.
#pragma once

#include "call.h"
#include "runtime/specialization.h"

namespace deuteron::python {

/// Allocates through PyTorch, launches on its current stream, keeps autograd informed, and gives
/// what the kernel returns. `definition` is the place of the kernel's `def`.
nb::object run_plan(const Specialization& specialization, const Call& call, const Loc& definition);

}  // namespace deuteron::python
