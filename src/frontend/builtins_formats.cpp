#include "frontend/builtins.h"

namespace deuteron::frontend {

void add_format_builtins(BuiltinTable& /*table*/) {}

}  // namespace deuteron::frontend
