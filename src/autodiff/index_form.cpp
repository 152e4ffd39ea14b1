#include "autodiff/index_form.h"

#include <algorithm>
#include <cstdlib>

namespace deuteron::autodiff {

using namespace ir;

namespace {

// Larger numbers stay atoms, so that no product of two overflows.
constexpr int64_t kLargest = int64_t{1} << 30;

bool is_modest(int64_t number) { return number >= -kLargest && number <= kLargest; }

bool is_wide(DType dtype) { return dtype == DType::I32 || dtype == DType::I64; }

}  // namespace

IndexForm::IndexForm(const Index& index, const Ints& dims) {
  add(index.base, index.base->is_scalar() ? Ints{} : dims, 1);
  if (index.dim >= 0) add({nullptr, {dims[index.dim]}, index.step});
}

void IndexForm::add(Value* value, const Ints& dims, int64_t factor) {
  if (const auto number = value->as_int(); number && is_modest(*number) && is_modest(factor)) {
    constant += factor * *number;
  } else if (value->def == nullptr || !is_wide(value->dtype()) || !is_modest(factor) ||
             --steps_left_ < 0 || !add_parts(value->def, dims, factor)) {
    add({value, dims, factor});
  }
}

bool IndexForm::add_parts(const Op* op, const Ints& dims, int64_t factor) {
  const auto part = [&](size_t i, int64_t multiple) {
    add(op->operands[i], operand_dims(op, op->operands[i], dims), factor * multiple);
    return true;
  };
  const auto second = op->operands.size() == 2 ? op->operands[1]->as_int() : std::nullopt;
  // clang-format off
  switch (op->kind) {
    case OpKind::Iota: add({nullptr, dims, factor}); return true;
    case OpKind::Broadcast: return part(0, 1);
    case OpKind::Cast: return is_wide(op->operands[0]->dtype()) && part(0, 1);
    case OpKind::Neg: return part(0, -1);
    case OpKind::Add: return part(0, 1) && part(1, 1);
    case OpKind::Sub: return part(0, 1) && part(1, -1);
    case OpKind::Mul: return second && is_modest(*second) && part(0, *second);
    case OpKind::Shl: return second && *second >= 0 && *second < 30 && part(0, 1 << *second);
    default: return false;
  }
  // clang-format on
}

void IndexForm::add(const Summand& term) {
  const auto like = std::ranges::find_if(terms, [&](const Summand& t) { return t.is_like(term); });
  if (like == terms.end()) {
    if (term.factor != 0) terms.push_back(term);
  } else if ((like->factor += term.factor) == 0) {
    terms.erase(like);
  }
}

void IndexForm::add(const IndexForm& other, int64_t factor) {
  constant += factor * other.constant;
  for (const Summand& term : other.terms) add({term.atom, term.dims, factor * term.factor});
}

int64_t IndexForm::factor_of(const Summand& term) const {
  const auto like = std::ranges::find_if(terms, [&](const Summand& t) { return t.is_like(term); });
  return like == terms.end() ? 0 : like->factor;
}

bool IndexForm::operator==(const IndexForm& other) const {
  return constant == other.constant && std::ranges::is_permutation(terms, other.terms);
}

Ints operand_dims(const Op* op, const Value* operand, const Ints& dims) {
  if (operand->is_scalar()) return {};
  if (op->kind != OpKind::Broadcast) return dims;
  Ints kept;
  for (const int64_t dim : op->get<Ints>("dims")) kept.push_back(dims[dim]);
  return kept;
}

Ints own_dims(const Value* value) { return dims_without(value->type.rank(), -1); }

}  // namespace deuteron::autodiff
