#include "support/code_writer.h"

#include <cctype>

namespace deuteron {

void CodeWriter::quote(const Loc& loc) {
  if (!loc.source || (loc.source == quoted_.source && loc.line == quoted_.line)) return;
  quoted_ = loc;
  std::string text;
  for (const char c : loc.line_text()) {
    // A trailing backslash would pull the next line of code into the comment.
    const bool plain = c >= ' ' && c <= '~' && c != '\\';
    if (plain && (c != ' ' || !text.empty())) text += c;
  }
  line("// {}: {}", loc.line, text);
}

std::string CodeWriter::fresh_name(std::string_view hint) {
  std::string stem;
  for (const char c : hint) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < 128 && (std::isalpha(byte) != 0 || (std::isdigit(byte) != 0 && !stem.empty()))) {
      stem += c;
    } else if (!stem.empty() && stem.back() != '_') {
      stem += '_';
    }
  }
  if (stem.empty()) stem = "t";
  if (stem.back() != '_') stem += '_';
  return stem + to_text(names_[stem]++);
}

}  // namespace deuteron
