#include "frontend/builtins.h"

namespace deuteron::frontend {

void add_random_builtins(BuiltinTable& /*table*/) {}

}  // namespace deuteron::frontend
