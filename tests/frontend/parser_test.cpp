#include "frontend/parser.h"

#include <gtest/gtest.h>

#include <random>
#include <utility>

namespace deuteron::frontend {
namespace {

Node parse(const std::string& text, int first_line = 1) {
  return parse_statements(std::make_shared<Source>(Source{"test.py", text, first_line}));
}

/// Leaves print as their text, and other nodes as (text children...).
std::string shape_of(const Node& node) {
  if (node.is_absent()) return "_";
  if (node.kind == Syntax::Number)
    return std::visit([](auto n) { return to_text(n); }, node.number);
  if (node.children.empty()) return node.text.empty() ? "()" : node.text;
  return fmt("({}{})", node.text.empty() ? "" : node.text + " ",
             join(node.children, " ", shape_of));
}

Node expression(const std::string& text) { return parse(text)[0][0]; }
std::string shape(const std::string& text) { return shape_of(expression(text)); }

std::string failure(const std::string& text) {
  try {
    parse(text);
  } catch (const Error& error) {
    EXPECT_TRUE(error.code() == Code::Syntax || error.code() == Code::Limit) << error.what();
    EXPECT_NE(std::string_view(error.what()).find("\nhelp: "), std::string_view::npos);
    return error.what();
  }
  return "no error";
}

TEST(PythonParser, OperatorsBindAsInPython) {
  EXPECT_EQ(shape("a - b - c * d @ e"), "(- (- a b) (@ (* c d) e))");
  EXPECT_EQ(shape("-a ** -b ** c"), "(- (** a (- (** b c))))");
  EXPECT_EQ(shape("a | b ^ c & d << e + f"), "(| a (^ b (& c (<< d (+ e f)))))");
  EXPECT_EQ(shape("not a < b is not c or d and e"), "(or (not (a (< b) (is not c))) (and d e))");
  EXPECT_EQ(shape("a not in b"), "(a (not in b))");
  EXPECT_EQ(shape("a if b else c if d else e"), "(b a (d c e))");
  EXPECT_EQ(shape("lambda a, *b, c=1: a"), "(((a _ _) (*b _ _) (c _ 1)) a)");
}

TEST(PythonParser, CallsSubscriptsAndDisplays) {
  EXPECT_EQ(shape("a.b(c, *d, e=f, **g)"), "((b a) c (d) (e f) (g))");
  EXPECT_EQ(shape("a[:, b:, ::2, ..., None]"), "(a ((_ _ _) (b _ _) (_ _ 2) ... None))");
  EXPECT_EQ(shape("[a for a, b in c if d]"), "(list a ((a b) c d))");
  EXPECT_EQ(shape("f(a for a in b)"), "(f (generator a (a b)))");
  EXPECT_EQ(shape("{a: b, **c}"), "((a b) (c))");
  EXPECT_EQ(expression("(a)").kind, Syntax::Name);
  EXPECT_EQ(expression("(a,)").kind, Syntax::Tuple);
  EXPECT_EQ(expression("{}").kind, Syntax::Dict);
  EXPECT_EQ(expression("{a}").kind, Syntax::Set);
  EXPECT_EQ(expression("(a := 1)").kind, Syntax::Named);
}

TEST(PythonParser, Numbers) {
  EXPECT_EQ(shape("0x1E, 0o17, 0b101, 1_000, 0"), "(30 15 5 1000 0)");
  EXPECT_EQ(expression("1.").number, ir::Number{1.0});
  EXPECT_EQ(expression(".5e-1").number, ir::Number{0.05});
  EXPECT_EQ(shape("1e999"), "inf");
  EXPECT_EQ(expression("1e-999").number, ir::Number{0.0});
  EXPECT_EQ(expression("2j").kind, Syntax::Literal);
  EXPECT_EQ(expression("9223372036854775808").kind, Syntax::Literal);
}

TEST(PythonParser, Strings) {
  EXPECT_EQ(expression(R"('a\n\x41\101\u00e9\q' "b" r'\n')").text, "a\nAA\xC3\xA9\\qb\\n");
  EXPECT_EQ(expression("'''a\n'b' # c'''").text, "a\n'b' # c");
  EXPECT_EQ(shape(R"('a' f'{{{b[1:2]!r:>{c}}}}{d != e}')"),
            "(a{ (!r:>{c} (b (1 2 _)) (> (c _))) } ((d (!= e)) _))");
  EXPECT_EQ(shape(R"(f"{a["}"]=}")"), "(a[\"}\"]= (!r (a }) _))");
}

TEST(PythonParser, Statements) {
  const Node def = parse(
      "    @decorator(1)\n"
      "    def f(a: int, /, b=2) -> c:  # comment\n"
      "\n"
      "        a = b = (1,\n"
      "  2); a += \\\n"
      " 1\n"
      "        if a: pass\n"
      "        elif b:\n"
      "            for i, *j in a, b: break\n"
      "        else:\n"
      "            assert a, b\n"
      "        return")[0];
  EXPECT_EQ(shape_of(def[0]), "((a int _) (/ _ _) (b _ 2))");
  EXPECT_EQ(shape_of(def[1][0]), "(a b (1 2))");
  EXPECT_EQ(shape_of(def[1][1]), "(+ a 1)");
  EXPECT_EQ(shape_of(def[1][2]), "(a (()) ((b (((i (j)) (a b) (()) ())) ((a b)))))");
  EXPECT_EQ(def[1][3].kind, Syntax::Return);
}

TEST(PythonParser, StatementsThatNoKernelRunsStillParse) {
  const Node block = parse(
      "import a.b as c; from . import (d, e)\n"
      "try: pass\nexcept (A, B) as e: pass\nelse: pass\nfinally: pass\n"
      "with a[1:2] as b, c: pass\n"
      "class A(B): x: int = 1\n"
      "match a:\n  case [1, {2: b}] if c: pass\n  case _: pass\n"
      "match = 1\n");
  EXPECT_EQ(join(block.children, " ", [](const Node& node) { return node.text; }),
            "import from try with class match ");
}

TEST(PythonParser, NodesKnowTheirPlace) {
  const Node sum = parse("  x = 1\r\n  y = f(a + bc)\r\n", 10)[1][1][1];
  EXPECT_EQ(sum.spelling, "a + bc");
  EXPECT_EQ(fmt("{}:{}-{}", sum.loc.line, sum.loc.column, sum.loc.end_column), "11:9-15");
}

TEST(PythonParser, EveryLineEndingCountsAsOne) {
  const Node block = parse("\xEF\xBB\xBFx = 1  # a\ry = 2\r\nz = '''a\r\nb\rc'''\nw");
  ASSERT_EQ(block.children.size(), 4U);
  EXPECT_EQ(block[2][1].text, "a\nb\nc");
  EXPECT_EQ(block[3].loc.line, 6);
}

TEST(PythonParser, NamedCharactersNeedADatabase) {
  EXPECT_EQ(expression(R"('\N{DASH}')").kind, Syntax::Literal);
}

TEST(PythonParser, ErrorsSayWhereAndWhy) {
  for (const auto& [text, message] : std::initializer_list<std::pair<std::string, std::string>>{
           {"a = (1,\n2", "1:5: error[syntax]: this bracket is never closed"},
           {"a = 1]", "1:6: error[syntax]: this bracket matches no"},
           {"a = 'b\n'", "1:5: error[syntax]: this string is never closed"},
           {"if a:\n    b\n  c", "3:3: error[syntax]: this indentation"},
           {"if a:\nb", "expected an indented block"},
           {"a b", "1:3: error[syntax]: expected the end of the line, not 'b'"},
           {"a = $", "no meaning"},
           {"f() = 1", "cannot be assigned to"},
           {"0b2", "malformed"},
           {"f'{a +}'", "1:7: error[syntax]: expected an expression"},
           {std::string(5000, '-') + "1", "error[limit]: this is nested more than 200"},
           {std::string(5000, '(') + std::string(5000, ')'), "error[limit]: this is nested"}}) {
    EXPECT_NE(failure(text).find(message), std::string::npos) << failure(text).substr(0, 200);
  }
}

TEST(PythonParser, DamagedSourceParsesOrIsASyntaxError) {
  const std::string intact =
      "@d\ndef f(a, *b, c=1):\n  for i in g([a, 0x1f], k={'a': 1.5e3}):\n"
      "    if i: x[i, ::2] += f'{a!r}\\n' \"\"\"s\"\"\"\n  match a:\n    case 1: return lambda: "
      "-a\n";
  ASSERT_EQ(failure(intact), "no error");
  std::mt19937 random(1);
  int refused = 0;
  for (int round = 0; round < 1500; ++round) {
    std::string text = round % 4 == 0 ? intact.substr(0, 1 + random() % intact.size()) : intact;
    for (int i = 0; i < 2; ++i) text[random() % text.size()] = intact[random() % intact.size()];
    refused += failure(text) == "no error" ? 0 : 1;
  }
  EXPECT_GT(refused, 500);
}

}  // namespace
}  // namespace deuteron::frontend
