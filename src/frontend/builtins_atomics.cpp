#include "frontend/builtins.h"

namespace deuteron::frontend {

void add_atomic_builtins(BuiltinTable& /*table*/) {}

}  // namespace deuteron::frontend
