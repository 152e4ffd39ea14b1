#include "frontend/builtins.h"

namespace deuteron::frontend {

void add_collection_builtins(BuiltinTable& /*table*/) {}

}  // namespace deuteron::frontend
