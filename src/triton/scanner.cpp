#include "triton/scanner.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>

#include "ir/evaluate.h"
#include "support/math.h"

namespace deuteron::triton {
namespace {

// Triton's own limits.
constexpr int64_t kMostElements = 1 << 20;
constexpr size_t kMostDims = 24;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_word_character(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '$' || c == '.';
}

template <typename T, typename... Base>
std::optional<T> read_all(std::string_view text, Base... base) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base...);
  const bool is_whole = error == std::errc{} && end == text.data() + text.size();
  return is_whole ? std::optional(value) : std::nullopt;
}

}  // namespace

Scanner::Scanner(std::shared_ptr<const Source> source)
    : source_(std::move(source)), text_(source_->text), line_(source_->first_line) {
  if (text_.starts_with("\xEF\xBB\xBF")) at_ = 3;
}

void Scanner::advance() {
  const char c = text_[at_++];
  if (c == '\n' || (c == '\r' && !text_.substr(at_).starts_with('\n'))) {
    ++line_;
    line_start_ = at_;
  }
}

void Scanner::skip_blanks() {
  const auto is_blank = [&] { return std::isspace(static_cast<unsigned char>(text_[at_])) != 0; };
  if (at_ > line_start_ && std::isspace(static_cast<unsigned char>(text_[at_ - 1])) == 0 &&
      at_ < text_.size())
    previous_line_ = line_;
  while (at_ < text_.size()) {
    if (text_.substr(at_).starts_with("//")) {
      at_ = std::min(text_.find_first_of("\r\n", at_), text_.size());
    } else if (is_blank()) {
      advance();
    } else {
      return;
    }
  }
}

Loc Scanner::loc() {
  skip_blanks();
  size_t end = at_ + 1;
  while (end < text_.size() && is_word_character(text_[end])) ++end;
  const int column = static_cast<int>(at_ - line_start_) + 1;
  if (at_end() && column == 1 && line_ > source_->first_line) return {source_, line_ - 1, 1, 1};
  return {source_, line_, column, column + static_cast<int>(end - at_)};
}

void Scanner::fail(std::string_view wanted) {
  if (at_end()) {
    throw Error(Code::Syntax, loc(), fmt("the TTIR ends where {} should follow", wanted))
        .help("the file may have been cut short; write it again");
  }
  throw Error(Code::Syntax, loc(), fmt("expected {}", wanted))
      .help("give TTIR as Triton prints it, such as kernel.asm[\"ttir\"]");
}

char Scanner::peek() { return at_end() ? '\0' : text_[at_]; }

bool Scanner::at_end() {
  skip_blanks();
  return at_ == text_.size();
}

bool Scanner::starts_line() { return at_end() || line_ != previous_line_; }

bool Scanner::sees(std::string_view text) {
  skip_blanks();
  const std::string_view rest = text_.substr(at_);
  return rest.starts_with(text) && (rest.size() == text.size() || !is_word_character(text.back()) ||
                                    !is_word_character(rest[text.size()]));
}

bool Scanner::accept(std::string_view text) {
  if (!sees(text)) return false;
  at_ += text.size();
  return true;
}

void Scanner::expect(std::string_view text) {
  if (!accept(text)) fail(fmt("'{}'", text));
}

std::string Scanner::word(std::string_view what, char sigil) {
  if (at_end() || (sigil != 0 && peek() != sigil)) fail(what);
  const size_t begin = at_ + (sigil != 0 ? 1 : 0);
  size_t end = begin;
  while (end < text_.size() && (is_word_character(text_[end]) || (sigil != 0 && text_[end] == '-')))
    ++end;
  if (end == begin) fail(what);
  at_ = end;
  return std::string(text_.substr(begin, end - begin));
}

std::string Scanner::string() {
  expect("\"");
  std::string text;
  while (at_ < text_.size() && text_[at_] != '"' && text_[at_] != '\n' && text_[at_] != '\r') {
    char c = text_[at_++];
    if (c == '\\' && at_ < text_.size()) {
      if (const auto code = read_all<uint8_t>(text_.substr(at_, 2), 16)) {
        c = static_cast<char>(*code);
        at_ = std::min(at_ + 2, text_.size());
      } else {
        c = text_[at_++];
        c = c == 'n' ? '\n' : c == 't' ? '\t' : c;
      }
    }
    text += c;
  }
  if (!text_.substr(at_).starts_with('"')) fail("the end of the string");
  ++at_;
  return text;
}

std::string Scanner::symbol() {
  if (!sees("@\"")) return word("a function's name", '@');
  ++at_;
  return string();
}

std::string Scanner::number() {
  skip_blanks();
  const size_t begin = at_;
  while (at_ < text_.size() &&
         (is_word_character(text_[at_]) || text_[at_] == '-' || text_[at_] == '+'))
    ++at_;
  if (at_ == begin) fail("a number");
  return std::string(text_.substr(begin, at_ - begin));
}

int64_t Scanner::integer() {
  skip_blanks();
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text_.data() + at_, text_.data() + text_.size(), value);
  if (error != std::errc{}) fail("an integer");
  at_ = end - text_.data();
  return value;
}

std::string_view Scanner::bracketed() {
  constexpr std::string_view kOpening = "([{<";
  constexpr std::string_view kClosing = ")]}>";
  if (kOpening.find(peek()) == std::string_view::npos) fail("a bracket");
  const size_t begin = at_;
  std::string awaited;
  do {
    const char c = peek();
    if (c == '"') {
      string();
    } else if (!accept("->")) {
      if (const size_t kind = kOpening.find(c); kind != std::string_view::npos) {
        awaited += kClosing[kind];
      } else if (c == awaited.back()) {
        awaited.pop_back();
      } else if (at_end() || kClosing.find(c) != std::string_view::npos) {
        fail(fmt("'{}'", awaited.substr(awaited.size() - 1)));
      }
      advance();
    }
  } while (!awaited.empty());
  return text_.substr(begin + 1, at_ - begin - 2);
}

Ints Scanner::sizes() {
  Ints sizes;
  for (int64_t elements = 1; is_digit(peek()); ++at_) {
    const Loc place = loc();
    const int64_t size = sizes.emplace_back(integer());
    if (!is_power_of_two(size) || size > kMostElements / elements || sizes.size() > kMostDims) {
      throw Error(Code::Shape, place, "this tile has a shape that Triton does not allow")
          .help(fmt("sizes are powers of two, with {} elements at most", kMostElements));
    }
    elements *= size;
    if (peek() != 'x') fail("'x'");
  }
  return sizes;
}

DType Scanner::dtype() {
  const Loc place = loc();
  const std::string name = peek() == '!' ? "!" + word("a type", '!') : word("a type");
  std::string ours = name.starts_with("si") ? name.substr(1) : name;
  if (name.starts_with("ui")) ours = "u" + name.substr(2);
  if (name == "i1") return DType::Bool;
  if (name == "f8E4M3FN") return DType::E4M3;
  if (name == "f8E5M2") return DType::E5M2;
  const std::optional<DType> dtype = ir::parse_dtype(ours);
  if (dtype && *dtype != DType::Bool && *dtype <= DType::F64) return *dtype;
  throw Error(Code::Unsupported, place, fmt("the type {} is not supported here", name))
      .help("elements are integers, f16, bf16, f32, f64, f8E4M3FN or f8E5M2");
}

/// What follows `!tt.ptr` or `!tt.tensordesc`.
Type Scanner::pointee_or_block() {
  expect("<");
  const bool is_wrapped = accept("tensor<");
  Type type{.kind = Type::Kind::Descriptor, .block = sizes()};
  type.dtype = dtype();
  if (type.block.empty()) type.kind = Type::Kind::Pointer;
  if (is_wrapped) expect(">");
  if (accept(",")) number();  // An address space.
  expect(">");
  return type;
}

Type Scanner::type() {
  const Loc place = loc();
  const bool is_tile = accept("tensor<");
  const Ints shape = is_tile ? sizes() : Ints{};
  const bool is_pointer = accept("!tt.ptr");
  const bool is_descriptor = !is_pointer && accept("!tt.tensordesc");
  Type type =
      is_pointer || is_descriptor || peek() == '<' ? pointee_or_block() : Type{.dtype = dtype()};
  if (type.kind != Type::Kind::Descriptor && ir::is_int(type.dtype) &&
      !ir::is_signed_int(type.dtype)) {
    throw Error(Code::Type, place, "an integer of TTIR has no sign").help("write i32 for ui32");
  }
  const bool is_block_pointer = is_pointer && type.kind == Type::Kind::Descriptor;
  if (is_block_pointer || (is_tile && (sees(",") || type.kind == Type::Kind::Descriptor))) {
    throw Error(Code::Unsupported, place, "this type belongs to another stage of Triton")
        .help("give the final TTIR, such as kernel.asm[\"ttir\"]");
  }
  type.shape = shape;
  if (is_tile) expect(">");
  return type;
}

std::optional<ir::Number> to_number(std::string_view literal, DType dtype) {
  if (literal == "true" || literal == "false") {
    if (dtype != DType::Bool) return std::nullopt;
    return int64_t{literal == "true" ? 1 : 0};
  }
  const bool is_bits = literal.starts_with("0x");
  if (ir::is_float(dtype) && !is_bits) {
    const auto real = read_all<double>(literal);
    return real ? std::optional<ir::Number>(ir::round_to(dtype, *real)) : std::nullopt;
  }
  const bool is_negative = literal.starts_with('-');
  const auto magnitude = read_all<uint64_t>(literal.substr(is_bits       ? 2
                                                           : is_negative ? 1
                                                                         : 0),
                                            is_bits ? 16 : 10);
  const int bits = dtype == DType::Bool ? 1 : 8 * ir::size_bytes(dtype);
  if (!magnitude || (bits < 64 && *magnitude >> bits != 0)) return std::nullopt;
  const auto whole = static_cast<int64_t>(is_negative ? 0 - *magnitude : *magnitude);
  return ir::is_float(dtype) ? ir::reinterpret(whole, ir::bits_type(dtype), dtype)
                             : ir::Number{ir::wrap_to(dtype, whole)};
}

}  // namespace deuteron::triton
