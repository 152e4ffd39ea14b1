#include "support/text.h"

#include <array>
#include <charconv>
#include <cmath>

namespace deuteron {

std::string to_text(double value) {
  if (std::isnan(value)) return "nan";
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

std::string fill_holes(std::string_view pattern, std::initializer_list<std::string> pieces) {
  std::string text;
  for (const std::string& piece : pieces) {
    const size_t hole = pattern.find("{}");
    if (hole == std::string_view::npos) break;
    text.append(pattern.substr(0, hole)).append(piece);
    pattern.remove_prefix(hole + 2);
  }
  return text.append(pattern);
}

}  // namespace deuteron
