// Recognising the functions and classes that the front end knows, whatever a user calls them.
#pragma once

#include "objects.h"

namespace deuteron::python {

/// The object's place in `frontend::known_names()`, or -1.
int find_known(nb::handle object);

}  // namespace deuteron::python
