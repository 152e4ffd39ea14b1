#include "frontend/lexer.h"

#include <algorithm>
#include <array>
#include <utility>

namespace deuteron::frontend {
namespace {

using Kind = Token::Kind;

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_in(char c, std::string_view set) { return set.find(c) != std::string_view::npos; }
bool is_letter(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || (c & 0x80) != 0;
}

/// How a string is delimited.
struct Quoting {
  size_t at;
  std::string_view quotes;
  bool raw;
};

class Lexer {
 public:
  Lexer(const Locator& locator, std::string_view piece, bool bracketed)
      : locator_(locator), text_(piece), bracketed_(bracketed) {
    if (text_.starts_with(kByteOrderMark)) text_.remove_prefix(kByteOrderMark.size());
  }

  std::vector<Token> run() {
    while (skip_empty_lines()) {
      if (!bracketed_) indent();
      logical_line();
    }
    for (size_t i = 1; i < indents_.size(); ++i) add(Kind::Dedent, at_);
    add(Kind::End, at_);
    return std::move(tokens_);
  }

  /// The place where the first statement ends. It reads no further.
  Loc end_of_definition() {
    while (skip_empty_lines() && peek() == '@') logical_line();
    const size_t header = indentation();
    do {
      logical_line();
    } while (skip_empty_lines() && indentation() > header);
    return locator_.locate(tokens_.back().text);
  }

 private:
  char peek(size_t ahead = 0) const { return at_ + ahead < text_.size() ? text_[at_ + ahead] : 0; }
  bool sees(std::string_view what) const { return text_.substr(at_).starts_with(what); }
  size_t ending(size_t ahead = 0) const { return line_ending(text_.substr(at_ + ahead)); }
  void skip(std::string_view set) {
    at_ = std::min(text_.find_first_not_of(set, at_), text_.size());
  }
  void add(Kind kind, size_t start) { tokens_.push_back({kind, text_.substr(start, at_ - start)}); }
  void take(Kind kind, size_t length) { add(kind, std::exchange(at_, at_ + length)); }
  Loc place(size_t at) const { return locator_.locate(text_.substr(at, 1)); }
  Error error(size_t at, std::string_view message) const {
    return {Code::Syntax, place(at), message};
  }

  /// False at the end of the text.
  bool skip_blanks() {
    while (at_ < text_.size()) {
      if (peek() == '#') {
        at_ = std::min(text_.find_first_of("\r\n", at_), text_.size());
      } else if (peek() == '\\' && ending(1) > 0) {
        at_ += 1 + ending(1);
      } else if (peek() == ' ' || peek() == '\t' || peek() == '\f') {
        ++at_;
      } else {
        return true;
      }
    }
    return false;
  }

  /// False at the end of the text.
  bool skip_empty_lines() {
    while (skip_blanks() && ending() > 0) line_start_ = at_ += ending();
    return at_ < text_.size();
  }

  void logical_line() {
    while (brackets_.empty() ? skip_blanks() && ending() == 0 : skip_empty_lines()) scan();
    if (!brackets_.empty()) {
      throw error(brackets_.back(), "this bracket is never closed").help("add its closing bracket");
    }
    if (!bracketed_) add(Kind::Newline, at_);
  }

  /// Of lines joined by backslashes, the first that is indented counts.
  size_t indentation() const {
    size_t width = 0;
    for (const char c : text_.substr(line_start_, at_ - line_start_)) {
      if (c == '\\' && width > 0) break;
      width = c == '\t' ? width / 8 * 8 + 8 : c == ' ' ? width + 1 : 0;
    }
    return width;
  }

  void indent() {
    const size_t width = indentation();
    if (indents_.empty() || width > indents_.back()) {
      if (!indents_.empty()) add(Kind::Indent, at_);
      indents_.push_back(width);
    }
    for (; indents_.size() > 1 && width < indents_.back(); indents_.pop_back()) {
      add(Kind::Dedent, at_);
    }
    if (width == indents_.back()) return;
    throw error(at_, "this indentation matches no enclosing block")
        .help("line it up with the block that it belongs to");
  }

  void scan() {
    const size_t start = at_;
    if (is_digit(peek()) || (peek() == '.' && is_digit(peek(1)))) {
      skip_number();
      return add(Kind::Number, start);
    }
    while (is_letter(peek()) || is_digit(peek())) ++at_;
    const std::string_view word = text_.substr(start, at_ - start);
    if (is_in(peek(), "'\"") && word.size() <= 2 &&
        word.find_first_not_of("rRbBfFuU") == std::string_view::npos) {
      return string(word);
    }
    return word.empty() ? symbol() : add(Kind::Name, start);
  }

  void skip_number() {
    constexpr std::string_view kDigits = "0123456789_";
    if (peek() == '0' && is_in(peek(1), "xXoObB")) {
      const bool is_hex = is_in(peek(1), "xX");
      at_ += 2;
      return skip(is_hex ? "0123456789abcdefABCDEF_" : kDigits);
    }
    skip(kDigits);
    if (peek() == '.') ++at_;
    skip(kDigits);
    const size_t sign = is_in(peek(1), "+-") ? 1 : 0;
    if (is_in(peek(), "eE") && is_digit(peek(1 + sign))) {
      at_ += 1 + sign;
      skip(kDigits);
    }
    if (is_in(peek(), "jJ")) ++at_;
  }

  void string(std::string_view prefix) {
    const size_t start = at_ - prefix.size();
    const size_t width = peek(1) == peek() && peek(2) == peek() ? 3 : 1;
    const auto has = [&](std::string_view letters) {
      return prefix.find_first_of(letters) != std::string_view::npos;
    };
    const Quoting quoting{at_, text_.substr(at_, width), has("rR")};
    at_ += width;
    if (!has("fF")) {
      while (!sees(quoting.quotes)) skip_character(quoting);
      at_ += width;
      return add(Kind::String, start);
    }
    add(Kind::Opening, start);
    pieces(quoting, /*in_format=*/false);
    take(Kind::Closing, width);
  }

  /// Steps over a character of a string, or over an escape that could be taken for its end.
  void skip_character(const Quoting& quoting) {
    if (at_ == text_.size() || (ending() > 0 && quoting.quotes.size() == 1)) {
      throw error(quoting.at, "this string is never closed").help("add its closing quote");
    }
    const bool escapes = peek() == '\\';
    ++at_;
    if (escapes) at_ += is_in(peek(), "\\'\"") ? 1 : ending();
  }

  /// The text and the fields of an f-string, or of the format that ends a field.
  void pieces(const Quoting& quoting, bool in_format) {
    size_t start = at_;
    while (!sees(quoting.quotes) && !(in_format && peek() == '}')) {
      if (!in_format && sees("{{")) {
        at_ += 2;
      } else if (peek() == '{') {
        add(Kind::Piece, start);
        field(quoting);
        start = at_;
      } else if (!quoting.raw && sees("\\N{")) {
        while (peek() != '}' && !sees(quoting.quotes)) skip_character(quoting);
        if (peek() == '}') ++at_;
      } else {
        skip_character(quoting);
      }
    }
    add(Kind::Piece, start);
  }

  void field(const Quoting& quoting) {
    const size_t start = at_;
    symbol();
    const size_t depth = brackets_.size();
    while (skip_empty_lines() && (brackets_.size() > depth || !is_in(peek(), ":}"))) {
      if (peek() == '!' && peek(1) != '=') {
        take(Kind::Symbol, 1);
      } else {
        scan();
      }
    }
    if (peek() == ':') {
      take(Kind::Symbol, 1);
      pieces(quoting, /*in_format=*/true);
    }
    if (peek() != '}') {
      throw error(start, "this field is never closed").help("end it with }, or write {{ for a {");
    }
    symbol();
  }

  void symbol() {
    static constexpr auto kLong = std::to_array<std::string_view>(
        {"**=", "//=", ">>=", "<<=", "...", "**", "//", ">>", "<<", "<=", ">=", "==",
         "!=",  "->",  ":=",  "+=",  "-=",  "*=", "/=", "%=", "@=", "&=", "|=", "^="});
    for (size_t i = 0; is_in(peek(1), "=*/<>.") && i < kLong.size(); ++i) {
      if (sees(kLong[i])) return take(Kind::Symbol, kLong[i].size());
    }
    constexpr std::string_view kOpening = "([{";
    const size_t closes = std::string_view(")]}").find(peek());
    if (is_in(peek(), kOpening)) {
      brackets_.push_back(at_);
      if (brackets_.size() > kMaxNesting) refuse_nesting(place(at_), kMaxNesting);
    } else if (closes != std::string_view::npos) {
      if (brackets_.empty() || text_[brackets_.back()] != kOpening[closes]) {
        throw error(at_, "this bracket matches no opening one").help("pair the brackets up");
      }
      brackets_.pop_back();
    } else if (!is_in(peek(), "+-*/%@&|^~<>=.,:;")) {
      throw error(at_, "this character has no meaning in Python").help("remove it");
    }
    take(Kind::Symbol, 1);
  }

  const Locator& locator_;
  std::string_view text_;
  bool bracketed_;
  size_t at_ = 0;
  size_t line_start_ = 0;
  std::vector<size_t> indents_;
  std::vector<size_t> brackets_;  // Where the open ones stand.
  std::vector<Token> tokens_;
};

}  // namespace

Locator::Locator(std::shared_ptr<const Source> source) : source_(std::move(source)) {
  const std::string_view text = source_->text;
  size_t begin = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (i < begin || (text[i] != '\n' && text[i] != '\r')) continue;
    lines_.push_back({begin, i});
    begin = i + line_ending(text.substr(i));
  }
  lines_.push_back({begin, text.size()});
}

Loc Locator::locate(std::string_view piece) const {
  const auto at = static_cast<size_t>(piece.data() - source_->text.data());
  const auto line = std::prev(std::partition_point(
      lines_.begin(), lines_.end(), [&](const Line& other) { return other.begin <= at; }));
  const auto column = [&](size_t offset) {
    return static_cast<int>(std::min(offset, line->end) - line->begin) + 1;
  };
  return {source_, source_->first_line + static_cast<int>(line - lines_.begin()), column(at),
          column(at + piece.size())};
}

size_t line_ending(std::string_view text) {
  if (text.empty() || (text[0] != '\n' && text[0] != '\r')) return 0;
  return text.starts_with("\r\n") ? 2 : 1;
}

void refuse_nesting(const Loc& loc, int limit) {
  throw Error(Code::Limit, loc, fmt("this is nested more than {} levels deep", limit))
      .help("split it into several statements or functions");
}

int last_line_of_definition(const std::shared_ptr<const Source>& source) {
  const Locator locator(source);
  return Lexer(locator, source->text, false).end_of_definition().line;
}

std::vector<Token> tokenize(const Locator& locator, std::string_view piece, bool bracketed) {
  return Lexer(locator, piece, bracketed).run();
}

}  // namespace deuteron::frontend
