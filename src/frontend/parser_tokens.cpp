#include "frontend/parser_tokens.h"

#include <algorithm>
#include <unordered_set>

#include "frontend/literals.h"

namespace deuteron::frontend {
namespace {

using Kind = Token::Kind;

constexpr size_t kMaxSourceBytes = size_t{1} << 20;

/// Chains cost the parser no stack, but whatever walks their trees recurses once for each link.
constexpr int kMaxHeight = 400;

bool is_keyword(std::string_view word) {
  static const std::unordered_set<std::string_view> kKeywords{
      "False", "None",     "True",  "and",    "as",   "assert", "async",  "await",    "break",
      "class", "continue", "def",   "del",    "elif", "else",   "except", "finally",  "for",
      "from",  "global",   "if",    "import", "in",   "is",     "lambda", "nonlocal", "not",
      "or",    "pass",     "raise", "return", "try",  "while",  "with",   "yield"};
  return kKeywords.contains(word);
}

const std::shared_ptr<const Source>& within_limit(const std::shared_ptr<const Source>& source) {
  if (source->text.size() <= kMaxSourceBytes) return source;
  throw Error(Code::Limit, {source, source->first_line, 1, 2},
              fmt("this function is longer than {} bytes", kMaxSourceBytes))
      .help("split it into several functions, and pass tables of numbers as tensors");
}

}  // namespace

TokenCursor::TokenCursor(const std::shared_ptr<const Source>& source, std::string_view piece,
                         bool bracketed)
    : locator_(within_limit(source)), tokens_(tokenize(locator_, piece, bracketed)) {}

TokenCursor::Nesting::Nesting(TokenCursor& cursor)
    : cursor_(cursor),
      outer_depth_(cursor.depth_),
      outer_height_(std::exchange(cursor.height_, cursor.depth_)) {}

TokenCursor::Nesting::~Nesting() {
  cursor_.depth_ = outer_depth_;
  cursor_.height_ = std::max(cursor_.height_, outer_height_);
}

void TokenCursor::Nesting::deepen() {
  cursor_.height_ = std::max(cursor_.height_, ++cursor_.depth_);
  if (cursor_.depth_ <= kMaxNesting) return;
  refuse_nesting(cursor_.locator_.locate(cursor_.peek().text), kMaxNesting);
}

void TokenCursor::Nesting::wrap() {
  if (++cursor_.height_ <= kMaxHeight) return;
  refuse_nesting(cursor_.locator_.locate(cursor_.peek().text), kMaxHeight);
}

const Token& TokenCursor::peek(size_t ahead) const {
  return at_ + ahead < tokens_.size() ? tokens_[at_ + ahead] : tokens_.back();
}

bool TokenCursor::sees(std::string_view text, size_t ahead) const {
  const Token& token = peek(ahead);
  return token.kind != Kind::Piece && token.text == text;
}

bool TokenCursor::sees_any(std::initializer_list<std::string_view> texts, size_t ahead) const {
  const Token& token = peek(ahead);
  return token.kind != Kind::Piece &&
         std::find(texts.begin(), texts.end(), token.text) != texts.end();
}

bool TokenCursor::sees_name(size_t ahead) const {
  return sees(Kind::Name, ahead) && !is_keyword(peek(ahead).text);
}

void TokenCursor::require(std::string_view text) {
  if (!accept(text)) fail(fmt("'{}'", text));
}

std::string TokenCursor::name() {
  if (!sees_name()) fail("a name");
  return read_name(tokens_[at_++].text);
}

void TokenCursor::fail(std::string_view wanted) const {
  const std::string found = peek().text.empty() ? "" : fmt(", not '{}'", peek().text);
  throw Error(Code::Syntax, locator_.locate(peek().text), fmt("expected {}{}", wanted, found))
      .help("write valid Python 3.12; if the file has changed since its import, import it again");
}

std::string TokenCursor::text_after(size_t first) const {
  std::string text;
  for (size_t i = first; i < at_; ++i) {
    const std::string_view token = tokens_[i].text;
    if (i > first) text += token;
    bool in_comment = false;
    for (const char c : std::string_view(token.data() + token.size(), tokens_[i + 1].text.data())) {
      in_comment = c == '#' || (in_comment && c != '\n' && c != '\r');
      if (!in_comment) text += c;
    }
  }
  return text;
}

Node TokenCursor::make(Syntax kind, size_t start, Nodes children, std::string text) const {
  size_t end = std::max(at_, start + 1);
  while (end > start + 1 && tokens_[end - 1].text.empty()) --end;  // Newline or Dedent.
  const std::string_view last = tokens_[end - 1].text;
  const std::string_view spelling(tokens_[start].text.data(), last.data() + last.size());
  return {.kind = kind,
          .text = std::move(text),
          .children = std::move(children),
          .loc = locator_.locate(spelling),
          .spelling = spelling};
}

}  // namespace deuteron::frontend
