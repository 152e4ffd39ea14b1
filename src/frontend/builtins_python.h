// Parts of the table of Python's own functions.
#pragma once

#include "frontend/builtins.h"

namespace deuteron::frontend {

void add_string_methods(BuiltinTable& table);
void add_object_builtins(BuiltinTable& table);

}  // namespace deuteron::frontend
