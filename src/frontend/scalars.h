// Builds the plan's scalar expressions with Python's typing rules, folding what is constant.
#pragma once

#include <optional>
#include <vector>

#include "ir/plan.h"

namespace deuteron::frontend {

using ir::DType;
using ir::OpKind;
using plan::Expr;
using plan::ExprKind;

Expr integer(int64_t value);
Expr real(double value);
Expr boolean(bool value);
Expr constant(DType type, ir::Number number);
Expr slot_expr(plan::ScalarSlot slot, DType type);

inline bool is_constant(const Expr& expr) { return expr.kind == ExprKind::Constant; }

/// The value of a constant integer or bool.
std::optional<int64_t> as_int(const Expr& expr);

/// To Bool, I64 or F64.
Expr cast(const Expr& expr, DType type, const Loc& loc = {});

/// A pointwise op. Faults of constant operands, and operands of the wrong type, are errors at
/// `loc`.
Expr apply(OpKind op, std::vector<Expr> operands, const Loc& loc = {});

/// BitLength or NextPowerOfTwo.
Expr apply(ExprKind kind, const Expr& operand, const Loc& loc);

inline Expr operator+(const Expr& a, const Expr& b) { return apply(OpKind::Add, {a, b}); }
inline Expr operator-(const Expr& a, const Expr& b) { return apply(OpKind::Sub, {a, b}); }
inline Expr operator*(const Expr& a, const Expr& b) { return apply(OpKind::Mul, {a, b}); }
inline Expr equal(const Expr& a, const Expr& b) { return apply(OpKind::Eq, {a, b}); }
inline Expr less(const Expr& a, const Expr& b) { return apply(OpKind::Lt, {a, b}); }
inline Expr at_most(const Expr& a, const Expr& b) { return apply(OpKind::Le, {a, b}); }
inline Expr larger(const Expr& a, const Expr& b) { return apply(OpKind::Max, {a, b}); }
inline Expr smaller(const Expr& a, const Expr& b) { return apply(OpKind::Min, {a, b}); }
inline Expr negation(const Expr& a) { return apply(OpKind::Not, {a}); }
inline Expr choose(const Expr& condition, const Expr& a, const Expr& b) {
  return apply(OpKind::Select, {condition, a, b});
}

/// `a and b` of two bools: `b` is evaluated only if `a` holds.
Expr both(const Expr& a, const Expr& b);

Expr product(const std::vector<Expr>& factors);

/// The length of `range(begin, end, step)`.
Expr trip_count(const Expr& begin, const Expr& end, const Expr& step);

}  // namespace deuteron::frontend
