#include "passes/linear_form.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "ir/views.h"

namespace deuteron {

using ir::OpKind;
using ir::Value;

LinearForm::LinearForm(const Value* value) {
  add(value, ir::dims_without(value->type.rank(), -1), 1);
}

void LinearForm::add(const Value* value, const ir::Ints& dims, double factor) {
  if (const auto number = value->as_float(); number && std::isfinite(*number)) {
    constant_ += factor * *number;
    return;
  }
  const ir::Ints& along = value->is_scalar() ? ir::Ints{} : dims;
  if (value->def != nullptr && steps_left_-- > 0 && add_parts(value->def, along, factor)) return;
  for (Term& term : terms_) {
    if (term.atom != value || term.dims != along) continue;
    term.factor += factor;
    return;
  }
  terms_.push_back({value, along, factor});
}

bool LinearForm::add_parts(const ir::Op* op, const ir::Ints& dims, double factor) {
  if (op->kind == OpKind::Add || op->kind == OpKind::Sub) {
    add(op->operands[0], dims, factor);
    add(op->operands[1], dims, op->kind == OpKind::Add ? factor : -factor);
  } else if (op->kind == OpKind::Fma && op->operands[1]->constant) {
    add(op->operands[0], dims, factor * *op->operands[1]->as_float());
    add(op->operands[2], dims, factor);
  } else if (op->kind == OpKind::Broadcast) {
    ir::Ints inner = op->get<ir::Ints>("dims");
    for (int64_t& dim : inner) dim = dims[dim];
    add(op->operands[0], inner, factor);
  } else if (const double scale = constant_factor(op); scale != 0) {
    add(op->operands[0], dims, factor * scale);
  } else {
    return false;
  }
  return true;
}

double LinearForm::factor_of(const Value* atom) const {
  for (const Term& term : terms_) {
    if (term.atom == atom) return term.factor;
  }
  return 0;
}

bool LinearForm::is_close_to(const LinearForm& other, ir::DType dtype) const {
  const auto same = [&](const Term& a, const Term& b) {
    return a.atom == b.atom && a.dims == b.dims && is_close(a.factor, b.factor, dtype);
  };
  return is_close(constant_, other.constant_, dtype) &&
         std::is_permutation(terms_.begin(), terms_.end(), other.terms_.begin(), other.terms_.end(),
                             same);
}

bool is_close(double a, double b, ir::DType dtype) {
  const double epsilon = dtype == ir::DType::F64 ? DBL_EPSILON : FLT_EPSILON;
  return std::isfinite(a - b) && std::fabs(a - b) <= 2 * epsilon * std::fabs(a);
}

double constant_factor(const ir::Op* op) {
  if (op->kind == OpKind::Neg) return -1;
  if (op->kind != OpKind::Mul && op->kind != OpKind::Div) return 0;
  const double number = op->operands[1]->as_float().value_or(0);
  if (!std::isnormal(number)) return 0;
  return op->kind == OpKind::Mul ? number : 1 / number;
}

}  // namespace deuteron
