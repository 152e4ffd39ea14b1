#include "frontend/literals.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include "frontend/lexer.h"

namespace deuteron::frontend {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

std::optional<UnicodeDatabase> unicode;

bool has_any(std::string_view text, std::string_view set) {
  return text.find_first_of(set) != kNowhere;
}

void make_literal(Node& node, std::string_view what) {
  node.kind = Syntax::Literal;
  node.text = what;
  node.children.clear();
}

/// A number token without its underscores and the prefix that gives its base.
struct Digits {
  explicit Digits(std::string_view token) : text(token) {
    std::erase(text, '_');
    const size_t marker = text.size() > 1 ? std::string_view("xXoObB").find(text[1]) : kNowhere;
    if (marker == kNowhere) return;
    base = marker < 2 ? 16 : marker < 4 ? 8 : 2;
    text.erase(0, 2);
  }

  template <typename Number, typename Form>
  std::errc read(Number& number, Form form) const {
    const auto result = std::from_chars(text.data(), text.data() + text.size(), number, form);
    return result.ptr == text.data() + text.size() ? result.ec : std::errc::invalid_argument;
  }

  /// Of a float that is out of range: whether it is too large, or else too small.
  bool is_huge() const {
    const size_t exponent = std::min(text.find_first_of("eE"), text.size());
    const auto point = static_cast<int64_t>(std::min(text.find('.'), exponent));
    const auto leading = static_cast<int64_t>(text.find_first_of("123456789"));
    const char* power = text.c_str() + std::min(exponent + 1, text.size());
    return std::strtoll(power, nullptr, 10) > leading - point;
  }

  std::string text;
  int base = 10;
};

std::string utf8(uint32_t code) {
  const int extra = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  std::string text(
      1, static_cast<char>(extra == 0 ? code : (0xFF80U >> extra) | (code >> (6 * extra))));
  for (int i = extra - 1; i >= 0; --i) text += static_cast<char>(0x80 | ((code >> (6 * i)) & 0x3F));
  return text;
}

void append_decoded(Node& node, std::string_view text) {
  if (text.empty() || node.kind == Syntax::Literal) return;
  if (node.kind == Syntax::Text) {
    node.text += text;
    return;
  }
  if (node.children.empty() || node.children.back().kind != Syntax::Text) {
    node.children.push_back({.kind = Syntax::Text, .loc = node.loc});
  }
  node.children.back().text += text;
}

size_t append_named_character(Node& node, std::string_view rest) {
  const size_t end = std::min(rest.find('}'), rest.size() - 1);
  const auto character = unicode ? unicode->character_named(rest.substr(2, end - 2)) : std::nullopt;
  if (character) {
    append_decoded(node, *character);
  } else {
    make_literal(node, "a string with an unknown named character");
  }
  return end + 1;
}

/// Decodes the escape that follows a backslash, and gives its length; 0 if it is none.
size_t append_escape(Node& node, std::string_view rest) {
  if (rest.empty() || line_ending(rest) > 0) return line_ending(rest);
  if (rest.starts_with("N{")) return append_named_character(node, rest);
  if (const size_t i = std::string_view("\\'\"abfnrtv").find(rest[0]); i != kNowhere) {
    append_decoded(node, std::string_view("\\'\"\a\b\f\n\r\t\v").substr(i, 1));
    return 1;
  }
  const size_t hex = std::string_view("xuU").find(rest[0]);
  const std::string_view digits = hex == kNowhere ? rest.substr(0, 3) : rest.substr(1, 2U << hex);
  uint32_t code = 0;
  const auto read =
      std::from_chars(digits.data(), digits.data() + digits.size(), code, hex == kNowhere ? 8 : 16);
  if (read.ec != std::errc{}) return 0;
  append_decoded(node, utf8(code));
  return read.ptr - rest.data();
}

/// Every line ending reads as LF. Of the other characters, only those in `special` mean anything.
void append(Node& node, std::string_view rest, const std::string& special) {
  const std::string stops = special + '\r';
  for (size_t at = 0; (at = rest.find_first_of(stops)) != kNowhere;) {
    const std::string_view mark = rest.substr(at, 1);
    append_decoded(node, rest.substr(0, at));
    rest.remove_prefix(at + 1);
    if (mark == "\\") {
      const size_t used = append_escape(node, rest);
      if (used == 0) append_decoded(node, mark);
      rest.remove_prefix(used);
    } else {
      const std::string_view meaning = mark == "\r" ? "\n" : mark;
      append_decoded(node, meaning);
      if (rest.starts_with(meaning)) rest.remove_prefix(1);  // CRLF, {{ or }}.
    }
  }
  append_decoded(node, rest);
}

}  // namespace

void use_unicode_database(const UnicodeDatabase& database) { unicode = database; }

std::string read_name(std::string_view token) {
  const bool is_ascii =
      std::all_of(token.begin(), token.end(), [](char c) { return (c & 0x80) == 0; });
  return is_ascii || !unicode ? std::string(token) : unicode->normalize(token);
}

void read_number(Node& node) {
  const Digits digits(node.spelling);
  if (has_any(digits.text, "jJ")) return make_literal(node, "an imaginary number");
  std::errc status{};
  if (digits.base == 10 && has_any(digits.text, ".eE")) {
    double real = 0;
    status = digits.read(real, std::chars_format::general);
    node.number = status == std::errc::result_out_of_range && digits.is_huge() ? HUGE_VAL : real;
  } else {
    int64_t integer = 0;
    status = digits.read(integer, digits.base);
    node.number = integer;
    if (status == std::errc::result_out_of_range) make_literal(node, "an integer beyond 64 bits");
    if (digits.base == 10 && digits.text[0] == '0' && integer != 0) {
      status = std::errc::invalid_argument;
    }
  }
  if (status != std::errc::invalid_argument) return;
  throw Error(Code::Syntax, node.loc, "this number is malformed")
      .help("write it as Python does: 10, 0xa, 0o12, 0b1010 or 1e1");
}

bool is_magnitude_of_lowest_integer(const Node& node) {
  if (node.kind != Syntax::Literal) return false;
  const Digits digits(node.spelling);
  uint64_t magnitude = 0;
  return digits.read(magnitude, digits.base) == std::errc{} && magnitude == uint64_t{1} << 63;
}

void append_string(Node& node, std::string_view token) {
  const std::string_view prefix = token.substr(0, token.find_first_of("'\""));
  if (has_any(prefix, "bB")) return make_literal(node, "a bytes literal");
  token.remove_prefix(prefix.size());
  const size_t quotes = token.size() >= 6 && token[1] == token[0] ? 3 : 1;
  append(node, token.substr(quotes, token.size() - 2 * quotes), has_any(prefix, "rR") ? "" : "\\");
}

void append_piece(Node& node, std::string_view opening, std::string_view piece) {
  append(node, piece, has_any(opening, "rR") ? "{}" : "{}\\");
}

void append_verbatim(Node& node, std::string_view text) { append(node, text, ""); }

}  // namespace deuteron::frontend
