#include "mlir/writer.h"

#include <array>
#include <cctype>
#include <cmath>
#include <cstdio>

#include "ir/evaluate.h"

namespace deuteron::mlir {
namespace {

Text hexadecimal(uint64_t bits, int digits) {
  std::array<char, 24> text{};
  std::snprintf(text.data(), text.size(), "%0*llX", digits, static_cast<unsigned long long>(bits));
  return text.data();
}

}  // namespace

Text type_name(DType dtype) {
  if (dtype == DType::Bool) return "i1";
  const bool has_name = ir::is_float(dtype) && !ir::is_fp8(dtype);
  return has_name ? to_text(dtype) : fmt("i{}", 8 * ir::size_bytes(dtype));
}

Text shaped(std::string_view container, const ir::Ints& sizes, DType dtype,
            std::string_view layout) {
  const Text extents =
      join(sizes, "", [](int64_t size) { return size < 0 ? "?x" : fmt("{}x", size); });
  return fmt("{}<{}{}{}{}>", container, extents, type_name(dtype), layout.empty() ? "" : ", ",
             layout);
}

Text string_literal(std::string_view text) {
  Text spelled = "\"";
  for (const unsigned char c : text) {
    const bool is_plain = c >= ' ' && c <= '~' && c != '"' && c != '\\';
    spelled += is_plain ? Text(1, static_cast<char>(c)) : "\\" + hexadecimal(c, 2);
  }
  return spelled + "\"";
}

Error refusal(const Loc& loc, std::string_view what) {
  return Error(Code::Unsupported, loc, fmt("{} has no meaning in upstream MLIR", what))
      .help("leave it out of the kernel that is exported");
}

Text Writer::fresh(std::string_view hint) {
  Text name = "%";
  for (const unsigned char c : hint) name += std::isalnum(c) != 0 ? static_cast<char>(c) : '_';
  const bool is_word = !hint.empty() && std::isdigit(static_cast<unsigned char>(hint[0])) == 0;
  return fmt("{}{}", is_word ? name + "." : "%", values_++);
}

void Writer::indented(const std::function<void()>& body) {
  ++depth_;
  body();
  --depth_;
}

void Writer::block(std::string_view header, const std::function<void()>& body,
                   std::string_view suffix) {
  line("{} {", header);
  indented(body);
  line("}{}", suffix);
}

Text Writer::results(size_t count, Texts& names) {
  for (size_t i = 0; i < count; ++i) names.push_back(fresh());
  return count == 0 ? "" : join(names) + " = ";
}

Text Writer::constant(DType dtype, ir::Number number) {
  if (dtype == DType::Bool)
    return value("arith.constant {}", std::get<int64_t>(number) != 0 ? "true" : "false");
  if (!ir::is_float(dtype)) {
    const int64_t whole = std::get<int64_t>(number);
    return value("arith.constant {} : {}", whole, type_name(dtype));
  }
  const double real = std::visit([](auto x) { return static_cast<double>(x); }, number);
  Text literal = to_text(real);
  if (ir::is_fp8(dtype) || !std::isfinite(real)) {
    const auto bits = std::get<int64_t>(ir::reinterpret(real, dtype, ir::bits_type(dtype)));
    literal = "0x" + hexadecimal(bits, 2 * ir::size_bytes(dtype));
  } else if (literal.find('.') == Text::npos) {
    literal.insert(std::min(literal.find('e'), literal.size()), ".0");
  }
  return value("arith.constant {} : {}", literal, type_name(dtype));
}

Text Writer::to_index(const Text& x, DType dtype) {
  return value("arith.index_cast{} {} : {} to index", ir::is_signed_int(dtype) ? "" : "ui", x,
               type_name(dtype));
}

Text Writer::from_index(const Text& x, DType dtype) {
  return value("arith.index_cast {} : index to {}", x, type_name(dtype));
}

void Writer::count(const Text& begin, const Text& end,
                   const std::function<void(const Text&)>& body) {
  const Text lane = fresh("lane");
  block(fmt("scf.for {} = {} to {} step {}", lane, begin, end, index(1)), [&] { body(lane); });
}

}  // namespace deuteron::mlir
