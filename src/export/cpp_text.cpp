#include "export/cpp_text.h"

#include <bit>
#include <cctype>

#include "frontend/value.h"
#include "runtime/dlpack.h"

namespace deuteron::exporter {
namespace {

using ir::DType;
using ir::OpKind;

// Those that are no keywords in Python, names that are often macros, and the headers' own.
constexpr std::string_view kTaken =
    " alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t "
    "char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr "
    "constinit continue decltype default delete do double dynamic_cast else enum explicit export "
    "extern false float for friend goto if inline int long mutable namespace new noexcept not "
    "not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires "
    "return short signed sizeof static static_assert static_cast struct switch template this "
    "thread_local throw true try typedef typeid typename union unsigned using virtual void "
    "volatile "
    "wchar_t while xor xor_eq assert errno linux unix stdin stdout stderr EOF NULL NAN INFINITY "
    "int64_t std options Tensor CallOptions WithPullback ";

std::string_view member_of(DType type) { return type == DType::F64 ? "real" : "integer"; }

std::string application(const plan::Expr& expr) {
  const std::string a = expression(expr.operands[0]);
  const std::string b = expr.operands.size() > 1 ? expression(expr.operands[1]) : "0";
  if (expr.op == OpKind::Select) return fmt("({} ? {} : {})", a, b, expression(expr.operands[2]));
  if (expr.op == OpKind::Not && expr.type == DType::Bool) return fmt("({} ^ 1)", a);
  if (ir::is_comparison(expr.op)) {
    const char* sign = expr.op == OpKind::Eq   ? "=="
                       : expr.op == OpKind::Ne ? "!="
                       : expr.op == OpKind::Lt ? "<"
                                               : "<=";
    return fmt("int64_t({} {} {})", a, sign, b);
  }
  return fmt("apply_{}(OpKind({}), {}, {}, place)", expr.type == DType::F64 ? "float" : "int",
             static_cast<int>(expr.op), a, b);
}

}  // namespace

std::string string_literal(std::string_view bytes) {
  std::string text = "\"";
  for (const unsigned char byte : bytes) {
    if (byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\' && byte != '?') {
      text += static_cast<char>(byte);
      continue;
    }
    text += '\\';
    for (const int shift : {6, 3, 0}) text += static_cast<char>('0' + (byte >> shift & 7));
  }
  return text + '"';
}

std::string literal(const ir::Number& number) {
  if (const auto* real = std::get_if<double>(&number))
    return fmt("real_of({}U)", std::bit_cast<uint64_t>(*real));
  const int64_t integer = std::get<int64_t>(number);
  return integer == INT64_MIN ? "INT64_MIN" : fmt("int64_t({})", integer);
}

std::string type_text(DType dtype) {
  const dlpack::Type type = dlpack::type_of(dtype);
  return fmt("Type{{}, {}, {}, {}}", static_cast<int>(type.code), int{type.bits}, type.lanes,
             string_literal(frontend::torch_name(dtype)));
}

std::string identifier(std::string_view hint) {
  std::string name;
  for (const unsigned char letter : hint)
    name += letter < 128 && std::isalnum(letter) != 0 ? static_cast<char>(letter) : '_';
  if (name.empty() || std::isdigit(name[0]) != 0) name.insert(0, "k");
  return kTaken.find(fmt(" {} ", name)) == std::string_view::npos ? name : name + "_";
}

std::string place_text(const Loc& loc) {
  return fmt("Place{{}}",
             string_literal(loc.source ? fmt("{}:{}", loc.source->path, loc.line) : ""));
}

std::string expression(const plan::Expr& expr) {
  switch (expr.kind) {
    case plan::ExprKind::Constant:
      return literal(expr.constant);
    case plan::ExprKind::Slot:
      return fmt("frame.scalars[{}].{}", expr.slot, member_of(expr.type));
    case plan::ExprKind::Cast: {
      const bool rounds = expr.type == DType::I64 && expr.operands[0].type == DType::F64;
      return fmt(expr.type == DType::F64    ? "double({})"
                 : expr.type == DType::Bool ? "int64_t({} != 0)"
                 : rounds                   ? "truncated({}, place)"
                                            : "{}",
                 expression(expr.operands[0]));
    }
    case plan::ExprKind::Apply:
      return application(expr);
    case plan::ExprKind::BitLength:
      return fmt("bit_length({})", expression(expr.operands[0]));
    case plan::ExprKind::NextPowerOfTwo:
      return fmt("power_of_two_from({}, place)", expression(expr.operands[0]));
  }
  internal_error("unknown kind of plan expression");
}

std::string assignment(int slot, DType type, std::string_view value) {
  return fmt("frame.scalars[{}].{} = {};", slot, member_of(type), value);
}

}  // namespace deuteron::exporter
