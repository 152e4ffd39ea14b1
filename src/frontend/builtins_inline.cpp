#include "frontend/builtins.h"

namespace deuteron::frontend {

void add_inline_builtins(BuiltinTable& /*table*/) {}

}  // namespace deuteron::frontend
