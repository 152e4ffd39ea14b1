// Python's `format(value, spec)`, for the fields of f-strings.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace deuteron {

/// `spec` is `[[fill]align][sign][0][width][,|_][.precision][type]`, with one of the types
/// `b d e f g o s x %`. Each gives nothing for any other, and for one that does not suit the value.
std::optional<std::string> format_int(int64_t value, std::string_view spec);
std::optional<std::string> format_float(double value, std::string_view spec);
std::optional<std::string> format_text(std::string_view value, std::string_view spec);

}  // namespace deuteron
