#include "cpu/expressions.h"

#include <cmath>

namespace deuteron::cpu {

using namespace ir;

namespace {

std::string float_text(double x) {
  if (std::isnan(x)) return "__builtin_nan(\"\")";
  if (std::isinf(x)) return x > 0 ? "kInfinity" : "-kInfinity";
  const std::string text = to_text(x);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

std::string cast(const std::string& x, DType from, DType to) {
  if (from == to) return x;
  if (is_narrow_float(from)) return cast(fmt("{}_to_f32({})", from, x), DType::F32, to);
  if (is_narrow_float(to)) return fmt("f32_to_{}({})", to, cast(x, from, DType::F32));
  if (to == DType::Bool) return fmt("to_bool({})", x);
  return fmt("{}<{}>({})", from == DType::Bool ? "from_bool" : "convert", to, x);
}

/// Null for the ops that the prelude has as functions.
const char* infix_symbol(OpKind kind) {
  // clang-format off
  switch (kind) {
    case OpKind::Add: return "+";
    case OpKind::Sub: return "-";
    case OpKind::Mul: return "*";
    case OpKind::Div: return "/";
    case OpKind::And: return "&";
    case OpKind::Or: return "|";
    case OpKind::Xor: return "^";
    case OpKind::Eq: return "==";
    case OpKind::Ne: return "!=";
    case OpKind::Lt: return "<";
    case OpKind::Le: return "<=";
    default: return nullptr;
  }
  // clang-format on
}

}  // namespace

std::string register_type(DType dtype, int lanes) {
  if (lanes == 1) return to_text(dtype);
  return dtype == DType::Bool ? fmt("Mask<{}>", lanes) : fmt("Vec<{}, {}>", dtype, lanes);
}

std::string memory_type(DType dtype) { return to_text(dtype == DType::Bool ? DType::U8 : dtype); }

std::string from_memory(DType dtype, const std::string& x) {
  return dtype == DType::Bool ? cast(x, DType::U8, dtype) : x;
}

std::string to_memory(DType dtype, const std::string& x) {
  return dtype == DType::Bool ? cast(x, dtype, DType::U8) : x;
}

std::string literal(DType dtype, Number number) {
  if (is_float(dtype)) {
    const double x = std::get<double>(number);
    return fmt("{}({})", dtype,
               is_narrow_float(dtype) ? to_text(narrow_bits(dtype, x)) : float_text(x));
  }
  const int64_t x = std::get<int64_t>(number);
  if (dtype == DType::Bool) return x != 0 ? "true" : "false";
  return fmt("{}({})", dtype, x == INT64_MIN ? "u64(1) << 63" : to_text(x));
}

std::string pointwise_expression(const Op* op, const std::vector<std::string>& operands) {
  const DType dtype = op->operands.back()->dtype();
  if (op->kind == OpKind::Cast) return cast(operands[0], dtype, op->result()->dtype());
  if (op->kind == OpKind::Bitcast)
    return fmt("bitcast<{}>({})", op->result()->dtype(), operands[0]);
  if (op->kind == OpKind::Neg) return "-" + operands[0];
  if (op->kind == OpKind::Not) {
    return dtype == DType::Bool ? fmt("{} == 0", operands[0]) : "~" + operands[0];
  }
  const char* symbol = infix_symbol(op->kind);
  if (symbol == nullptr) return fmt("{}({})", op->kind, join(operands));
  const std::string text = fmt("{} {} {}", operands[0], symbol, operands[1]);
  return is_comparison(op->kind) ? fmt("mask({})", text) : text;
}

std::string atomic_expression(const Op* op, const std::string& address,
                              const std::vector<std::string>& values) {
  const auto& update = op->get<std::string>("update");
  const DType dtype = op->result()->dtype();
  if (update == "xchg" || update == "cas") {
    return fmt("atomic_{}<{}>({}, {})", update, dtype, address, join(values));
  }
  if (is_int(dtype) && update != "max" && update != "min") {
    return fmt("__atomic_fetch_{}({}, {}, kOrder)", update, address, values[0]);
  }
  const DType wide = is_narrow_float(dtype) ? DType::F32 : dtype;
  const std::string next =
      fmt("{}<{}>({}, {})", update, wide, cast("old", dtype, wide), cast(values[0], dtype, wide));
  return fmt("atomic_update({}, [&]({} old) { return {}; })", address, dtype,
             cast(next, wide, dtype));
}

}  // namespace deuteron::cpu
