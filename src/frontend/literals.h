// The meaning of number and string tokens.
#pragma once

#include "frontend/ast.h"

namespace deuteron::frontend {

/// Fills in `node`, whose `spelling` is a number token.
void read_number(Node& node);

/// Adds a string token to `node`, which starts as an empty Text and may become an FString or a
/// Literal. Adjacent tokens make one string.
void append_string(Node& node, std::string_view token);

}  // namespace deuteron::frontend
