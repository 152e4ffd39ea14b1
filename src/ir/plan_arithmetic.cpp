#include "ir/plan_arithmetic.h"

#include <algorithm>
#include <utility>

namespace deuteron::plan {

using ir::DType;
using ir::OpKind;

namespace {

Expr folded(Expr expr, const Loc& loc) {
  if (!std::all_of(expr.operands.begin(), expr.operands.end(), is_constant)) return expr;
  return constant(expr.type, plan::evaluate(expr, {}, loc));
}

/// The type that Python brings operands to, the widest of which has the type `widest`.
DType operand_type(OpKind op, DType widest, const Loc& loc) {
  if (op == OpKind::Div || (op >= OpKind::Exp && op <= OpKind::Trunc)) return DType::F64;
  const bool shifts = op == OpKind::Shl || op == OpKind::Shr;
  const bool is_logical = op == OpKind::Not || (op >= OpKind::And && op <= OpKind::Xor);
  if ((shifts || is_logical) && widest == DType::F64) {
    throw Error(Code::Type, loc, "a bitwise operator needs integers, not floats")
        .help("convert the operands with int()");
  }
  if (is_logical || op == OpKind::Select) return widest;
  return std::max(widest, DType::I64);
}

/// Identities of integers, which let sizes and strides be compared by their form.
std::optional<Expr> simplified(OpKind op, const Expr& a, const Expr& b) {
  if (a == b) {
    if (ir::is_comparison(op)) return boolean(op == OpKind::Eq || op == OpKind::Le);
    if (op == OpKind::Sub) return integer(0);
    if (op == OpKind::Max || op == OpKind::Min) return a;
  }
  if ((op == OpKind::Add || op == OpKind::Sub) && as_int(b) == 0) return a;
  if ((op == OpKind::Mul || op == OpKind::FloorDiv) && as_int(b) == 1) return a;
  if ((op == OpKind::Add && as_int(a) == 0) || (op == OpKind::Mul && as_int(a) == 1)) return b;
  if (op == OpKind::Mul && (as_int(a) == 0 || as_int(b) == 0)) return integer(0);
  const bool undoes =
      a.kind == ExprKind::Apply &&
      ((op == OpKind::Sub && a.op == OpKind::Add) ||
       (op == OpKind::FloorDiv && a.op == OpKind::Mul && as_int(b).value_or(0) != 0));
  if (undoes && a.operands[0] == b) return a.operands[1];
  if (undoes && a.operands[1] == b) return a.operands[0];
  return std::nullopt;
}

}  // namespace

Expr constant(DType type, ir::Number number) { return {.type = type, .constant = number}; }
Expr integer(int64_t value) { return constant(DType::I64, value); }
Expr real(double value) { return constant(DType::F64, value); }
Expr boolean(bool value) { return constant(DType::Bool, int64_t{value}); }

Expr slot_expr(ScalarSlot slot, DType type) {
  return {.kind = ExprKind::Slot, .type = type, .slot = slot};
}

std::optional<int64_t> as_int(const Expr& expr) {
  if (!is_constant(expr) || expr.type == DType::F64) return std::nullopt;
  return std::get<int64_t>(expr.constant);
}

Expr cast(const Expr& expr, DType type, const Loc& loc) {
  if (expr.type == type) return expr;
  return folded({.kind = ExprKind::Cast, .type = type, .operands = {expr}}, loc);
}

Expr apply(OpKind op, std::vector<Expr> operands, const Loc& loc) {
  const size_t first = op == OpKind::Select ? 1 : 0;
  DType type = DType::Bool;
  for (size_t i = first; i < operands.size(); ++i) type = std::max(type, operands[i].type);
  if (op == OpKind::Pow && as_int(operands[1]).value_or(0) < 0) type = DType::F64;
  type = operand_type(op, type, loc);
  for (size_t i = first; i < operands.size(); ++i) operands[i] = cast(operands[i], type);
  if (op == OpKind::Select && is_constant(operands[0])) {
    return operands[as_int(operands[0]) != 0 ? 1 : 2];
  }
  if (type == DType::I64 && operands.size() == 2) {
    if (const auto simpler = simplified(op, operands[0], operands[1])) return *simpler;
  }
  return folded({.kind = ExprKind::Apply,
                 .type = ir::is_comparison(op) ? DType::Bool : type,
                 .op = op,
                 .operands = std::move(operands)},
                loc);
}

Expr apply(ExprKind kind, const Expr& operand, const Loc& loc) {
  return folded({.kind = kind, .operands = {operand}}, loc);
}

Expr both(const Expr& a, const Expr& b) {
  if (is_constant(b)) return as_int(b) != 0 ? a : b;
  return choose(a, b, boolean(false));
}

Expr product(const std::vector<Expr>& factors) {
  Expr result = integer(1);
  for (const Expr& factor : factors) result = result * factor;
  return result;
}

std::vector<Expr> contiguous_strides(const std::vector<Expr>& sizes) {
  std::vector<Expr> strides(sizes.size(), integer(1));
  for (size_t i = sizes.size(); i-- > 1;) {
    strides[i - 1] = strides[i] * (as_int(sizes[i]) == 0 ? integer(1) : sizes[i]);
  }
  return strides;
}

Expr trip_count(const Expr& begin, const Expr& end, const Expr& step) {
  if (as_int(step) == 1) return larger(end - begin, integer(0));
  return larger(integer(0) - apply(OpKind::FloorDiv, {begin - end, step}), integer(0));
}

}  // namespace deuteron::plan
