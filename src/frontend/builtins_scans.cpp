#include "frontend/builtins.h"

namespace deuteron::frontend {

void add_scan_builtins(BuiltinTable& /*table*/) {}

}  // namespace deuteron::frontend
