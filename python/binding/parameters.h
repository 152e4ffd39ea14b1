// Matching a call's arguments to a Python function's parameters.
#pragma once

#include <vector>

#include "objects.h"

namespace deuteron::python {

struct Parameter {
  nb::object name;
  bool positional = true;
  bool keyword = true;
  int from_end = 0;  // 1 for the last positional parameter, 2 for the one before it, and so on.

  /// As it stands now; null if there is none.
  nb::object default_in(nb::handle function) const;
};

/// In order, and without `*args` and `**kwargs`.
std::vector<Parameter> parameters_of(nb::handle function);

/// A value for each parameter. `args` is a tuple, and `kwargs` a dict or null.
std::vector<nb::object> bind_arguments(nb::handle function,
                                       const std::vector<Parameter>& parameters, nb::handle args,
                                       nb::handle kwargs);

}  // namespace deuteron::python
