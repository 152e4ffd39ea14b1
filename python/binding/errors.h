// From `Error` to `deuteron.Error`.
#pragma once

#include "objects.h"
#include "support/error.h"

namespace deuteron::python {

/// An error that has no place of its own gets `fallback`.
nb::object to_exception(const Error& error, const Loc& fallback = {});

/// Sets the Python error for the exception that is being handled.
void set_python_error(const Loc& fallback = {}) noexcept;

}  // namespace deuteron::python
