// The grammar of Python's expressions.
#pragma once

#include "frontend/parser_tokens.h"

namespace deuteron::frontend {

class ExpressionParser : protected TokenCursor {
 public:
  ExpressionParser(const std::shared_ptr<const Source>& source, std::string_view piece,
                   bool bracketed)
      : TokenCursor(source, piece, bracketed) {}

  Node whole_expression();

 protected:
  bool sees_expression() const;

  /// `a, *b` or `yield a`.
  Node expression_list();
  /// An expression, `*a` or `a := b`.
  Node item();
  Node expression();
  /// The expression that follows `text`, if that is next.
  Node after(std::string_view text);
  Node name_node();
  Node pattern();

  Node target();
  Node targets();
  static void check_target(const Node& target);

  // Each of these takes its closing token.
  void arguments(Nodes& all);
  Node parameters(std::string_view closing);

 private:
  using Rule = Node (ExpressionParser::*)();

  Node prefixed(Syntax kind, Rule rule);
  Node list_of(Rule rule);

  // From the loosest to the tightest.
  Node logical(const char* word, Rule operand);
  Node disjunction();
  Node conjunction();
  Node negation();
  Node comparison();
  Node arithmetic();
  Node binary(int least);
  int precedence() const;
  Node factor();
  Node primary();
  Node index();
  Node slice();
  Node atom();

  Node entry();
  Node display(size_t start, Syntax kind, std::string_view closing);
  bool sees_clause() const;
  Nodes clauses(Node element);

  Node strings();
  void pieces(Node& string, std::string_view opening);
  void field(Node& string, std::string_view opening);

  bool in_pattern_ = false;
};

}  // namespace deuteron::frontend
