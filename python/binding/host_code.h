// Host code that only Python can run; see `plan::Callback`.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "call.h"
#include "runtime/plan_executor.h"

namespace deuteron::python {

/// A `HostTensor::base` that owns an object, and a slot that owns a tensor. Both must be dropped
/// with the GIL held.
std::shared_ptr<void> hold(nb::object object);
HostTensor own(nb::object tensor);

/// The `Library` of _host_code.py that a call's host code computes with. It is NumPy if the first
/// tensor is not PyTorch's, and the kernel speaks NumPy or PyTorch is not installed.
nb::object library_of(const Call& call);

/// `value`, which was built from `operand`, in the terms of `library`.
nb::object as_operand(nb::handle library, const plan::Result& operand, nb::object value);

/// Whatever the expression raises becomes the cause of an error at `loc`.
nb::object run_host_code(const Call& call, nb::handle library, const std::string& expression,
                         const nb::list& operands, const Loc& loc);

/// Puts what a call back gave into the slots of `yield`, and gives PyTorch's tensors among it.
/// `written` has the inputs that the plan writes.
std::vector<nb::object> receive(nb::handle library, const plan::Yield& yield, nb::handle value,
                                const nb::list& operands, const std::vector<nb::object>& written,
                                Device device, Frame& frame, const Loc& loc);

/// As `frontend::Environment::trace`.
std::optional<frontend::Object> trace_host_code(const Call& call, const std::string& expression,
                                                const std::vector<frontend::Object>& operands,
                                                const Loc& loc);

}  // namespace deuteron::python
