// Splits Python source into tokens.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "support/error.h"

namespace deuteron::frontend {

/// Keeps the recursion of the parser, and of whatever walks its trees, within the stack.
constexpr int kMaxNesting = 200;

struct Token {
  /// An f-string comes in pieces, with the tokens of its fields among them:
  ///
  ///   f"a{b:>8}"  =>  Opening f"   Piece a   {   b   :   Piece >8   }   Closing "
  enum class Kind {
    Name,
    Number,
    String,
    Opening,
    Piece,
    Closing,
    Symbol,
    Newline,
    Indent,
    Dedent,
    End
  };

  Kind kind = Kind::End;
  std::string_view text;  // A piece of the source; a string keeps its prefix and quotes.
};

/// Finds the places of pieces of a source's text.
class Locator {
 public:
  explicit Locator(std::shared_ptr<const Source> source);

  /// The place is cut off at the end of its first line.
  Loc locate(std::string_view piece) const;

 private:
  struct Line {
    size_t begin;
    size_t end;  // Before the line ending.
  };

  std::shared_ptr<const Source> source_;
  std::vector<Line> lines_;
};

/// The length of the line ending that starts `text`: LF, CR or both; or 0.
size_t line_ending(std::string_view text);

[[noreturn]] void refuse_nesting(const Loc& loc, int limit);

/// Where the function ends with which, or with whose decorators, `source` starts.
int last_line_of_definition(const std::shared_ptr<const Source>& source);

/// The tokens of a piece of the locator's source. Its first line sets the outermost indentation. If
/// it is `bracketed`, line breaks and indentation mean nothing.
std::vector<Token> tokenize(const Locator& locator, std::string_view piece, bool bracketed);

}  // namespace deuteron::frontend
