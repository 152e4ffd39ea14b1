#include "cuda/c_text.h"

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>

namespace deuteron::cuda {

using namespace ir;

namespace {

std::string float_literal(DType dtype, double value) {
  if (std::isnan(value)) return fmt("{}(not_a_number())", dtype);
  if (std::isinf(value)) return fmt("{}({}infinity())", dtype, value < 0 ? "-" : "");
  std::string text = to_text(value);
  if (dtype == DType::F32) {
    std::array<char, 32> digits{};
    char* end =
        std::to_chars(digits.data(), digits.data() + digits.size(), static_cast<float>(value)).ptr;
    text.assign(digits.data(), end);
  }
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return atom(dtype == DType::F32 ? text + "f" : text);
}

std::string cast_text(DType from, DType to, const std::string& x) {
  if (from == to) return x;
  if (is_narrow_float(from)) return cast_text(DType::F32, to, fmt("widen_{}({})", from, x));
  if (is_narrow_float(to))
    return fmt("{}(pack_{}({}, 0.0f))", c_type(to), to, cast_text(from, DType::F32, x));
  if (is_int(from) && size_bytes(from) < 4 && to == DType::F32) return fmt("short_to_f32({})", x);
  // Through i64, a float that is out of an integer's range wraps as it does on the host.
  if (is_float(from) && is_int(to) && size_bytes(to) < 8 && to != DType::I32) {
    return fmt("{}(i64({}))", to, x);
  }
  return fmt("{}({})", to, x);
}

/// Patterns, with `$` for the suffix that C gives its float functions.
std::string float_pattern(OpKind kind, DType dtype, bool fast_math) {
  using enum OpKind;
  static const std::map<OpKind, std::string> exact{{Neg, "(-{})"},
                                                   {Abs, "fabs$({})"},
                                                   {Exp, "exp$({})"},
                                                   {Exp2, "power_of_two({})"},
                                                   {Expm1, "expm1$({})"},
                                                   {Log, "log$({})"},
                                                   {Log2, "log2$({})"},
                                                   {Log1p, "log1p$({})"},
                                                   {Sqrt, "sqrt$({})"},
                                                   {Rsqrt, "rsqrt$({})"},
                                                   {Tanh, "tanh$({})"},
                                                   {Erf, "erf$({})"},

                                                   {Floor, "floor$({})"},
                                                   {Ceil, "ceil$({})"},
                                                   {Round, "rint$({})"},
                                                   {Trunc, "trunc$({})"},
                                                   {Add, "({} + {})"},
                                                   {Sub, "({} - {})"},
                                                   {Mul, "({} * {})"},
                                                   {Div, "({} / {})"},

                                                   {Fma, "fma$({}, {}, {})"},
                                                   {FloorDiv, "float_floor_divide({}, {})"},
                                                   {Mod, "float_modulo({}, {})"}};
  static const std::map<OpKind, std::string> approximate{{Log, "(approx_log2({}) * 0.6931472f)"},
                                                         {Log2, "approx_log2({})"},
                                                         {Tanh, "approx_tanh({})"},
                                                         {Div, "({} * approx_reciprocal({}))"}};
  const bool is_single = dtype == DType::F32;
  if (fast_math && is_single && approximate.contains(kind)) return approximate.at(kind);
  std::string pattern = is_library_function(kind)
                            ? to_text(kind) + (arity(kind) == 1 ? "$({})" : "$({}, {})")
                            : exact.at(kind);
  if (const size_t mark = pattern.find('$'); mark != std::string::npos) {
    pattern.replace(mark, 1, is_single ? "f" : "");
  }
  return pattern;
}

std::string pattern_of(OpKind kind, DType dtype, bool fast_math) {
  using enum OpKind;
  static const std::map<OpKind, std::string> any_type{
      {Max, "maximum({}, {})"},  {Min, "minimum({}, {})"}, {Eq, "({} == {})"},
      {Ne, "({} != {})"},        {Lt, "({} < {})"},        {Le, "({} <= {})"},
      {Select, "({} ? {} : {})"}};
  static const std::map<OpKind, std::string> integer{
      {Neg, "negate({})"},       {Abs, "absolute({})"},       {Add, "add({}, {})"},
      {Sub, "subtract({}, {})"}, {Mul, "multiply({}, {})"},   {FloorDiv, "floor_divide({}, {})"},
      {Mod, "modulo({}, {})"},   {Shl, "shift_left({}, {})"}, {Shr, "shift_right({}, {})"}};
  static const std::map<OpKind, std::string> bitwise{
      {Not, "(~{})"}, {And, "({} & {})"}, {Or, "({} | {})"}, {Xor, "({} ^ {})"}};
  if (any_type.contains(kind)) return any_type.at(kind);
  if (is_float(dtype)) return float_pattern(kind, dtype, fast_math);
  if (kind == Not && dtype == DType::Bool) return "(!{})";
  return integer.contains(kind) ? integer.at(kind) : to_text(dtype) + bitwise.at(kind);
}

}  // namespace

std::string c_type(DType dtype) {
  return to_text(is_narrow_float(dtype) || dtype == DType::F4x2 ? bits_type(dtype) : dtype);
}

std::string literal(DType dtype, Number number) {
  if (is_narrow_float(dtype))
    return fmt("{}({})", c_type(dtype), narrow_bits(dtype, std::get<double>(number)));
  if (is_float(dtype)) return float_literal(dtype, std::get<double>(number));
  const int64_t value = std::get<int64_t>(number);
  if (dtype == DType::Bool) return value != 0 ? "true" : "false";
  if (dtype == DType::I32 && value > INT32_MIN) return atom(to_text(value));
  if (dtype == DType::U32) return fmt("{}u", value);
  if (value == INT64_MIN) return fmt("{}(1ull << 63)", dtype);
  return fmt("{}({})", c_type(dtype), value);
}

std::string pointwise_text(OpKind kind, DType operand, DType result,
                           const std::vector<std::string>& operands, bool fast_math) {
  if (kind == OpKind::Cast) return cast_text(operand, result, operands[0]);
  if (kind == OpKind::Bitcast)
    return fmt("bit_cast<{}, {}>({})", c_type(result), c_type(operand), operands[0]);
  const std::string pattern = pattern_of(kind, operand, fast_math);
  if (operands.size() == 1) return fmt(pattern, operands[0]);
  if (operands.size() == 2) return fmt(pattern, operands[0], operands[1]);
  return fmt(pattern, operands[0], operands[1], operands[2]);
}

std::string atom(const std::string& text) {
  int depth = 0;
  for (const char c : text) {
    if (c == '(' || c == '[') ++depth;
    if (c == ')' || c == ']') --depth;
    if (depth == 0 && (c == ' ' || c == '-')) return "(" + text + ")";
  }
  return text;
}

std::string sum_text(const std::vector<std::string>& terms) {
  std::vector<std::string> kept = terms;
  std::erase(kept, "0");
  return kept.empty() ? "0" : join(kept, " + ");
}

std::string times_text(const std::string& text, int64_t factor) {
  if (text == "0" || factor == 0) return "0";
  return factor == 1 ? text : fmt("{} * {}", atom(text), factor);
}

std::string digits_text(const Digits& digits, const std::string& index,
                        const std::function<int64_t(const Digit&)>& weight) {
  std::vector<std::string> terms;
  const int64_t count = size_of(digits);
  int64_t place = 1;
  for (const Digit& digit : digits) {
    std::string term = atom(index);
    if (place > 1) term += fmt(" / {}", place);
    place *= digit.size;
    if (place < count) term += fmt(" % {}", digit.size);
    const int64_t factor = weight(digit);
    if (factor == 0 || digit.size == 1 || index == "0") continue;
    terms.push_back(factor == 1 ? term : fmt("{} * {}", term, factor));
  }
  return sum_text(terms);
}

std::string coordinate_text(const Digits& digits, int dim, const std::string& index) {
  return digits_text(digits, index,
                     [&](const Digit& digit) { return digit.dim == dim ? digit.stride : 0; });
}

}  // namespace deuteron::cuda
