// Running a launch plan for a caller in Python.
#pragma once

#include "call.h"
#include "runtime/specialization.h"

namespace deuteron::python {

/// The kernel that a plan is run for.
struct Caller {
  nb::handle kernel;  // The `deuteron.Kernel`, which is told of warnings.
  const Loc& definition;
  bool prefers_numpy = false;
};

/// Allocates through PyTorch, launches on its current stream, keeps autograd informed, and gives
/// what the kernel returns. NumPy allocates instead if it is preferred, or PyTorch is not
/// installed.
nb::object run_plan(const Specialization& specialization, const Call& call, const Caller& caller);

nb::object to_python(const plan::Expr& expr, const std::vector<ir::Number>& slots);

/// Hands `warning` to the `deuteron.Kernel`, which may ignore it.
void warn(nb::handle kernel, const plan::Warning& warning);

}  // namespace deuteron::python
