// Builds the plan's scalar expressions with Python's typing rules, folding what is constant.
#pragma once

#include <optional>
#include <vector>

#include "ir/plan.h"

namespace deuteron::plan {

Expr integer(int64_t value);
Expr real(double value);
Expr boolean(bool value);
Expr constant(ir::DType type, ir::Number number);
Expr slot_expr(ScalarSlot slot, ir::DType type);

inline bool is_constant(const Expr& expr) { return expr.kind == ExprKind::Constant; }

/// The value of a constant integer or bool.
std::optional<int64_t> as_int(const Expr& expr);

/// To Bool, I64 or F64.
Expr cast(const Expr& expr, ir::DType type, const Loc& loc = {});

/// A pointwise op. Faults of constant operands, and operands of the wrong type, are errors at
/// `loc`.
Expr apply(ir::OpKind op, std::vector<Expr> operands, const Loc& loc = {});

/// BitLength or NextPowerOfTwo.
Expr apply(ExprKind kind, const Expr& operand, const Loc& loc);

inline Expr operator+(const Expr& a, const Expr& b) { return apply(ir::OpKind::Add, {a, b}); }
inline Expr operator-(const Expr& a, const Expr& b) { return apply(ir::OpKind::Sub, {a, b}); }
inline Expr operator*(const Expr& a, const Expr& b) { return apply(ir::OpKind::Mul, {a, b}); }
inline Expr equal(const Expr& a, const Expr& b) { return apply(ir::OpKind::Eq, {a, b}); }
inline Expr less(const Expr& a, const Expr& b) { return apply(ir::OpKind::Lt, {a, b}); }
inline Expr at_most(const Expr& a, const Expr& b) { return apply(ir::OpKind::Le, {a, b}); }
inline Expr larger(const Expr& a, const Expr& b) { return apply(ir::OpKind::Max, {a, b}); }
inline Expr smaller(const Expr& a, const Expr& b) { return apply(ir::OpKind::Min, {a, b}); }
inline Expr negation(const Expr& a) { return apply(ir::OpKind::Not, {a}); }
inline Expr choose(const Expr& condition, const Expr& a, const Expr& b) {
  return apply(ir::OpKind::Select, {condition, a, b});
}

/// `a and b` of two bools: `b` is evaluated only if `a` holds.
Expr both(const Expr& a, const Expr& b);

Expr product(const std::vector<Expr>& factors);

std::vector<Expr> contiguous_strides(const std::vector<Expr>& sizes);

/// The length of `range(begin, end, step)`.
Expr trip_count(const Expr& begin, const Expr& end, const Expr& step);

}  // namespace deuteron::plan
