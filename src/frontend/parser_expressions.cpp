#include "frontend/parser_expressions.h"

#include <limits>

#include "frontend/literals.h"

namespace deuteron::frontend {
namespace {

using Kind = Token::Kind;
using Self = ExpressionParser;

bool is_pair(const Node& node) {
  return node.kind == Syntax::Pair || node.kind == Syntax::DoubleStarred;
}

const char* comprehension_name(Syntax display) {
  if (display == Syntax::Tuple) return "generator";
  return display == Syntax::List ? "list" : display == Syntax::Set ? "set" : "dict";
}

/// Python has no negative literals, but the lowest integer can be written in no other way.
Node fold_lowest_integer(Node unary) {
  if (unary.text != "-" || !is_magnitude_of_lowest_integer(unary[0])) return unary;
  return {.kind = Syntax::Number,
          .number = std::numeric_limits<int64_t>::min(),
          .loc = unary.loc,
          .spelling = unary.spelling};
}

}  // namespace

Node ExpressionParser::whole_expression() {
  Node node = expression_list();
  if (!sees(Kind::End)) fail("the end of the expression");
  return node;
}

bool ExpressionParser::sees_expression() const {
  return sees_name() || sees(Kind::Number) || sees(Kind::String) || sees(Kind::Opening) ||
         sees_any({"(", "[", "{", "+", "-", "~", "*", "...", "not", "lambda", "await", "None",
                   "True", "False"});
}

Node ExpressionParser::after(std::string_view text) { return accept(text) ? expression() : Node{}; }

Node ExpressionParser::name_node() {
  const size_t start = at_;
  return make(Syntax::Name, start, {}, name());
}

Node ExpressionParser::prefixed(Syntax kind, Rule rule) {
  const size_t start = at_;
  Nesting nesting(*this);
  nesting.deepen();
  const std::string text = take();
  return make(kind, start, nodes((this->*rule)()), kind == Syntax::Unary ? text : "");
}

/// One item, or a tuple if there is a comma.
Node ExpressionParser::list_of(Rule rule) {
  const size_t start = at_;
  Node first = (this->*rule)();
  if (!sees(",")) return first;
  Nodes items = nodes(std::move(first));
  while (accept(",") && (sees_expression() || (rule == &Self::slice && sees(":")))) {
    items.push_back((this->*rule)());
  }
  return make(Syntax::Tuple, start, std::move(items));
}

Node ExpressionParser::expression_list() {
  if (!sees("yield")) return list_of(&Self::item);
  const size_t start = at_++;
  if (accept("from")) return make(Syntax::Yield, start, nodes(expression()), "from");
  return make(Syntax::Yield, start, nodes(sees_expression() ? list_of(&Self::item) : Node{}));
}

Node ExpressionParser::item() {
  if (sees("*")) return prefixed(Syntax::Starred, &Self::expression);
  const size_t start = at_;
  Node node = expression();
  if (node.kind != Syntax::Name || !accept(":=")) return node;
  return make(Syntax::Named, start, nodes(std::move(node), expression()));
}

Node ExpressionParser::pattern() {
  in_pattern_ = true;
  Node node = list_of(&Self::item);
  in_pattern_ = false;
  return node;
}

Node ExpressionParser::target() {
  return sees("*") ? prefixed(Syntax::Starred, &Self::primary) : primary();
}

Node ExpressionParser::targets() {
  Node node = list_of(&Self::target);
  check_target(node);
  return node;
}

void ExpressionParser::check_target(const Node& target) {
  if (target.kind == Syntax::Tuple || target.kind == Syntax::List ||
      target.kind == Syntax::Starred) {
    for (const Node& item : target.children) check_target(item);
  } else if (target.kind != Syntax::Name && target.kind != Syntax::Attribute &&
             target.kind != Syntax::Subscript) {
    throw Error(Code::Syntax, target.loc, "this cannot be assigned to")
        .help("assign to a name or a subscript");
  }
}

Node ExpressionParser::expression() {
  const size_t start = at_;
  Nesting nesting(*this);
  nesting.deepen();
  if (accept("lambda")) {
    Node signature = parameters(":");
    return make(Syntax::Lambda, start, nodes(std::move(signature), expression()));
  }
  Node value = disjunction();
  if (in_pattern_ && accept("as")) {
    return make(Syntax::As, start, nodes(std::move(value), name_node()));
  }
  if (in_pattern_ || !accept("if")) return value;
  nesting.wrap();
  Node condition = disjunction();
  require("else");
  return make(Syntax::Conditional, start,
              nodes(std::move(condition), std::move(value), expression()));
}

Node ExpressionParser::logical(const char* word, Rule operand) {
  const size_t start = at_;
  Nesting nesting(*this);
  Node left = (this->*operand)();
  if (!accept(word)) return left;
  nesting.wrap();
  nesting.deepen();
  return make(Syntax::Logical, start, nodes(std::move(left), logical(word, operand)), word);
}

Node ExpressionParser::disjunction() { return logical("or", &Self::conjunction); }
Node ExpressionParser::conjunction() { return logical("and", &Self::negation); }
Node ExpressionParser::negation() {
  return sees("not") ? prefixed(Syntax::Unary, &Self::negation) : comparison();
}

Node ExpressionParser::comparison() {
  const size_t start = at_;
  const auto sees_operator = [&] {
    return sees_any({"<", ">", "<=", ">=", "==", "!=", "in", "is"}) ||
           (sees("not") && sees("in", 1));
  };
  Nesting nesting(*this);
  Node left = arithmetic();
  if (!sees_operator()) return left;
  Nodes parts = nodes(std::move(left));
  while (sees_operator()) {
    const size_t part = at_;
    std::string op = take();
    if (op == "not" || (op == "is" && sees("not"))) op += " " + take();
    parts.push_back(make(Syntax::Comparison, part, nodes(arithmetic()), op));
    nesting.wrap();  // Each comparison is evaluated within the one before it.
  }
  return make(Syntax::Compare, start, std::move(parts));
}

/// How tightly the next token binds as a binary operator, from 1; 0 if it is none.
int ExpressionParser::precedence() const {
  const std::string_view text = peek().text;
  if (!sees(Kind::Symbol) || (text.size() > 1 && !sees_any({"<<", ">>", "//"}))) return 0;
  switch (text[0]) {
    case '|':
      return 1;
    case '^':
      return 2;
    case '&':
      return 3;
    case '<':
    case '>':
      return text.size() > 1 ? 4 : 0;
    case '+':
    case '-':
      return 5;
    case '*':
    case '/':
    case '%':
    case '@':
      return 6;
    default:
      return 0;
  }
}

Node ExpressionParser::arithmetic() { return binary(1); }

Node ExpressionParser::binary(int least) {
  const size_t start = at_;
  Nesting nesting(*this);
  Node left = factor();
  for (int level = precedence(); level >= least; level = precedence()) {
    const std::string op = take();
    left = make(Syntax::Binary, start, nodes(std::move(left), binary(level + 1)), op);
    nesting.wrap();
  }
  return left;
}

Node ExpressionParser::factor() {
  if (sees_any({"+", "-", "~"})) return fold_lowest_integer(prefixed(Syntax::Unary, &Self::factor));
  const size_t start = at_;
  Nesting nesting(*this);
  Node base = sees("await") ? prefixed(Syntax::Await, &Self::primary) : primary();
  if (!accept("**")) return base;
  nesting.wrap();
  nesting.deepen();
  return make(Syntax::Binary, start, nodes(std::move(base), factor()), "**");
}

Node ExpressionParser::primary() {
  const size_t start = at_;
  Nesting nesting(*this);
  for (Node node = atom();; nesting.wrap()) {
    if (accept(".")) {
      const std::string attribute = name();
      node = make(Syntax::Attribute, start, nodes(std::move(node)), attribute);
    } else if (accept("(")) {
      Nodes parts = nodes(std::move(node));
      arguments(parts);
      node = make(Syntax::Call, start, std::move(parts));
    } else if (accept("[")) {
      node = make(Syntax::Subscript, start, nodes(std::move(node), index()));
    } else {
      return node;
    }
  }
}

void ExpressionParser::arguments(Nodes& all) {
  const size_t bracket = at_ - 1;
  while (!sees(")")) {
    const size_t start = at_;
    if (sees("**")) {
      all.push_back(prefixed(Syntax::DoubleStarred, &Self::expression));
    } else if (sees_name() && sees("=", 1)) {
      const std::string keyword = name();
      all.push_back(make(Syntax::Keyword, start, nodes(after("=")), keyword));
    } else {
      all.push_back(item());
    }
    if (start == bracket + 1 && sees_clause()) {
      Nodes parts = clauses(std::move(all.back()));
      require(")");
      all.back() = make(Syntax::Comprehension, bracket, std::move(parts), "generator");
      return;
    }
    if (!accept(",")) break;
  }
  require(")");
}

Node ExpressionParser::index() {
  const size_t start = at_;
  Node node = list_of(&Self::slice);
  if (node.kind == Syntax::Starred) node = make(Syntax::Tuple, start, nodes(std::move(node)));
  require("]");
  return node;
}

Node ExpressionParser::slice() {
  const size_t start = at_;
  const auto bound = [&] { return sees_expression() ? expression() : Node{}; };
  Node begin = sees(":") ? Node{} : item();
  if (!accept(":")) return begin;
  Node end = bound();
  Node step = accept(":") ? bound() : Node{};
  return make(Syntax::Slice, start, nodes(std::move(begin), std::move(end), std::move(step)));
}

Node ExpressionParser::atom() {
  const size_t start = at_;
  if (sees_name()) return name_node();
  if (accept(Kind::Number)) {
    Node node = make(Syntax::Number, start);
    read_number(node);
    return node;
  }
  if (sees(Kind::String) || sees(Kind::Opening)) return strings();
  if (sees_any({"True", "False", "None", "..."})) return make(Syntax::Constant, start, {}, take());
  if (accept("(")) return display(start, Syntax::Tuple, ")");
  if (accept("[")) return display(start, Syntax::List, "]");
  if (accept("{")) return display(start, Syntax::Set, "}");
  fail("an expression");
}

Node ExpressionParser::entry() {
  if (sees("**")) return prefixed(Syntax::DoubleStarred, &Self::arithmetic);
  const size_t start = at_;
  Node key = item();
  return sees(":") ? make(Syntax::Pair, start, nodes(std::move(key), after(":"))) : std::move(key);
}

/// What follows an opening bracket.
Node ExpressionParser::display(size_t start, Syntax kind, std::string_view closing) {
  Nodes items;
  bool has_comma = false;
  while (!sees(closing)) {
    items.push_back(kind == Syntax::Set ? entry() : sees("yield") ? expression_list() : item());
    if (is_pair(items.back()) != is_pair(items[0])) fail("either keys with values or neither");
    if (!accept(",")) break;
    has_comma = true;
  }
  if (kind == Syntax::Set && (items.empty() || is_pair(items[0]))) kind = Syntax::Dict;
  const bool is_alone = items.size() == 1 && !has_comma;
  if (is_alone && sees_clause()) {
    items = clauses(std::move(items[0]));
    require(closing);
    return make(Syntax::Comprehension, start, std::move(items), comprehension_name(kind));
  }
  require(closing);
  if (kind == Syntax::Tuple && is_alone) return std::move(items[0]);
  return make(kind, start, std::move(items));
}

bool ExpressionParser::sees_clause() const { return sees("for", sees("async") ? 1 : 0); }

Nodes ExpressionParser::clauses(Node element) {
  if (element.kind == Syntax::Keyword || element.kind == Syntax::Starred ||
      element.kind == Syntax::DoubleStarred) {
    fail("a comma or a closing bracket");
  }
  Nodes all = nodes(std::move(element));
  for (Nesting nesting(*this); sees_clause();) {
    const size_t start = at_;
    nesting.deepen();
    const bool is_async = accept("async");
    require("for");
    Nodes parts = nodes(targets());
    require("in");
    parts.push_back(disjunction());
    while (accept("if")) parts.push_back(disjunction());
    all.push_back(make(Syntax::Clause, start, std::move(parts), is_async ? "async" : ""));
  }
  return all;
}

Node ExpressionParser::parameters(std::string_view closing) {
  const size_t first = at_;
  Nodes all;
  while (!sees(closing)) {
    const size_t start = at_;
    std::string text = sees_any({"*", "**", "/"}) ? take() : "";
    if (text.empty() || text == "**" || (text == "*" && sees_name())) text += name();
    Node annotation = closing == ")" && accept(":") ? item() : Node{};
    all.push_back(make(Syntax::Parameter, start, nodes(std::move(annotation), after("=")), text));
    if (!accept(",")) break;
  }
  require(closing);
  return make(Syntax::Parameters, first, std::move(all));
}

/// Adjacent strings make one.
Node ExpressionParser::strings() {
  const size_t start = at_;
  Node string = make(Syntax::Text, start);
  while (sees(Kind::String) || sees(Kind::Opening)) {
    const std::string_view token = peek().text;
    if (accept(Kind::String)) {
      append_string(string, token);
      continue;
    }
    ++at_;
    if (string.kind == Syntax::Text) {
      if (!string.text.empty()) string.children.push_back(Node(string));
      string.kind = Syntax::FString;
      string.text.clear();
    }
    pieces(string, token);
    if (!accept(Kind::Closing)) fail("the end of the string");
  }
  return make(string.kind, start, std::move(string.children), std::move(string.text));
}

void ExpressionParser::pieces(Node& string, std::string_view opening) {
  while (sees(Kind::Piece)) {
    append_piece(string, opening, take());
    if (sees("{")) field(string, opening);
  }
}

void ExpressionParser::field(Node& string, std::string_view opening) {
  const size_t start = at_++;
  Nesting nesting(*this);
  nesting.deepen();
  Nodes parts = nodes(expression_list(), Node{});
  const bool shows_source = accept("=");
  if (shows_source) append_verbatim(string, text_after(start));
  std::string text = accept("!") ? "!" + name() : "";
  if (const size_t colon = at_; accept(":")) {
    parts[1] = make(Syntax::FString, colon);
    pieces(parts[1], opening);
    text += fmt(":{}", text_after(colon));
  }
  require("}");
  if (string.kind == Syntax::Literal) return;
  if (shows_source && text.empty()) text = "!r";
  string.children.push_back(make(Syntax::Field, start, std::move(parts), text));
}

}  // namespace deuteron::frontend
