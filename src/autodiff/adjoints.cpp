#include "autodiff/adjoints.h"

#include <cmath>

#include "autodiff/term.h"
#include "passes/fold.h"
#include "passes/linear_form.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

// A factor stays within this of 1, lest the value without it overflow or underflow.
constexpr double kMostFactor = 1 << 20;
constexpr int kMostDepth = 4;

/// Takes the constants that a rule has multiplied by off `value`, and puts them in `factor`.
Value* without_constants(Builder& builder, Value* value, double& factor, int depth) {
  const Op* op = value->def;
  if (op == nullptr || depth > kMostDepth) return value;
  if (const double more = constant_factor(op); more != 0 && op->operands[0]->type == value->type) {
    const double size = std::abs(factor * more);
    if (size > kMostFactor || size < 1 / kMostFactor) return value;
    factor *= more;
    return without_constants(builder, op->operands[0], factor, depth + 1);
  }
  // The first factor is the gradient. The other is a value of the forward, which is shared.
  const bool is_masked = op->kind == OpKind::Select && is_constant(op->operands[2], 0);
  if (!is_masked && op->kind != OpKind::Mul && op->kind != OpKind::Div) return value;
  std::vector<Value*> operands = op->operands;
  Value*& inner = operands[is_masked ? 1 : 0];
  inner = without_constants(builder, inner, factor, depth + 1);
  return operands == op->operands ? value : builder.value(op->kind, operands, value->type);
}

}  // namespace

Value* Gradient::over(Builder& builder, double other) const {
  const Term term{&builder, value};
  const double ratio = factor / other;
  if (is_close(ratio, 1, value->dtype())) return value;
  if (value->is(OpKind::Select) && is_constant(value->def->operands[2], 0)) {
    // Its zeros stay exact for the rules.
    const std::vector<Value*>& x = value->def->operands;
    return builder.value(OpKind::Select, {x[0], Gradient{x[1], factor}.over(builder, other), x[2]},
                         value->type);
  }
  return (ratio == -1 ? -term : term * ratio).value;
}

Gradient Gradients::of(const Value* value) const {
  const auto found = sums_.find(value);
  return found == sums_.end() ? Gradient{} : found->second;
}

void Gradients::add(Builder& builder, Value* value, Gradient term) {
  term.value = without_constants(builder, term.value, term.factor, 0);
  if (term.value->is_scalar()) term.value = builder.splat(term.value, value->type.axes);
  const auto [entry, is_new] = sums_.try_emplace(value, term);
  Gradient& sum = entry->second;
  if (is_new) {
    order_.push_back(value);
  } else {
    // A factor is taken out of the sum only if that costs no multiplication.
    const double common = std::abs(term.factor) == 1 ? term.factor : sum.factor;
    sum = {builder.pointwise(OpKind::Add, {sum.over(builder, common), term.over(builder, common)}),
           common};
  }
  if (sum.value->def != nullptr && sum.value->name.empty() && !value->name.empty())
    sum.value->name = "d_" + value->name;
}

std::vector<std::pair<Value*, Gradient>> Gradients::all() const {
  std::vector<std::pair<Value*, Gradient>> entries;
  for (Value* value : order_) {
    if (sums_.contains(value)) entries.emplace_back(value, sums_.at(value));
  }
  return entries;
}

}  // namespace deuteron::autodiff
