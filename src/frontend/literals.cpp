#include "frontend/literals.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>

#include "frontend/lexer.h"
#include "frontend/parser.h"

namespace deuteron::frontend {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool has_any(std::string_view text, std::string_view set) {
  return text.find_first_of(set) != kNowhere;
}

void append_utf8(std::string& text, uint32_t code) {
  const int extra = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>(extra == 0 ? code : (0xFF80U >> extra) | (code >> (6 * extra)));
  for (int i = extra - 1; i >= 0; --i) text += static_cast<char>(0x80 | ((code >> (6 * i)) & 0x3F));
}

/// Decodes the escape that follows a backslash, and gives its length; 0 if it is none.
size_t append_escape(std::string& text, std::string_view rest) {
  if (rest.starts_with("\n") || rest.starts_with("\r\n")) return rest.find('\n') + 1;
  if (const size_t i = std::string_view("\\'\"abfnrtv").find(rest[0]); i != kNowhere) {
    text += "\\'\"\a\b\f\n\r\t\v"[i];
    return 1;
  }
  const size_t hex = std::string_view("xuU").find(rest[0]);
  const std::string_view digits = hex == kNowhere ? rest.substr(0, 3) : rest.substr(1, 2U << hex);
  uint32_t code = 0;
  const auto read =
      std::from_chars(digits.data(), digits.data() + digits.size(), code, hex == kNowhere ? 8 : 16);
  if (read.ec != std::errc{}) return 0;
  append_utf8(text, code);
  return read.ptr - rest.data();
}

/// The first of `stops` that stands outside brackets, strings and comparison operators.
size_t find_outside(std::string_view text, std::string_view stops) {
  int depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const std::string_view c = text.substr(i, 1);
    if (has_any(c, "=!<>") && text.substr(i + 1).starts_with('=')) {
      ++i;
    } else if (depth == 0 && has_any(c, stops)) {
      return i;
    } else if (has_any(c, "'\"")) {
      i = std::min(text.find(c, i + 1), text.size());
    } else {
      depth += (has_any(c, "([{") ? 1 : 0) - (has_any(c, ")]}") ? 1 : 0);
    }
  }
  return kNowhere;
}

/// Where the plain text at the end of a string goes.
std::string& tail_of(Node& node) {
  if (node.kind != Syntax::FString) return node.text;
  if (node.children.empty() || node.children.back().kind != Syntax::Text) {
    node.children.push_back({.kind = Syntax::Text, .loc = node.loc});
  }
  return node.children.back().text;
}

/// Reads the field that follows an opening brace, and gives its length with the closing one.
size_t append_field(Node& node, std::string_view rest) {
  const size_t end = find_outside(rest, "}");
  if (end == kNowhere) throw Error(Code::Syntax, node.loc, "a field of this string is not closed");
  const std::string_view value = rest.substr(0, find_outside(rest, "}!:="));
  size_t format = value.size();
  if (rest[format] == '=') {
    format = rest.find_first_not_of(' ', format + 1);
    tail_of(node) += rest.substr(0, format);
  }
  Node field{.kind = Syntax::Field,
             .text = std::string(rest.substr(format, end - format)),
             .loc = locate(node.loc.source, value)};
  if (format > value.size() && field.text.empty()) field.text = "!r";
  field.children.push_back(parse_expression(node.loc.source, value));
  node.children.push_back(std::move(field));
  return end + 1;
}

}  // namespace

void read_number(Node& node) {
  std::string digits(node.spelling);
  std::erase(digits, '_');
  const size_t marker = digits.size() > 1 ? std::string_view("xXoObB").find(digits[1]) : kNowhere;
  const char* end = digits.data() + digits.size();
  std::from_chars_result read{};
  if (has_any(digits, "jJ")) {
    node.kind = Syntax::Literal;
    node.text = "an imaginary number";
    return;
  }
  if (marker == kNowhere && has_any(digits, ".eE")) {
    double real = has_any(digits, "-") ? 0.0 : HUGE_VAL;  // Stays if the number is out of range.
    read = std::from_chars(digits.data(), end, real);
    node.number = real;
  } else {
    int64_t integer = 0;
    const int base = marker == kNowhere ? 10 : marker < 2 ? 16 : marker < 4 ? 8 : 2;
    read = std::from_chars(digits.data() + (base == 10 ? 0 : 2), end, integer, base);
    node.number = integer;
    if (read.ec == std::errc::result_out_of_range) {
      node.kind = Syntax::Literal;
      node.text = "an integer beyond 64 bits";
    }
  }
  if (read.ptr != end || read.ec == std::errc::invalid_argument) {
    throw Error(Code::Syntax, node.loc, "this number is malformed");
  }
}

void append_string(Node& node, std::string_view token) {
  const std::string_view prefix = token.substr(0, token.find_first_of("'\""));
  token.remove_prefix(prefix.size());
  const size_t quotes = token.size() >= 6 && token[1] == token[0] ? 3 : 1;
  std::string_view rest = token.substr(quotes, token.size() - 2 * quotes);
  if (has_any(prefix, "bB")) {
    node.kind = Syntax::Literal;
    node.text = "a bytes literal";
    return;
  }
  const bool formatted = has_any(prefix, "fF");
  if (formatted && node.kind == Syntax::Text) {
    node.kind = Syntax::FString;
    if (!node.text.empty()) tail_of(node) = std::exchange(node.text, "");
  }
  while (!rest.empty()) {
    const char c = rest[0];
    rest.remove_prefix(1);
    size_t used = 0;
    if (formatted && (c == '{' || c == '}') && rest.starts_with(c)) {
      tail_of(node) += c;
      used = 1;
    } else if (formatted && c == '{') {
      used = append_field(node, rest);
    } else if (c == '\\' && !rest.empty() && !has_any(prefix, "rR")) {
      used = append_escape(tail_of(node), rest);
    }
    if (used == 0) tail_of(node) += c;
    rest.remove_prefix(used);
  }
}

}  // namespace deuteron::frontend
