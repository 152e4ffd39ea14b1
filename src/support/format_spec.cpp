#include "support/format_spec.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

namespace deuteron {
namespace {

struct Spec {
  char fill = ' ';
  char align = 0;
  char sign = 0;
  bool pads_zeros = false;
  int width = 0;
  char separator = 0;
  std::optional<int> precision;
  char type = 0;
};

/// Removes the first character of `text` if it is among `choices`; else gives 0.
char take(std::string_view& text, std::string_view choices) {
  if (text.empty() || choices.find(text[0]) == std::string_view::npos) return 0;
  const char found = text[0];
  text.remove_prefix(1);
  return found;
}

/// Reads at most three digits, which bounds the length of the result.
int take_number(std::string_view& text) {
  int number = 0;
  for (int i = 0; i < 3; ++i) {
    if (const char digit = take(text, "0123456789")) number = 10 * number + (digit - '0');
  }
  return number;
}

std::optional<Spec> parse(std::string_view text) {
  Spec spec;
  if (text.find_first_of("<>^", 1) == 1) spec.fill = take(text, text);
  spec.align = take(text, "<>^");
  spec.sign = take(text, "+- ");
  spec.pads_zeros = spec.align == 0 && take(text, "0") != 0;
  spec.width = take_number(text);
  spec.separator = take(text, ",_");
  if (take(text, ".") != 0) spec.precision = take_number(text);
  spec.type = take(text, "bdefgosx%");
  const bool groups_zeros = spec.pads_zeros && spec.separator != 0;
  return text.empty() && !groups_zeros ? std::optional(spec) : std::nullopt;
}

bool has_type(const Spec& spec, std::string_view types) {
  return spec.type == 0 || types.find(spec.type) != std::string_view::npos;
}

size_t room(const Spec& spec, size_t length) {
  return std::max<size_t>(spec.width, length) - length;
}

std::string aligned(const std::string& text, const Spec& spec, char usual) {
  const char align = spec.align != 0 ? spec.align : usual;
  const size_t gap = room(spec, text.size());
  const size_t before = align == '>' ? gap : align == '^' ? gap / 2 : 0;
  return std::string(before, spec.fill) + text + std::string(gap - before, spec.fill);
}

std::string finish_number(std::string digits, const Spec& spec) {
  std::string sign = spec.sign == '+' || spec.sign == ' ' ? std::string(1, spec.sign) : "";
  if (digits.starts_with('-')) {
    sign = '-';
    digits.erase(0, 1);
  }
  size_t whole = std::min(digits.find_first_not_of("0123456789"), digits.size());
  while (spec.separator != 0 && whole > 3) digits.insert(whole -= 3, 1, spec.separator);
  if (spec.pads_zeros) digits.insert(0, room(spec, sign.size() + digits.size()), '0');
  return aligned(sign + digits, spec, '>');
}

template <typename... Args>
std::string to_chars(Args... args) {
  std::array<char, 1400> buffer{};  // The largest double, with 999 decimals.
  return {buffer.data(), std::to_chars(buffer.data(), buffer.data() + buffer.size(), args...).ptr};
}

/// Without a type, a float keeps a decimal point, and has the fewest digits that identify it.
std::string plain_digits(double value, std::optional<int> precision) {
  std::string text = precision ? to_chars(value, std::chars_format::scientific, *precision - 1)
                               : to_chars(value, std::chars_format::scientific);
  const size_t marker = text.find('e');
  if (marker == std::string::npos) return text;
  const int exponent = std::stoi(text.substr(marker + 1));
  std::from_chars(text.data(), text.data() + text.size(), value);
  if (exponent < -4 || exponent >= precision.value_or(17) - 1) {
    return to_chars(value, std::chars_format::scientific);
  }
  text = to_chars(value, std::chars_format::fixed);
  return text.find('.') == std::string::npos ? text + ".0" : text;
}

std::string float_digits(double value, const Spec& spec) {
  if (spec.type == 0) {
    return plain_digits(value, spec.precision == 0 ? std::optional(1) : spec.precision);
  }
  const int precision = spec.precision.value_or(6);
  if (spec.type == '%') return to_chars(100 * value, std::chars_format::fixed, precision) + "%";
  return to_chars(value,
                  spec.type == 'e'   ? std::chars_format::scientific
                  : spec.type == 'f' ? std::chars_format::fixed
                                     : std::chars_format::general,
                  precision);
}

}  // namespace

std::optional<std::string> format_int(int64_t value, std::string_view spec) {
  const std::optional<Spec> parsed = parse(spec);
  if (!parsed) return std::nullopt;
  if (!has_type(*parsed, "bdox")) return format_float(static_cast<double>(value), spec);
  const char type = parsed->type;
  const int base = type == 'b' ? 2 : type == 'o' ? 8 : type == 'x' ? 16 : 10;
  if (parsed->precision || (base != 10 && parsed->separator != 0)) return std::nullopt;
  return finish_number(to_chars(value, base), *parsed);
}

std::optional<std::string> format_float(double value, std::string_view spec) {
  const std::optional<Spec> parsed = parse(spec);
  if (!parsed || !has_type(*parsed, "efg%")) return std::nullopt;
  return finish_number(float_digits(std::isnan(value) ? std::fabs(value) : value, *parsed),
                       *parsed);
}

std::optional<std::string> format_text(std::string_view value, std::string_view spec) {
  const std::optional<Spec> parsed = parse(spec);
  if (!parsed || !has_type(*parsed, "s") || parsed->sign != 0 || parsed->separator != 0 ||
      parsed->pads_zeros) {
    return std::nullopt;
  }
  if (parsed->precision) value = value.substr(0, *parsed->precision);
  return aligned(std::string(value), *parsed, '<');
}

}  // namespace deuteron
