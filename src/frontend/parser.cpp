#include "frontend/parser.h"

#include <algorithm>
#include <array>
#include <utility>

#include "frontend/lexer.h"
#include "frontend/literals.h"

namespace deuteron::frontend {
namespace {

using Kind = Token::Kind;
using Nodes = std::vector<Node>;

/// Keeps the recursion of the parser, and of whatever walks its trees, within the stack.
constexpr int kMaxDepth = 200;

/// Whether `word` is in a list of words that starts and ends with a space.
bool is_among(std::string_view word, std::string_view list) {
  return !word.empty() && list.find(fmt(" {} ", word)) != std::string_view::npos;
}

bool is_keyword(std::string_view word) {
  return is_among(word,
                  " False None True and as assert async await break class continue def del elif "
                  "else except finally for from global if import in is lambda nonlocal not or pass "
                  "raise return try while with yield ");
}

/// How tightly a binary operator binds, from 1; 0 for any other token.
int precedence(const Token& token) {
  static constexpr std::array kLevels{" | ", " ^ ", " & ", " << >> ", " + - ", " * / // % @ "};
  for (size_t i = 0; token.kind == Kind::Symbol && i < kLevels.size(); ++i) {
    if (is_among(token.text, kLevels[i])) return static_cast<int>(i) + 1;
  }
  return 0;
}

/// Moves its arguments into a vector, which an initializer list would copy.
template <typename... Children>
Nodes nodes(Children... children) {
  Nodes all;
  (all.push_back(std::move(children)), ...);
  return all;
}

void check_target(const Node& target) {
  if (target.kind == Syntax::Tuple || target.kind == Syntax::List ||
      target.kind == Syntax::Starred) {
    for (const Node& item : target.children) check_target(item);
  } else if (target.kind != Syntax::Name && target.kind != Syntax::Attribute &&
             target.kind != Syntax::Subscript) {
    throw Error(Code::Syntax, target.loc, "this cannot be assigned to");
  }
}

class Parser {
 public:
  Parser(const std::shared_ptr<const Source>& source, std::string_view piece, bool bracketed)
      : source_(source), tokens_(tokenize(source, piece, bracketed)) {}

  Node whole_block() {
    Nodes all;
    while (peek().kind != Kind::End) statement(all);
    return make(Syntax::Block, 0, std::move(all));
  }

  Node whole_expression() {
    Node node = expression_list();
    if (peek().kind != Kind::End) fail("the end of the expression");
    return node;
  }

 private:
  using Rule = Node (Parser::*)();

  /// Restores the depth at the end of a rule that deepens the tree.
  class Nesting {
   public:
    explicit Nesting(Parser& parser) : parser_(parser), outer_(parser.depth_) {}
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { parser_.depth_ = outer_; }

    void deepen() {
      if (++parser_.depth_ <= kMaxDepth) return;
      throw Error(Code::Syntax, locate(parser_.source_, parser_.peek().text),
                  "this is nested too deeply")
          .help("split it into several statements");
    }

   private:
    Parser& parser_;
    int outer_;
  };

  // Tokens.

  const Token& peek(size_t ahead = 0) const {
    return tokens_[std::min(at_ + ahead, tokens_.size() - 1)];
  }
  bool sees(std::string_view text) const { return peek().text == text; }
  bool sees_name() const { return peek().kind == Kind::Name && !is_keyword(peek().text); }
  std::string take() { return std::string(tokens_[at_++].text); }
  bool accept(std::string_view text) { return sees(text) && ++at_ > 0; }
  bool accept(Kind kind) { return peek().kind == kind && ++at_ > 0; }
  void require(std::string_view text) {
    if (!accept(text)) fail(fmt("'{}'", text));
  }
  std::string name() {
    if (!sees_name()) fail("a name");
    return take();
  }
  [[noreturn]] void fail(std::string_view wanted) const {
    const std::string found = peek().text.empty() ? "" : fmt(", not '{}'", peek().text);
    throw Error(Code::Syntax, locate(source_, peek().text), fmt("expected {}{}", wanted, found));
  }

  bool sees_expression() const {
    return sees_name() || peek().kind == Kind::Number || peek().kind == Kind::String ||
           is_among(peek().text, " ( [ { + - ~ * ... not lambda await None True False ");
  }

  /// A node that spans the tokens from `start` to the last one taken.
  Node make(Syntax kind, size_t start, Nodes children = {}, std::string text = "") const {
    const char* begin = tokens_[start].text.data();
    const std::string_view last = tokens_[std::max(at_, start + 1) - 1].text;
    const std::string_view spelling(begin, last.data() + last.size() - begin);
    return {.kind = kind,
            .text = std::move(text),
            .children = std::move(children),
            .loc = locate(source_, spelling),
            .spelling = spelling};
  }

  Node optional(Rule rule) { return sees_expression() ? (this->*rule)() : Node{}; }
  Node after(std::string_view text) { return accept(text) ? expression() : Node{}; }
  Node prefixed(Syntax kind, Rule rule) {
    const size_t start = at_;
    Nesting nesting(*this);
    nesting.deepen();
    std::string text = take();
    return make(kind, start, nodes((this->*rule)()), kind == Syntax::Unary ? text : "");
  }

  /// One item, or a tuple if there is a comma.
  Node list_of(Rule rule) {
    const size_t start = at_;
    Node first = (this->*rule)();
    if (!sees(",")) return first;
    Nodes items = nodes(std::move(first));
    while (accept(",") && (sees_expression() || (rule == &Parser::slice && sees(":")))) {
      items.push_back((this->*rule)());
    }
    return make(Syntax::Tuple, start, std::move(items));
  }

  // Expressions, from the loosest to the tightest.

  Node expression_list() {
    if (!sees("yield")) return list_of(&Parser::item);
    const size_t start = at_++;
    if (accept("from")) return make(Syntax::Yield, start, nodes(expression()), "from");
    return make(Syntax::Yield, start, nodes(sees_expression() ? list_of(&Parser::item) : Node{}));
  }

  Node item() {
    if (sees("*")) return prefixed(Syntax::Starred, &Parser::expression);
    const size_t start = at_;
    Node node = expression();
    if (node.kind != Syntax::Name || !accept(":=")) return node;
    return make(Syntax::Named, start, nodes(std::move(node), expression()));
  }

  Node target() { return sees("*") ? prefixed(Syntax::Starred, &Parser::primary) : primary(); }
  Node targets() {
    Node node = list_of(&Parser::target);
    check_target(node);
    return node;
  }

  Node expression() {
    const size_t start = at_;
    Nesting nesting(*this);
    nesting.deepen();
    if (accept("lambda")) {
      Node signature = parameters(":");
      return make(Syntax::Lambda, start, nodes(std::move(signature), expression()));
    }
    Node value = disjunction();
    if (!accept("if")) return value;
    Node condition = disjunction();
    require("else");
    return make(Syntax::Conditional, start,
                nodes(std::move(condition), std::move(value), expression()));
  }

  Node logical(const char* word, Rule operand) {
    const size_t start = at_;
    Nesting nesting(*this);
    Node left = (this->*operand)();
    if (!accept(word)) return left;
    nesting.deepen();
    return make(Syntax::Logical, start, nodes(std::move(left), logical(word, operand)), word);
  }
  Node disjunction() { return logical("or", &Parser::conjunction); }
  Node conjunction() { return logical("and", &Parser::negation); }
  Node negation() {
    return sees("not") ? prefixed(Syntax::Unary, &Parser::negation) : comparison();
  }

  Node comparison() {
    const size_t start = at_;
    Nodes parts = nodes(arithmetic());
    while (is_among(peek().text, " < > <= >= == != in is ") ||
           (sees("not") && peek(1).text == "in")) {
      const size_t part = at_;
      std::string op = take();
      if (op == "not" || (op == "is" && sees("not"))) op += " " + take();
      parts.push_back(make(Syntax::Comparison, part, nodes(arithmetic()), op));
    }
    return parts.size() == 1 ? std::move(parts[0]) : make(Syntax::Compare, start, std::move(parts));
  }

  Node arithmetic() { return binary(1); }
  Node binary(int least) {
    const size_t start = at_;
    Nesting nesting(*this);
    Node left = factor();
    while (precedence(peek()) >= least) {
      nesting.deepen();
      const int level = precedence(peek());
      const std::string op = take();
      left = make(Syntax::Binary, start, nodes(std::move(left), binary(level + 1)), op);
    }
    return left;
  }

  Node factor() {
    if (is_among(peek().text, " + - ~ ")) return prefixed(Syntax::Unary, &Parser::factor);
    const size_t start = at_;
    Node base = sees("await") ? prefixed(Syntax::Await, &Parser::primary) : primary();
    if (!accept("**")) return base;
    Nesting nesting(*this);
    nesting.deepen();
    return make(Syntax::Binary, start, nodes(std::move(base), factor()), "**");
  }

  Node primary() {
    const size_t start = at_;
    Nesting nesting(*this);
    for (Node node = atom();; nesting.deepen()) {
      if (accept(".")) {
        const std::string attribute = name();
        node = make(Syntax::Attribute, start, nodes(std::move(node)), attribute);
      } else if (accept("(")) {
        node = make(Syntax::Call, start, arguments(std::move(node)));
      } else if (accept("[")) {
        Node index = list_of(&Parser::slice);
        if (index.kind == Syntax::Starred) index = make(Syntax::Tuple, start, nodes(index));
        require("]");
        node = make(Syntax::Subscript, start, nodes(std::move(node), std::move(index)));
      } else {
        return node;
      }
    }
  }

  Nodes arguments(Node callee) {
    Nodes all = nodes(std::move(callee));
    while (!sees(")")) {
      const size_t start = at_;
      if (sees("**")) {
        all.push_back(prefixed(Syntax::DoubleStarred, &Parser::expression));
      } else if (sees_name() && peek(1).text == "=") {
        const std::string keyword = take();
        all.push_back(make(Syntax::Keyword, start, nodes(after("=")), keyword));
      } else {
        Node value = item();
        all.push_back(sees("for") ? make(Syntax::Comprehension, start, clauses(value), "generator")
                                  : std::move(value));
      }
      if (!accept(",")) break;
    }
    require(")");
    return all;
  }

  Node slice() {
    const size_t start = at_;
    Node begin = sees(":") ? Node{} : item();
    if (!accept(":")) return begin;
    Node end = optional(&Parser::expression);
    Node step = accept(":") ? optional(&Parser::expression) : Node{};
    return make(Syntax::Slice, start, nodes(std::move(begin), std::move(end), std::move(step)));
  }

  Node atom() {
    const size_t start = at_;
    if (sees_name()) return make(Syntax::Name, start, {}, take());
    if (is_among(peek().text, " True False None ... ")) {
      return make(Syntax::Constant, start, {}, take());
    }
    if (accept(Kind::Number)) {
      Node node = make(Syntax::Number, start);
      read_number(node);
      return node;
    }
    if (peek().kind == Kind::String) {
      while (peek().kind == Kind::String) ++at_;
      Node node = make(Syntax::Text, start);
      for (size_t i = start; i < at_; ++i) append_string(node, tokens_[i].text);
      return node;
    }
    if (accept("(")) return display(start, Syntax::Tuple, ")");
    if (accept("[")) return display(start, Syntax::List, "]");
    if (accept("{")) return display(start, Syntax::Set, "}");
    fail("an expression");
  }

  Node entry() {
    if (sees("**")) return prefixed(Syntax::DoubleStarred, &Parser::arithmetic);
    const size_t start = at_;
    Node key = item();
    return sees(":") ? make(Syntax::Pair, start, nodes(std::move(key), after(":"))) : key;
  }

  /// What follows an opening bracket.
  Node display(size_t start, Syntax kind, std::string_view closing) {
    const auto is_pair = [](const Node& node) {
      return node.kind == Syntax::Pair || node.kind == Syntax::DoubleStarred;
    };
    Nodes items;
    bool has_comma = false;
    while (!sees(closing)) {
      items.push_back(kind == Syntax::Set ? entry() : sees("yield") ? expression_list() : item());
      if (is_pair(items.back()) != is_pair(items[0])) fail("either keys with values or neither");
      if (!accept(",")) break;
      has_comma = true;
    }
    if (kind == Syntax::Set && (items.empty() || is_pair(items[0]))) kind = Syntax::Dict;
    if (items.size() == 1 && !has_comma && sees("for")) {
      items = clauses(items[0]);
      require(closing);
      const char* text = kind == Syntax::Tuple  ? "generator"
                         : kind == Syntax::List ? "list"
                         : kind == Syntax::Set  ? "set"
                                                : "dict";
      return make(Syntax::Comprehension, start, std::move(items), text);
    }
    require(closing);
    if (kind == Syntax::Tuple && items.size() == 1 && !has_comma) return std::move(items[0]);
    return make(kind, start, std::move(items));
  }

  Nodes clauses(const Node& element) {
    Nodes all{element};
    for (size_t start = at_; accept("for"); start = at_) {
      Nodes parts = nodes(targets());
      require("in");
      parts.push_back(disjunction());
      while (accept("if")) parts.push_back(disjunction());
      all.push_back(make(Syntax::Clause, start, std::move(parts)));
    }
    return all;
  }

  Node parameters(std::string_view closing) {
    const size_t first = at_;
    Nodes all;
    while (!sees(closing)) {
      const size_t start = at_;
      std::string text = is_among(peek().text, " * ** / ") ? take() : "";
      if (text.empty() || text == "**" || (text == "*" && sees_name())) text += name();
      Node annotation = closing == ")" && accept(":") ? item() : Node{};
      all.push_back(make(Syntax::Parameter, start, nodes(std::move(annotation), after("=")), text));
      if (!accept(",")) break;
    }
    require(closing);
    return make(Syntax::Parameters, first, std::move(all));
  }

  // Statements.

  void statement(Nodes& block) {
    Nesting nesting(*this);
    nesting.deepen();
    if (sees("if")) {
      block.push_back(conditional());
    } else if (sees("for") || sees("while")) {
      block.push_back(loop());
    } else if (sees("@") || sees("def")) {
      block.push_back(definition());
    } else if (is_among(peek().text, " async class try with ") || sees_match()) {
      block.push_back(other_compound());
    } else {
      simple_statements(block);
    }
  }

  Node suite() {
    require(":");
    const size_t start = at_;
    Nodes all;
    if (accept(Kind::Newline)) {
      if (!accept(Kind::Indent)) fail("an indented block");
      while (!accept(Kind::Dedent)) statement(all);
    } else {
      simple_statements(all);
    }
    return make(Syntax::Block, start, std::move(all));
  }

  Node else_suite() { return accept("else") ? suite() : Node{Syntax::Block}; }

  Node conditional() {
    const size_t start = at_++;
    Nesting nesting(*this);
    nesting.deepen();
    Nodes parts = nodes(item());
    parts.push_back(suite());
    parts.push_back(sees("elif") ? Node{Syntax::Block, "", nodes(conditional())} : else_suite());
    return make(Syntax::If, start, std::move(parts));
  }

  Node loop() {
    const size_t start = at_;
    const bool is_for = take() == "for";
    Nodes parts = nodes(is_for ? targets() : item());
    if (is_for) {
      require("in");
      parts.push_back(expression_list());
    }
    parts.push_back(suite());
    parts.push_back(else_suite());
    return make(is_for ? Syntax::For : Syntax::While, start, std::move(parts));
  }

  Node definition() {
    Nodes parts(3);
    while (accept("@")) {
      parts.push_back(item());
      if (!accept(Kind::Newline)) fail("the end of the line");
    }
    if (sees("class") || sees("async")) return other_compound();
    const size_t start = at_;
    require("def");
    const std::string text = name();
    if (sees("[")) skip_until("(");  // Type parameters.
    require("(");
    parts[0] = parameters(")");
    parts[2] = after("->");
    parts[1] = suite();
    return make(Syntax::Def, start, std::move(parts), text);
  }

  /// Stops at a word of `stops` outside brackets, or at the end of the line.
  void skip_until(std::string_view stops) {
    for (int depth = 0; peek().kind != Kind::Newline && peek().kind != Kind::End; ++at_) {
      if (depth == 0 && sees(stops)) return;
      if (is_among(peek().text, " ( [ { ")) ++depth;
      if (is_among(peek().text, " ) ] } ")) --depth;
    }
  }

  /// `match` is a keyword only on a line that ends in a colon.
  bool sees_match() const {
    if (!sees("match")) return false;
    size_t last = 0;
    while (peek(last + 1).kind != Kind::Newline && peek(last + 1).kind != Kind::End) ++last;
    return peek(last).text == ":";
  }

  Node other_compound() {
    const size_t start = at_;
    const std::string keyword = take();
    Nodes blocks;
    const auto clause = [&] {
      skip_until(":");
      blocks.push_back(suite());
    };
    if (keyword == "match") {
      skip_until(":");
      if (!accept(":") || !accept(Kind::Newline) || !accept(Kind::Indent)) fail("a case");
      while (!accept(Kind::Dedent)) clause();
    } else {
      clause();
      while (is_among(peek().text, " except else finally ")) clause();
    }
    return make(Syntax::Match, start, std::move(blocks), keyword);
  }

  void simple_statements(Nodes& block) {
    do {
      block.push_back(simple_statement());
    } while (accept(";") && peek().kind != Kind::Newline);
    if (!accept(Kind::Newline)) fail("the end of the line");
  }

  Node simple_statement() {
    const size_t start = at_;
    if (accept("pass")) return make(Syntax::Pass, start);
    if (accept("break")) return make(Syntax::Break, start);
    if (accept("continue")) return make(Syntax::Continue, start);
    if (accept("del")) return make(Syntax::Delete, start, nodes(targets()));
    if (accept("return")) {
      return make(Syntax::Return, start, nodes(optional(&Parser::expression_list)));
    }
    if (sees("assert") || sees("raise")) {
      const bool asserts = take() == "assert";
      Node first = asserts ? expression() : optional(&Parser::expression);
      return make(asserts ? Syntax::Assert : Syntax::Raise, start,
                  nodes(std::move(first), after(asserts ? "," : "from")));
    }
    if (is_among(peek().text, " from global import nonlocal ")) {
      const std::string keyword = take();
      skip_until(";");
      return make(Syntax::Match, start, {}, keyword);
    }
    return assignment();
  }

  Node assignment() {
    const size_t start = at_;
    Nodes parts = nodes(expression_list());
    if (is_among(peek().text, " += -= *= /= //= %= @= **= &= |= ^= <<= >>= ")) {
      check_target(parts[0]);
      std::string op = take();
      op.pop_back();
      parts.push_back(expression_list());
      return make(Syntax::Update, start, std::move(parts), op);
    }
    if (accept(":")) {
      check_target(parts[0]);
      parts.push_back(expression());
      parts.push_back(accept("=") ? expression_list() : Node{});
      return make(Syntax::Annotate, start, std::move(parts));
    }
    while (accept("=")) {
      check_target(parts.back());
      parts.push_back(expression_list());
    }
    const Syntax kind = parts.size() == 1 ? Syntax::Expression : Syntax::Assign;
    return make(kind, start, std::move(parts));
  }

  std::shared_ptr<const Source> source_;
  std::vector<Token> tokens_;
  size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace

Node parse_statements(const std::shared_ptr<const Source>& source) {
  return Parser(source, source->text, false).whole_block();
}

Node parse_expression(const std::shared_ptr<const Source>& source, std::string_view piece) {
  return Parser(source, piece, true).whole_expression();
}

}  // namespace deuteron::frontend
