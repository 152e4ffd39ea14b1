// The parser's place in a row of tokens.
#pragma once

#include <initializer_list>
#include <utility>

#include "frontend/ast.h"
#include "frontend/lexer.h"

namespace deuteron::frontend {

using Nodes = std::vector<Node>;

/// Moves its arguments into a vector, which an initializer list would copy.
template <typename... Children>
Nodes nodes(Children... children) {
  Nodes all;
  all.reserve(sizeof...(children));
  (all.push_back(std::move(children)), ...);
  return all;
}

class TokenCursor {
 protected:
  TokenCursor(const std::shared_ptr<const Source>& source, std::string_view piece, bool bracketed);

  /// Measures the tree that a rule builds, for as long as the rule runs.
  class Nesting {
   public:
    explicit Nesting(TokenCursor& cursor);
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting();

    /// Before the rule recurses.
    void deepen();
    /// After it puts a node on top of what it has, as for each link of `a + b + c` or `a.b.c`.
    void wrap();

   private:
    TokenCursor& cursor_;
    int outer_depth_;
    int outer_height_;
  };

  const Token& peek(size_t ahead = 0) const;
  bool sees(std::string_view text, size_t ahead = 0) const;
  bool sees(Token::Kind kind, size_t ahead = 0) const { return peek(ahead).kind == kind; }
  bool sees_any(std::initializer_list<std::string_view> texts, size_t ahead = 0) const;
  bool sees_name(size_t ahead = 0) const;

  std::string take() { return std::string(tokens_[at_++].text); }
  bool accept(std::string_view text) { return sees(text) && ++at_ > 0; }
  bool accept(Token::Kind kind) { return sees(kind) && ++at_ > 0; }
  void require(std::string_view text);
  std::string name();
  [[noreturn]] void fail(std::string_view wanted) const;

  /// The source between token `first` and the next one to be taken, without its comments.
  std::string text_after(size_t first) const;

  /// A node that spans the tokens from `start` to the last one taken.
  Node make(Syntax kind, size_t start, Nodes children = {}, std::string text = "") const;

  size_t at_ = 0;

 private:
  Locator locator_;
  std::vector<Token> tokens_;
  int depth_ = 0;
  int height_ = 0;  // Of the deepest node that the running rule has made, from the root.
};

}  // namespace deuteron::frontend
