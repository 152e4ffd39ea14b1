#include "frontend/lexer.h"

#include <algorithm>
#include <array>
#include <utility>

namespace deuteron::frontend {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_quote(char c) { return c == '"' || c == '\''; }
bool is_letter(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || (c & 0x80) != 0;
}

class Lexer {
 public:
  Lexer(std::shared_ptr<const Source> source, std::string_view piece, bool bracketed)
      : source_(std::move(source)), text_(piece), bracketed_(bracketed) {}

  std::vector<Token> run() {
    while (skip_blanks()) {
      if (peek() == '\n') {
        end_line();
        line_start_ = ++at_;
        continue;
      }
      if (!in_line_ && !bracketed_) indent();
      in_line_ = true;
      const size_t start = at_;
      add(scan(), start);
    }
    if (!brackets_.empty()) fail(brackets_.back(), "this bracket is never closed");
    end_line();
    for (size_t i = 1; i < indents_.size(); ++i) add(Token::Kind::Dedent, at_);
    add(Token::Kind::End, at_);
    return std::move(tokens_);
  }

 private:
  char peek(size_t ahead = 0) const { return at_ + ahead < text_.size() ? text_[at_ + ahead] : 0; }
  bool sees(std::string_view what) const { return text_.substr(at_).starts_with(what); }
  void add(Token::Kind kind, size_t start) {
    tokens_.push_back({kind, text_.substr(start, at_ - start)});
  }
  [[noreturn]] void fail(size_t at, std::string_view message) const {
    throw Error(Code::Syntax, locate(source_, text_.substr(at, 1)), message);
  }

  /// False at the end of the text.
  bool skip_blanks() {
    while (at_ < text_.size()) {
      if (peek() == '#') {
        at_ = std::min(text_.find('\n', at_), text_.size());
      } else if (sees("\\\n") || sees("\\\r\n")) {
        at_ = text_.find('\n', at_) + 1;
      } else if (peek() == ' ' || peek() == '\t' || peek() == '\r' || peek() == '\f') {
        ++at_;
      } else {
        return true;
      }
    }
    return false;
  }

  void end_line() {
    if (!in_line_ || bracketed_ || !brackets_.empty()) return;
    add(Token::Kind::Newline, at_);
    in_line_ = false;
  }

  void indent() {
    size_t width = 0;
    for (const char c : text_.substr(line_start_, at_ - line_start_)) {
      width = c == '\t' ? width / 8 * 8 + 8 : width + 1;
    }
    if (indents_.empty() || width > indents_.back()) {
      if (!indents_.empty()) add(Token::Kind::Indent, at_);
      indents_.push_back(width);
    }
    for (; indents_.size() > 1 && width < indents_.back(); indents_.pop_back()) {
      add(Token::Kind::Dedent, at_);
    }
    if (width != indents_.back()) fail(at_, "this indentation matches no enclosing block");
  }

  Token::Kind scan() {
    if (is_digit(peek()) || (peek() == '.' && is_digit(peek(1)))) return number();
    const size_t start = at_;
    while (is_letter(peek()) || is_digit(peek())) ++at_;
    const std::string_view word = text_.substr(start, at_ - start);
    const bool is_prefix = word.size() <= 2 && word.find_first_not_of("rRbBfFuU") == word.npos;
    if (is_quote(peek()) && is_prefix) return string(word.find_first_of("fF") != word.npos);
    return word.empty() ? symbol() : Token::Kind::Name;
  }

  Token::Kind number() {
    const auto skip = [&](std::string_view set) {
      at_ = std::min(text_.find_first_not_of(set, at_), text_.size());
    };
    constexpr std::string_view kDigits = "0123456789_";
    if (peek() == '0' && std::string_view("xXoObB").find(peek(1)) != std::string_view::npos) {
      at_ += 2;
      skip("0123456789abcdefABCDEF_");
      return Token::Kind::Number;
    }
    skip(kDigits);
    if (peek() == '.') ++at_;
    skip(kDigits);
    const size_t sign = peek(1) == '+' || peek(1) == '-' ? 1 : 0;
    if ((peek() == 'e' || peek() == 'E') && is_digit(peek(1 + sign))) {
      at_ += 1 + sign;
      skip(kDigits);
    }
    if (peek() == 'j' || peek() == 'J') ++at_;
    return Token::Kind::Number;
  }

  Token::Kind string(bool formatted) {
    const size_t start = at_;
    const size_t width = peek(1) == peek() && peek(2) == peek() ? 3 : 1;
    const std::string_view quotes = text_.substr(at_, width);
    int braces = 0;  // A field of an f-string may hold strings, even in the same quotes.
    for (at_ += width; braces > 0 || !sees(quotes);) {
      if (at_ >= text_.size() || (peek() == '\n' && width == 1 && braces == 0)) {
        fail(start, "this string is never closed");
      }
      if (braces > 0 && is_quote(peek())) {
        string(false);
      } else if (sees("\\\r\n")) {
        at_ += 3;
      } else if ((peek() == '\\' && peek(1) != '{' && peek(1) != '}') ||
                 (braces == 0 && sees("{{"))) {
        at_ = std::min(at_ + 2, text_.size());
      } else {
        if (formatted && peek() == '{') ++braces;
        if (braces > 0 && peek() == '}') --braces;
        ++at_;
      }
    }
    at_ += width;
    return Token::Kind::String;
  }

  Token::Kind symbol() {
    static constexpr auto kLong = std::to_array<std::string_view>(
        {"**=", "//=", ">>=", "<<=", "...", "**", "//", ">>", "<<", "<=", ">=", "==",
         "!=",  "->",  ":=",  "+=",  "-=",  "*=", "/=", "%=", "@=", "&=", "|=", "^="});
    for (const std::string_view text : kLong) {
      if (!sees(text)) continue;
      at_ += text.size();
      return Token::Kind::Symbol;
    }
    constexpr std::string_view kOpening = "([{";
    const size_t closes = std::string_view(")]}").find(peek());
    if (kOpening.find(peek()) != std::string_view::npos) {
      brackets_.push_back(at_);
    } else if (closes != std::string_view::npos) {
      if (brackets_.empty() || text_[brackets_.back()] != kOpening[closes]) {
        fail(at_, "this bracket matches no opening one");
      }
      brackets_.pop_back();
    } else if (std::string_view("+-*/%@&|^~<>=.,:;").find(peek()) == std::string_view::npos) {
      fail(at_, "this character has no meaning in Python");
    }
    ++at_;
    return Token::Kind::Symbol;
  }

  std::shared_ptr<const Source> source_;
  std::string_view text_;
  bool bracketed_;
  size_t at_ = 0;
  size_t line_start_ = 0;
  bool in_line_ = false;
  std::vector<size_t> indents_;
  std::vector<size_t> brackets_;  // Where the open ones stand.
  std::vector<Token> tokens_;
};

}  // namespace

Loc locate(const std::shared_ptr<const Source>& source, std::string_view piece) {
  const std::string_view before(source->text.data(), piece.data() - source->text.data());
  const auto line = static_cast<int>(std::count(before.begin(), before.end(), '\n'));
  const auto column = static_cast<int>(before.size() - (before.rfind('\n') + 1)) + 1;
  const auto width = static_cast<int>(piece.substr(0, piece.find('\n')).size());
  return {source, source->first_line + line, column, column + width};
}

std::vector<Token> tokenize(const std::shared_ptr<const Source>& source, std::string_view piece,
                            bool bracketed) {
  return Lexer(source, piece, bracketed).run();
}

}  // namespace deuteron::frontend
