#include "frontend/builtins.h"

namespace deuteron::frontend {

void add_piece_builtins(BuiltinTable& /*table*/) {}

}  // namespace deuteron::frontend
