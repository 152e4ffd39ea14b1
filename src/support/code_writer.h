// Indented C-like text with unique names, for the emitters.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "support/error.h"
#include "support/text.h"

namespace deuteron {

class CodeWriter {
 public:
  template <typename... Args>
  void line(std::string_view pattern, const Args&... args) {
    text_.append(2 * depth_, ' ').append(fmt(pattern, args...)).push_back('\n');
  }

  /// Writes `head {`, whatever `body()` writes one level deeper, and `}`.
  template <typename Body>
  void block(std::string_view head, const Body& body) {
    line(head.empty() ? "{}{" : "{} {", head);
    ++depth_;
    body();
    --depth_;
    line("}");
  }

  /// Quotes the user's line in a comment, unless it is the line quoted last.
  void quote(const Loc& loc);

  /// An unused identifier that resembles `hint`. It ends in a number, which keeps it clear of
  /// keywords and of the preludes' names.
  std::string fresh_name(std::string_view hint);

  const std::string& text() const { return text_; }

 private:
  std::string text_;
  size_t depth_ = 0;
  std::map<std::string, int> names_;  // How many have each stem.
  Loc quoted_;
};

}  // namespace deuteron
