#include "support/error.h"

#include <algorithm>
#include <array>
#include <utility>

namespace deuteron {
namespace {

std::string place(const Loc& loc) {
  return loc.source ? fmt("{}:{}:{}: ", loc.source->path, loc.line, loc.column) : "";
}

std::string quote(const Loc& loc) {
  const std::string_view line = loc.line_text();
  if (line.empty()) return "";
  const int size = static_cast<int>(line.size());
  const int first = std::clamp(loc.column - 1, 0, size - 1);
  const int last = std::clamp(loc.end_column - 1, first + 1, size);
  std::string marks;
  for (int i = 0; i < last; ++i) {
    const bool continues_character = (static_cast<unsigned char>(line[i]) & 0xC0) == 0x80;
    if (continues_character) continue;
    if (i < first) {
      marks += line[i] == '\t' ? '\t' : ' ';
    } else {
      marks += i == first ? '^' : '~';
    }
  }
  return fmt("\n{}\n{}", line, marks);
}

}  // namespace

std::string_view Loc::line_text() const {
  if (!source || line < source->first_line) return {};
  std::string_view rest = source->text;
  for (int i = source->first_line; i < line; ++i) {
    const size_t end = rest.find_first_of("\r\n");
    if (end == std::string_view::npos) return {};
    rest.remove_prefix(end + (rest.substr(end).starts_with("\r\n") ? 2 : 1));
  }
  return rest.substr(0, rest.find_first_of("\r\n"));
}

std::string to_text(Code code) {
  static constexpr std::array kNames{
      "syntax",    "name",     "unsupported", "argument",  "type",          "shape",
      "dot-shape", "index",    "loop",        "assertion", "host-code",     "gradient",
      "config",    "device",   "toolchain",   "launch",    "out-of-bounds", "race",
      "limit",     "deadlock", "invalid-ir",  "internal"};
  static_assert(kNames.size() == static_cast<size_t>(Code::Internal) + 1);
  return kNames.at(static_cast<size_t>(code));
}

Error::Error(Code code, Loc loc, std::string_view message)
    : code_(code),
      loc_(std::move(loc)),
      text_(fmt("{}error[{}]: {}{}", place(loc_), code, message, quote(loc_))) {}

Error Error::or_at(const Loc& loc) const {
  if (loc_.source || !loc.source) return *this;
  const std::string_view text = std::string_view(text_).substr(text_.find("]: ") + 3);
  const size_t end = std::min(text.find('\n'), text.size());
  Error placed(code_, loc, text.substr(0, end));
  placed.text_ += text.substr(end);
  return placed;
}

Error Error::note(const Loc& loc, std::string_view message) && {
  text_ += fmt("\n{}note: {}", place(loc), message);
  return std::move(*this);
}

Error Error::help(std::string_view message) && {
  text_ += fmt("\nhelp: {}", message);
  return std::move(*this);
}

void internal_error(std::string_view what) {
  throw Error(Code::Internal, what).help("this is a fault in Deuteron; please report it");
}

}  // namespace deuteron
