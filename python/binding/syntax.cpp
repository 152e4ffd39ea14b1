#include "syntax.h"

#include <nanobind/stl/string.h>

#include <array>

#include "frontend/lexer.h"
#include "frontend/literals.h"
#include "frontend/parser.h"

namespace deuteron::python {
namespace {

using frontend::Node;
using frontend::Syntax;

std::string normalize(std::string_view name) {
  const nb::gil_scoped_acquire gil;
  return nb::cast<std::string>(
      nb::module_::import_("unicodedata").attr("normalize")("NFKC", to_python(name)));
}

std::optional<std::string> character_named(std::string_view name) {
  const nb::gil_scoped_acquire gil;
  try {
    return nb::cast<std::string>(
        nb::module_::import_("unicodedata").attr("lookup")(to_python(name)));
  } catch (const nb::python_error&) {
    return std::nullopt;
  }
}

const char* name_of(Syntax kind) {
  static constexpr std::array kNames{
      "Absent",        "Name",       "Number",        "Text",        "Constant",  "Literal",
      "FString",       "Field",      "Tuple",         "List",        "Set",       "Dict",
      "Pair",          "Starred",    "DoubleStarred", "Keyword",     "Unary",     "Binary",
      "Logical",       "Compare",    "Comparison",    "Conditional", "Named",     "Lambda",
      "Parameters",    "Parameter",  "Call",          "Attribute",   "Subscript", "Slice",
      "Comprehension", "Clause",     "Await",         "Yield",       "Block",     "Expression",
      "Assign",        "Update",     "Annotate",      "If",          "For",       "While",
      "Def",           "Return",     "Assert",        "Raise",       "Delete",    "Pass",
      "Break",         "Continue",   "With",          "WithItem",    "Try",       "Handler",
      "Import",        "ImportFrom", "Alias",         "Global",      "Nonlocal",  "Class",
      "TypeAlias",     "Async",      "Match",         "Case",        "As"};
  static_assert(kNames.size() == static_cast<size_t>(Syntax::As) + 1);
  return kNames.at(static_cast<size_t>(kind));
}

/// The line and column of the first byte, and the number of bytes.
nb::object span_of(const Node& node) {
  return nb::make_tuple(node.loc.line, node.loc.column - 1, node.spelling.size());
}

nb::object value_of(const Node& node) {
  if (node.kind == Syntax::Number) {
    return std::visit([](auto number) { return nb::cast(number); }, node.number);
  }
  const auto size = static_cast<Py_ssize_t>(node.text.size());
  return checked(PyUnicode_DecodeUTF8(node.text.data(), size, "surrogatepass"));
}

nb::object to_tuples(const Node& node) {
  if (node.is_absent()) return nb::none();
  nb::list children;
  for (const Node& child : node.children) children.append(to_tuples(child));
  return nb::make_tuple(name_of(node.kind), value_of(node), span_of(node), children);
}

nb::object syntax_tree(const std::string& path, const std::string& text, int first_line) {
  return to_tuples(
      frontend::parse_statements(std::make_shared<Source>(Source{path, text, first_line})));
}

int count_definition_lines(const std::string& text) {
  try {
    return frontend::last_line_of_definition(std::make_shared<Source>(Source{"", text}));
  } catch (const Error&) {
    return 0;
  }
}

}  // namespace

void define_syntax(nb::module_& module) {
  frontend::use_unicode_database({&normalize, &character_named});
  module.def("count_definition_lines", &count_definition_lines);
  module.def("_syntax_tree", &syntax_tree);
}

}  // namespace deuteron::python
