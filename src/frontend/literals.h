// The meaning of name, number and string tokens.
#pragma once

#include <optional>

#include "frontend/ast.h"

namespace deuteron::frontend {

/// What only the Unicode database can tell. The library carries none, so the binding lends
/// Python's. Without one, names are compared as they are spelt, and `\N{...}` is refused.
struct UnicodeDatabase {
  std::string (*normalize)(std::string_view name);  // To NFKC, as Python does with names.
  std::optional<std::string> (*character_named)(std::string_view name);
};

/// To be called before anything is parsed.
void use_unicode_database(const UnicodeDatabase& database);

std::string read_name(std::string_view token);

/// Fills in `node`, whose `spelling` is a number token.
void read_number(Node& node);

/// Whether `node` is 2 to the 63, which is a number only with a minus before it.
bool is_magnitude_of_lowest_integer(const Node& node);

// A string starts as an empty Text, and may become an FString or a Literal as it grows.

void append_string(Node& node, std::string_view token);

/// Adds a piece of the f-string that starts with the token `opening`.
void append_piece(Node& node, std::string_view opening, std::string_view piece);

/// Adds text that holds no escapes.
void append_verbatim(Node& node, std::string_view text);

}  // namespace deuteron::frontend
