// Host code that only Python can run; see `plan::Callback`.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "call.h"
#include "frontend/frontend.h"

namespace deuteron::python {

/// Evaluates `expression` with `locals`, inside the kernel's function. An exception that it raises
/// becomes the cause of an error at `loc`.
nb::object run_host_code(const Call& call, const std::string& expression, const nb::dict& locals,
                         const Loc& loc);

/// As `frontend::Environment::trace`.
std::optional<frontend::Object> trace_host_code(const Call& call, const std::string& expression,
                                                const std::vector<std::string>& names,
                                                const std::vector<frontend::Object>& values);

}  // namespace deuteron::python
