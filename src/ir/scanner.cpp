#include "ir/scanner.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace deuteron::ir {
namespace {

using Kind = Token::Kind;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_word_part(char c) {
  return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '.';
}

/// The kind and length of the token that `rest`, the rest of a line, starts with; `End` for none.
std::pair<Kind, size_t> scan(std::string_view rest) {
  const char first = rest[0];
  size_t size = 1;
  if (first == '"') {
    while (size < rest.size() && rest[size] != '"') size += rest[size] == '\\' ? 2 : 1;
    return {size < rest.size() ? Kind::String : Kind::End, size + 1};
  }
  if (first == '<') {
    size = rest.find('>');
    return {size != std::string_view::npos ? Kind::Layout : Kind::End, size + 1};
  }
  if (std::string_view("()[]{},:=+*#@").find(first) != std::string_view::npos)
    return {Kind::Mark, 1};
  const bool is_number = first == '-' || is_digit(first);
  if (!is_number && first != '%' && !is_word_part(first)) return {Kind::End, 1};
  const auto is_exponent_sign = [&] {
    return is_number && rest[size - 1] == 'e' && (rest[size] == '-' || rest[size] == '+');
  };
  while (size < rest.size() && (is_word_part(rest[size]) || is_exponent_sign())) ++size;
  const std::string_view text = rest.substr(0, size);
  if (first == '%') return {size > 1 ? Kind::Value : Kind::End, size};
  if (!is_number) return {text == "inf" || text == "nan" ? Kind::Float : Kind::Word, size};
  return {std::all_of(text.begin() + 1, text.end(), is_digit) ? Kind::Integer : Kind::Float, size};
}

}  // namespace

Scanner::Scanner(std::string_view text) {
  Loc loc{std::make_shared<const Source>(Source{"<ir>", std::string(text)}), 0, 1, 2};
  for (std::string_view rest = loc.source->text; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    ++loc.line;
    const size_t before = tokens_.size();
    size_t start = 0;
    while ((start = line.find_first_not_of(" \t\r", start)) != std::string_view::npos &&
           !line.substr(start).starts_with("//")) {
      const auto [kind, size] = scan(line.substr(start));
      loc.column = static_cast<int>(start) + 1;
      loc.end_column = loc.column + static_cast<int>(size);
      if (kind == Kind::End) throw Error(Code::Syntax, loc, "no complete token starts here");
      tokens_.push_back({kind, line.substr(start, size), loc});
      start += size;
    }
    loc.column = loc.end_column;
    if (tokens_.size() > before) tokens_.push_back({Kind::LineEnd, {}, loc});
  }
  tokens_.push_back(
      {Kind::End, {}, tokens_.empty() ? Loc{loc.source, 1, 1, 2} : tokens_.back().loc});
}

const Token& Scanner::peek(size_t ahead) const {
  return tokens_[std::min(next_ + ahead, tokens_.size() - 1)];
}

const Token& Scanner::take() {
  const Token& token = peek();
  ++next_;
  return token;
}

bool Scanner::accept(std::string_view text) {
  const bool found = at(text);
  if (found) take();
  return found;
}

void Scanner::expect(std::string_view text) {
  if (!accept(text)) fail(fmt("'{}'", text));
}

const Token& Scanner::expect(Kind kind, std::string_view what) {
  if (!at(kind)) fail(what);
  return take();
}

void Scanner::fail(std::string_view wanted) const {
  std::string found = fmt("'{}'", peek().text);
  if (at(Kind::LineEnd)) found = "the end of the line";
  if (at(Kind::End)) found = "the end of the text";
  throw Error(Code::Syntax, peek().loc, fmt("expected {}, but found {}", wanted, found));
}

}  // namespace deuteron::ir
