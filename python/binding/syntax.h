// What the parser needs from Python, and what Python needs from the parser.
#pragma once

#include "objects.h"

namespace deuteron::python {

void define_syntax(nb::module_& module);

}  // namespace deuteron::python
