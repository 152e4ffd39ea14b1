#include "frontend/polynomial.h"

#include <algorithm>

#include "ir/evaluate.h"

namespace deuteron::frontend {
namespace {

using ir::OpKind;

/// Values are shared, so that without limits a short program could take exponential time.
constexpr int kMaxOps = 4096;
constexpr int kMaxComparedDepth = 8;
constexpr size_t kMaxProductTerms = 64;

int64_t wrapping(OpKind kind, int64_t a, int64_t b) {
  return std::get<int64_t>(ir::evaluate(kind, ir::DType::I64, a, b));
}

/// Whether two values are computed alike, as the two `i // 2` of `i // 2 : i // 2 + 8` are.
bool are_alike(const ir::Value* a, const ir::Value* b, int depth) {
  if (a == b) return true;
  const ir::Op* left = a->def;
  const ir::Op* right = b->def;
  if (left == nullptr || right == nullptr || depth == kMaxComparedDepth ||
      left->kind != right->kind || a->type != b->type || left->attrs != right->attrs) {
    return false;
  }
  return (ir::is_pointwise(left->kind) || left->kind == OpKind::BlockSize) &&
         std::equal(
             left->operands.begin(), left->operands.end(), right->operands.begin(),
             [&](const ir::Value* x, const ir::Value* y) { return are_alike(x, y, depth + 1); });
}

}  // namespace

Polynomial::Polynomial(ir::Value* value) {
  int budget = kMaxOps;
  *this = expand(value, budget);
}

Polynomial Polynomial::expand(ir::Value* value, int& budget) {
  Polynomial result;
  if (const std::optional<int64_t> literal = value->as_int()) {
    result.add({}, *literal);
    return result;
  }
  const auto operand = [&](int i) { return expand(value->def->operands[i], budget); };
  if (value->def != nullptr && --budget > 0) {
    const bool widens = value->is(OpKind::Cast) && is_wide_int(value->dtype()) &&
                        is_wide_int(value->def->operands[0]->dtype());
    if (widens || value->is(OpKind::Reshape)) return operand(0);
    if (value->is(OpKind::Add) || value->is(OpKind::Sub)) {
      result = operand(0);
      for (const Term& term : operand(1).terms_) result.add(term, value->is(OpKind::Add) ? 1 : -1);
      return result;
    }
    if (value->is(OpKind::Mul)) {
      const Polynomial left = operand(0);
      const Polynomial right = operand(1);
      if (left.terms_.size() * right.terms_.size() <= kMaxProductTerms) {
        for (const Term& a : left.terms_) {
          for (Term b : right.terms_) {
            b.values.insert(b.values.begin(), a.values.begin(), a.values.end());
            result.add(b, a.factor);
          }
        }
        return result;
      }
    }
  }
  result.add({1, {value}}, 1);
  return result;
}

void Polynomial::add(const Term& term, int64_t factor) {
  auto known = std::find_if(terms_.begin(), terms_.end(), [&](const Term& other) {
    return std::is_permutation(
        term.values.begin(), term.values.end(), other.values.begin(), other.values.end(),
        [](const ir::Value* a, const ir::Value* b) { return are_alike(a, b, 0); });
  });
  if (known == terms_.end()) known = terms_.insert(known, {0, term.values});
  known->factor = wrapping(OpKind::Add, known->factor, wrapping(OpKind::Mul, term.factor, factor));
  if (known->factor == 0) terms_.erase(known);
}

int64_t Polynomial::factor_of(const ir::Value* value) const {
  for (const Term& term : terms_) {
    if (term.values.size() == 1 && term.values[0] == value) return term.factor;
  }
  return 0;
}

Polynomial Polynomial::operator-(const Polynomial& other) const {
  Polynomial result = *this;
  for (const Term& term : other.terms_) result.add(term, -1);
  return result;
}

}  // namespace deuteron::frontend
