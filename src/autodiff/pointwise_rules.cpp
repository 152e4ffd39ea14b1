// The derivatives of pointwise ops. At kinks and ties they are PyTorch's.
#include <array>
#include <cmath>
#include <numbers>

#include "autodiff/bound_kernel.h"
#include "autodiff/rule_groups.h"
#include "passes/fold.h"

namespace deuteron::autodiff {
namespace {

using ir::OpKind;
using std::numbers::ln2;
using std::numbers::pi;

Term reciprocal(const Term& x) { return x.number(1) / x; }
Term one_minus_square(const Term& x) { return x.number(1) - x * x; }
Term erf_slope(const Term& x) {
  return (-(x * x)).apply(OpKind::Exp) * (2 * std::numbers::inv_sqrtpi);
}

Term digamma(const Term& x) {
  // B(2k) / 2k, for the asymptotic series.
  constexpr std::array kSeries{1.0 / 12,  -1.0 / 120,       1.0 / 252, -1.0 / 240,
                               1.0 / 132, -691.0 / 32760.0, 1.0 / 12};
  const bool is_wide = x.value->dtype() == ir::DType::F64;
  const int shift = is_wide ? 10 : 5;
  const Term positive = (x < 0).select(x.number(1) - x, x);
  const Term far = positive + shift;
  const Term step = reciprocal(far * far);
  Term sum = x.number(0);
  for (int k = is_wide ? 6 : 3; k >= 0; --k) sum = (sum + kSeries.at(k)) * step;
  sum = sum + x.number(0.5) / far;
  for (int k = shift - 1; k >= 0; --k) sum = sum + reciprocal(positive + k);
  const Term result = far.apply(OpKind::Log) - sum;
  const Term tangent = ((x - x.apply(OpKind::Round)) * pi).apply(OpKind::Tan);
  return (x < 0).select(result - x.number(pi) / tangent, result);
}

/// The gradient that one op passes to an operand. It asks only for the values that it needs.
class Rule {
 public:
  Rule(const ir::Op* op, Sweep& sweep, const Term& gradient)
      : op_(op), sweep_(sweep), g_(gradient) {}

  Term to_operand(size_t i) const {
    if (op_->kind == OpKind::Cast) return g_.to(sum_dtype(op_->operands[0]->dtype()));
    return op_->operands.size() == 1 ? unary() : i == 0 ? to_first() : to_later(i);
  }

 private:
  Term operand(size_t i) const { return primal_of(op_->operands[i], sweep_); }
  Term x() const { return operand(0); }
  Term y() const { return operand(1); }
  Term result() const { return primal_of(op_->result(), sweep_); }
  Term zero() const { return g_.number(0); }

  Term unary() const {
    using enum OpKind;
    // clang-format off
    switch (op_->kind) {
      case Neg: return -g_;
      case Abs: return (x() > 0).select(g_, (x() < 0).select(-g_, zero()));
      case Exp: return g_ * result();
      case Exp2: return g_ * result() * ln2;
      case Expm1: return g_ * x().apply(Exp);
      case Log: return g_ / x();
      case Log2: return g_ / (x() * ln2);
      case Log1p: return g_ / (x() + 1);
      case Sqrt: return g_ / (result() * 2);
      case Rsqrt: return g_ * -0.5 * result() * result() * result();
      case Tanh: return g_ * one_minus_square(result());
      case Erf: return g_ * erf_slope(x());
      case Erfc: return -g_ * erf_slope(x());
      case Sin: return g_ * x().apply(Cos);
      case Cos: return -g_ * x().apply(Sin);
      case Tan: return g_ * (result() * result() + 1);
      case Asin: return g_ * one_minus_square(x()).apply(Rsqrt);
      case Acos: return -g_ * one_minus_square(x()).apply(Rsqrt);
      case Atan: return g_ / (x() * x() + 1);
      case Sinh: return g_ * x().apply(Cosh);
      case Cosh: return g_ * x().apply(Sinh);
      case Asinh: return g_ * (x() * x() + 1).apply(Rsqrt);
      case Acosh: return g_ * (x() * x() - 1).apply(Rsqrt);
      case Atanh: return g_ / one_minus_square(x());
      case Lgamma: return g_ * digamma(x());
      default: internal_error(fmt("{} has no derivative", op_->kind));
    }
    // clang-format on
  }

  Term to_first() const {
    using enum OpKind;
    // clang-format off
    switch (op_->kind) {
      case Add: case Sub: case Mod: case Fmod: return g_;
      case Mul: case Fma: return g_ * y();
      case Div: return over_divisor();
      case Pow: return y().equals(0).select(zero(), g_ * (y() * x().apply(Pow, y() - 1)));
      case Atan2: return y() * over_squared_radius();
      case Max: return unless(x() < y());
      case Min: return unless(y() < x());
      case Fmax: return unless((x() < y()) | ~x().equals(x()));
      case Fmin: return unless((y() < x()) | ~x().equals(x()));
      default: internal_error(fmt("{} has no derivative", op_->kind));
    }
    // clang-format on
  }

  Term to_later(size_t i) const {
    using enum OpKind;
    // clang-format off
    switch (op_->kind) {
      case Add: case StraightThrough: return g_;
      case Sub: return -g_;
      case Mul: case Fma: return i == 1 ? g_ * x() : g_;
      case Div: return -(is_constant(op_->operands[0], 1) ? g_ * result() : over_divisor()) * result();
      case Mod: return -g_ * x().apply(FloorDiv, y());
      case Fmod: return -g_ * (x() / y()).apply(Trunc);
      case Pow: return (x().equals(0) & ~(y() < 0)).select(zero(), g_ * result() * x().apply(Log));
      case Atan2: return -x() * over_squared_radius();
      case Max: return unless(y() < x());
      case Min: return unless(x() < y());
      case Fmax: return unless((y() < x()) | ~y().equals(y()));
      case Fmin: return unless((x() < y()) | ~y().equals(y()));
      default: internal_error(fmt("{} has no derivative", op_->kind));
    }
    // clang-format on
  }

  /// A divisor that has fewer lanes than the result is inverted once.
  Term over_divisor() const {
    const ir::Value* divisor = op_->operands[1];
    const bool is_shared = divisor->is(OpKind::Broadcast) || divisor->type != op_->result()->type;
    return is_shared ? g_ * reciprocal(y()) : g_ / y();
  }

  Term over_squared_radius() const {
    const Term square = x() * x() + y() * y();
    return square.equals(0).select(zero(), g_ / square);
  }

  /// A tie is shared.
  Term unless(const Term& loses) const {
    return loses.select(zero(), x().equals(y()).select(g_ * 0.5, g_));
  }

  const ir::Op* op_;
  Sweep& sweep_;
  Term g_;
};

/// The gradient of one arm of a select.
MaskedGradient to_arm(const ir::Op* op, size_t arm, const MaskedGradient& gradient, Sweep& sweep) {
  const Term condition = primal_of(op->operands[0], sweep);
  const Term& g = gradient.inner;
  const Term chosen = (arm == 1 ? condition : ~condition).select(g, g.number(0));
  return MaskedGradient::of(sweep.builder, gradient.with(chosen).whole().value);
}

}  // namespace

void pull_back_pointwise(const ir::Op* op, Sweep& sweep) {
  const MaskedGradient gradient = gradient_of(op->result(), sweep);
  const bool is_square = op->kind == OpKind::Mul && op->operands[0] == op->operands[1];
  const Rule rule(op, sweep, is_square ? gradient.inner * 2 : gradient.inner);
  for (size_t i = is_square ? 1 : 0; i < op->operands.size(); ++i) {
    ir::Value* operand = op->operands[i];
    if (!passes_gradient(op, i) || !sweep.is_active(operand)) continue;
    MaskedGradient part = op->kind == OpKind::Select ? to_arm(op, i, gradient, sweep)
                                                     : gradient.with(rule.to_operand(i));
    if (operand->is_scalar()) part = part.summed_to({}, &sweep);
    sweep.add(operand, part.whole().value);
  }
}

}  // namespace deuteron::autodiff
