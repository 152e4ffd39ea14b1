// The tokens of the IR's text form.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "support/error.h"

namespace deuteron::ir {

struct Token {
  enum class Kind { Word, Value, Integer, Float, String, Layout, Mark, LineEnd, End };

  Kind kind = Kind::End;
  std::string_view text;  // Into the source that `loc` keeps alive.
  Loc loc;
};

/// A cursor over the tokens of a text. Empty lines and `//` comments give none.
class Scanner {
 public:
  explicit Scanner(std::string_view text);

  const Token& peek(size_t ahead = 0) const;
  bool at(Token::Kind kind) const { return peek().kind == kind; }
  bool at(std::string_view text) const { return peek().text == text; }

  const Token& take();
  bool accept(std::string_view text);
  void expect(std::string_view text);
  const Token& expect(Token::Kind kind, std::string_view what);

  /// A syntax error at the next token, which is not the `wanted` one.
  [[noreturn]] void fail(std::string_view wanted) const;

 private:
  std::vector<Token> tokens_;
  size_t next_ = 0;
};

}  // namespace deuteron::ir
