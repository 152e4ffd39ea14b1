// Operations on whole host tensors.
#include "frontend/builtins.h"

namespace deuteron::frontend {

void add_host_builtins(BuiltinTable& /*table*/) {}

}  // namespace deuteron::frontend
