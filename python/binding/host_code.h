// Host code that only Python can run; see `plan::Callback`.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "call.h"
#include "runtime/plan_executor.h"

namespace deuteron::python {

/// A slot that owns a PyTorch tensor. It must be dropped with the GIL held.
HostTensor own(nb::object tensor);

/// Whatever the expression raises becomes the cause of an error at `loc`.
nb::object run_host_code(const Call& call, const std::string& expression, const nb::list& operands,
                         const Loc& loc);

/// Puts what a call back gave into the slots of `yield`, and gives the tensors among it.
std::vector<nb::object> receive(const plan::Yield& yield, nb::handle value,
                                const nb::list& operands, Device device, Frame& frame,
                                const Loc& loc);

/// As `frontend::Environment::trace`.
std::optional<frontend::Object> trace_host_code(const Call& call, const std::string& expression,
                                                const std::vector<frontend::Object>& operands,
                                                const Loc& loc);

}  // namespace deuteron::python
