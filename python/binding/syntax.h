// What the parser needs from Python, and a view of its trees for the tests.
#pragma once

#include "objects.h"

namespace deuteron::python {

void define_syntax(nb::module_& module);

}  // namespace deuteron::python
