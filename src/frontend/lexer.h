// Splits Python source into tokens.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "support/error.h"

namespace deuteron::frontend {

struct Token {
  enum class Kind { Name, Number, String, Symbol, Newline, Indent, Dedent, End };

  Kind kind = Kind::End;
  std::string_view text;  // A piece of the source; a string keeps its prefix and quotes.
};

/// The place of a piece of `source->text`, cut off at the end of its first line.
Loc locate(const std::shared_ptr<const Source>& source, std::string_view piece);

/// The tokens of a piece of `source->text`. Its first line sets the outermost indentation. If it is
/// `bracketed`, line breaks and indentation mean nothing.
std::vector<Token> tokenize(const std::shared_ptr<const Source>& source, std::string_view piece,
                            bool bracketed);

}  // namespace deuteron::frontend
