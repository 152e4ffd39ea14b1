// Building strings. `std::format` would do, but g++ 12 lacks it.
#pragma once

#include <concepts>
#include <initializer_list>
#include <string>
#include <string_view>

namespace deuteron {

inline std::string to_text(std::string_view text) { return std::string(text); }

template <std::integral T>
std::string to_text(T value) {
  return std::to_string(value);
}

/// The shortest decimal that reads back as `value`; "inf", "-inf" or "nan" otherwise.
std::string to_text(double value);

std::string fill_holes(std::string_view pattern, std::initializer_list<std::string> pieces);

/// Replaces each `{}` of `pattern` with the next argument. Other braces are plain text.
/// A type takes part by declaring `to_text` in its own namespace.
template <typename... Args>
std::string fmt(std::string_view pattern, const Args&... args) {
  return fill_holes(pattern, {to_text(args)...});
}

template <typename Range, typename Describe>
std::string join(const Range& items, std::string_view separator, Describe describe) {
  std::string text;
  std::string_view gap;
  for (const auto& item : items) {
    text.append(gap).append(describe(item));
    gap = separator;
  }
  return text;
}

template <typename Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  return join(items, separator, [](const auto& item) { return to_text(item); });
}

}  // namespace deuteron
