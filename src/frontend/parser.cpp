#include "frontend/parser.h"

#include <iterator>
#include <utility>

#include "frontend/parser_expressions.h"

namespace deuteron::frontend {
namespace {

using Kind = Token::Kind;

class StatementParser : ExpressionParser {
 public:
  explicit StatementParser(const std::shared_ptr<const Source>& source)
      : ExpressionParser(source, source->text, false) {}

  Node whole_block() {
    Nodes all;
    while (!sees(Kind::End)) statement(all);
    return make(Syntax::Block, 0, std::move(all));
  }

 private:
  void end_line() {
    if (!accept(Kind::Newline)) fail("the end of the line");
  }

  void open_block() {
    if (!accept(Kind::Indent)) fail("an indented block");
  }

  /// How far ahead the bracket closes that opens `ahead` tokens from here. The lexer has paired
  /// them all.
  size_t closing_bracket(size_t ahead) const {
    for (int depth = 0;; ++ahead) {
      if (sees_any({"(", "[", "{"}, ahead)) ++depth;
      if (sees_any({")", "]", "}"}, ahead) && --depth == 0) return ahead;
    }
  }

  /// Like annotations, they mean nothing to a kernel.
  void skip_type_parameters() {
    if (sees("[")) at_ += closing_bracket(0) + 1;
  }

  void statement(Nodes& block) {
    Nesting nesting(*this);
    nesting.deepen();
    if (sees("if")) {
      block.push_back(conditional());
    } else if (sees_any({"for", "while"})) {
      block.push_back(loop());
    } else if (sees_any({"@", "def", "class"})) {
      block.push_back(decorated());
    } else if (sees("async")) {
      block.push_back(asynchronous({}));
    } else if (sees("with")) {
      block.push_back(with());
    } else if (sees("try")) {
      block.push_back(attempt());
    } else if (sees_match()) {
      block.push_back(match());
    } else {
      simple_statements(block);
    }
  }

  Node suite() {
    require(":");
    const bool is_indented = accept(Kind::Newline);
    if (is_indented) open_block();
    const size_t start = at_;
    Nodes all;
    if (!is_indented) simple_statements(all);
    while (is_indented && !accept(Kind::Dedent)) statement(all);
    return make(Syntax::Block, start, std::move(all));
  }

  /// The body of a loop, or else of a function or a class, which no jump can leave.
  Node body(bool is_loop) {
    const bool outer = std::exchange(in_loop_, is_loop);
    Node block = suite();
    in_loop_ = outer;
    return block;
  }

  Node suite_after(std::string_view keyword) {
    return accept(keyword) ? suite() : Node{Syntax::Block};
  }

  Node conditional() {
    const size_t start = at_++;
    Nesting nesting(*this);
    nesting.deepen();
    Nodes parts = nodes(item());
    parts.push_back(suite());
    parts.push_back(sees("elif") ? Node{Syntax::Block, "", nodes(conditional())}
                                 : suite_after("else"));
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
    parts.push_back(body(/*is_loop=*/true));
    parts.push_back(suite_after("else"));
    return make(is_for ? Syntax::For : Syntax::While, start, std::move(parts));
  }

  Node decorated() {
    Nodes decorators;
    while (accept("@")) {
      decorators.push_back(item());
      end_line();
    }
    if (sees("async")) return asynchronous(std::move(decorators));
    return definition(std::move(decorators));
  }

  Node definition(Nodes decorators) {
    const size_t start = at_;
    const bool is_class = accept("class");
    if (!is_class) require("def");
    Node own_name = name_node();
    skip_type_parameters();
    const std::string text = is_class ? "class" : own_name.text;
    Nodes parts = is_class ? class_parts(std::move(own_name)) : function_parts();
    std::move(decorators.begin(), decorators.end(), std::back_inserter(parts));
    return make(is_class ? Syntax::Class : Syntax::Def, start, std::move(parts), text);
  }

  Nodes function_parts() {
    require("(");
    Node signature = parameters(")");
    Node annotation = after("->");
    return nodes(std::move(signature), body(/*is_loop=*/false), std::move(annotation));
  }

  Nodes class_parts(Node own_name) {
    const size_t start = at_;
    Nodes bases;
    if (accept("(")) arguments(bases);
    Node tuple = make(Syntax::Tuple, start, std::move(bases));
    return nodes(std::move(own_name), std::move(tuple), body(/*is_loop=*/false));
  }

  Node asynchronous(Nodes decorators) {
    const size_t start = at_++;
    if (!sees("def") && !(decorators.empty() && sees_any({"for", "with"}))) fail("'def'");
    Node inner = sees("for") ? loop() : sees("with") ? with() : definition(std::move(decorators));
    return make(Syntax::Async, start, nodes(std::move(inner)), "async");
  }

  /// Whether a bracket after `with` encloses the items, and is not the start of the first.
  bool sees_enclosed_items() const {
    if (!sees("(")) return false;
    const size_t end = closing_bracket(0);
    if (end == 1 || !sees(":", end + 1)) return false;
    for (size_t i = 1; i < end; ++i) {
      if (sees_any({"for", "yield", ":="}, i)) return false;
      if (sees("*", i) && sees_any({"(", ","}, i - 1)) return false;
      if (sees_any({"(", "[", "{"}, i)) i = closing_bracket(i);
    }
    return true;
  }

  Node with() {
    const size_t start = at_++;
    const bool is_enclosed = sees_enclosed_items() && accept("(");
    Nodes parts(1);
    do {
      const size_t first = at_;
      Nodes item = nodes(expression());
      item.push_back(accept("as") ? target() : Node{});
      if (!item[1].is_absent()) check_target(item[1]);
      parts.push_back(make(Syntax::WithItem, first, std::move(item)));
    } while (accept(",") && !sees(")"));
    if (is_enclosed) require(")");
    parts[0] = suite();
    return make(Syntax::With, start, std::move(parts), "with");
  }

  Node attempt() {
    const size_t start = at_++;
    Nodes parts = nodes(suite(), Node{}, Node{});
    if (!sees_any({"except", "finally"})) fail("'except' or 'finally'");
    const bool has_groups = sees("*", 1);
    for (size_t first = at_; accept("except"); first = at_) {
      if (has_groups) require("*");
      Nodes handler = nodes(sees(":") ? Node{} : expression());
      handler.push_back(accept("as") ? name_node() : Node{});
      handler.push_back(suite());
      parts.push_back(make(Syntax::Handler, first, std::move(handler)));
    }
    parts[1] = suite_after("else");
    parts[2] = suite_after("finally");
    return make(Syntax::Try, start, std::move(parts), has_groups ? "try*" : "try");
  }

  /// `match` is a keyword only on a line that ends in a colon.
  bool sees_match() const {
    if (!sees("match")) return false;
    size_t last = 0;
    while (!sees(Kind::Newline, last + 1) && !sees(Kind::End, last + 1)) ++last;
    return sees(":", last);
  }

  Node match() {
    const size_t start = at_++;
    Nodes parts = nodes(expression_list());
    require(":");
    end_line();
    open_block();
    for (size_t first = at_; !accept(Kind::Dedent); first = at_) {
      require("case");
      Nodes arm = nodes(pattern());
      arm.push_back(accept("if") ? item() : Node{});
      arm.push_back(suite());
      parts.push_back(make(Syntax::Case, first, std::move(arm)));
    }
    return make(Syntax::Match, start, std::move(parts), "match");
  }

  void simple_statements(Nodes& block) {
    do {
      block.push_back(simple_statement());
    } while (accept(";") && !sees(Kind::Newline));
    end_line();
  }

  Node simple_statement() {
    const size_t start = at_;
    if (sees("type") && sees_name(1)) return type_alias();
    if (sees_name()) return assignment();
    if (accept("pass")) return make(Syntax::Pass, start);
    if (sees_any({"break", "continue"})) return jump();
    if (accept("del")) return make(Syntax::Delete, start, nodes(targets()));
    if (accept("return")) {
      return make(Syntax::Return, start, nodes(sees_expression() ? expression_list() : Node{}));
    }
    if (sees_any({"assert", "raise"})) {
      const bool asserts = take() == "assert";
      Node first = asserts || sees_expression() ? expression() : Node{};
      return make(asserts ? Syntax::Assert : Syntax::Raise, start,
                  nodes(std::move(first), after(asserts ? "," : "from")));
    }
    if (sees_any({"global", "nonlocal"})) return declaration();
    if (sees("import")) return import();
    return sees("from") ? import_from() : assignment();
  }

  Node jump() {
    const size_t start = at_;
    Node node = make(take() == "break" ? Syntax::Break : Syntax::Continue, start);
    if (!in_loop_) throw Error(Code::Syntax, node.loc, "this stands in no loop").help("remove it");
    return node;
  }

  Node type_alias() {
    const size_t start = at_++;
    Node alias = name_node();
    skip_type_parameters();
    require("=");
    return make(Syntax::TypeAlias, start, nodes(std::move(alias), expression()), "type");
  }

  Node declaration() {
    const size_t start = at_;
    const std::string keyword = take();
    Nodes names = nodes(name_node());
    while (accept(",")) names.push_back(name_node());
    return make(keyword == "global" ? Syntax::Global : Syntax::Nonlocal, start, std::move(names),
                keyword);
  }

  std::string dotted_name() {
    std::string text = name();
    while (accept(".")) text += "." + name();
    return text;
  }

  void aliases(Nodes& all) {
    do {
      const size_t start = at_;
      const std::string text = sees("*") ? take() : dotted_name();
      all.push_back(make(Syntax::Alias, start, nodes(accept("as") ? name_node() : Node{}), text));
    } while (accept(",") && !sees(")"));
  }

  Node import() {
    const size_t start = at_++;
    Nodes parts;
    aliases(parts);
    return make(Syntax::Import, start, std::move(parts), "import");
  }

  Node import_from() {
    const size_t start = at_++;
    std::string module;
    while (sees_any({".", "..."})) module += take();
    if (module.empty() || !sees("import")) module += dotted_name();
    Nodes parts = nodes(make(Syntax::Name, start + 1, {}, module));
    require("import");
    const bool is_enclosed = accept("(");
    aliases(parts);
    if (is_enclosed) require(")");
    return make(Syntax::ImportFrom, start, std::move(parts), "from");
  }

  Node assignment() {
    const size_t start = at_;
    Nodes parts = nodes(expression_list());
    if (sees_any(
            {"+=", "-=", "*=", "/=", "//=", "%=", "@=", "**=", "&=", "|=", "^=", "<<=", ">>="})) {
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

  bool in_loop_ = false;
};

}  // namespace

Node parse_statements(const std::shared_ptr<const Source>& source) {
  return StatementParser(source).whole_block();
}

Node parse_expression(const std::shared_ptr<const Source>& source, std::string_view piece) {
  return ExpressionParser(source, piece, true).whole_expression();
}

}  // namespace deuteron::frontend
