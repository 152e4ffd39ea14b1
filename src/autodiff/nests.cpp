#include "autodiff/nests.h"

#include <algorithm>

#include "autodiff/reverse_kernel.h"
#include "passes/affine_indices.h"
#include "passes/effects.h"
#include "passes/integer_facts.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

constexpr int kMostDepth = 12;
constexpr int64_t kMostFactor = int64_t{1} << 31;
constexpr int64_t kUnknownLength = 1024;

bool is_wide_int(const Value* value) {
  return value->dtype() == DType::I32 || value->dtype() == DType::I64;
}

bool is_index_cast(const Value* value) {
  return value->is(OpKind::Cast) && is_wide_int(value) && is_wide_int(value->def->operands[0]);
}

void add_term(Affine& sum, Value* atom, int64_t factor) {
  const auto found = std::ranges::find(sum.terms, atom, &std::pair<Value*, int64_t>::first);
  if (found == sum.terms.end()) {
    if (factor != 0) sum.terms.emplace_back(atom, factor);
  } else if ((found->second += factor) == 0) {
    sum.terms.erase(found);
  }
}

void add_parts(Affine& sum, Value* value, int64_t factor, int depth) {
  const auto is_small = [](int64_t number) {
    return -kMostFactor < number && number < kMostFactor;
  };
  if (value->as_int() && is_small(*value->as_int())) {
    sum.constant += factor * *value->as_int();
    return;
  }
  const Op* op = value->def;
  if (op == nullptr || depth > kMostDepth || !is_wide_int(value) || !value->is_scalar())
    return add_term(sum, value, factor);
  const int64_t scale = op->kind == OpKind::Mul ? op->operands[1]->as_int().value_or(0) : 0;
  if (op->kind == OpKind::Add || op->kind == OpKind::Sub) {
    add_parts(sum, op->operands[0], factor, depth + 1);
    add_parts(sum, op->operands[1], op->kind == OpKind::Add ? factor : -factor, depth + 1);
  } else if (scale != 0 && is_small(scale) && is_small(scale * factor)) {
    add_parts(sum, op->operands[0], scale * factor, depth + 1);
  } else if (is_index_cast(value)) {
    add_parts(sum, op->operands[0], factor, depth + 1);
  } else {
    add_term(sum, value, factor);
  }
}

void add_extremes(std::vector<Value*>& found, Value* value, OpKind kind, int depth) {
  if (depth > kMostDepth || !(value->is(kind) || is_index_cast(value))) {
    found.push_back(value);
    return;
  }
  for (Value* operand : value->def->operands) add_extremes(found, operand, kind, depth + 1);
}

/// Visits the ops that compute `values`, each after those that it uses, down to where `is_known`.
void visit_sources(const std::vector<Value*>& values, const std::function<bool(Value*)>& is_known,
                   const std::function<void(Op*)>& visit) {
  std::unordered_set<const Op*> seen;
  std::vector<std::pair<Value*, bool>> pending;
  for (auto value = values.rbegin(); value != values.rend(); ++value)
    pending.emplace_back(*value, false);
  while (!pending.empty()) {
    const auto [value, is_ready] = pending.back();
    pending.pop_back();
    if (is_ready) {
      visit(value->def);
    } else if (!is_known(value) && seen.insert(value->def).second) {
      pending.emplace_back(value, true);
      const std::vector<Value*> inputs = free_values(value->def);
      for (auto input = inputs.rbegin(); input != inputs.rend(); ++input)
        pending.emplace_back(*input, false);
    }
  }
}

}  // namespace

std::vector<Scope> scopes_of(const Uses& uses, const Op* op) {
  std::vector<Scope> scopes;
  for (Op* outer = uses.parent(op); outer != nullptr; op = outer, outer = uses.parent(outer)) {
    if (outer->kind == OpKind::If) {
      scopes.push_back({outer, {}, std::ranges::count(outer->regions[0].ops, op) == 0 ? 1 : 0});
      continue;
    }
    const std::vector<Range> all = ranges(outer);
    for (auto range = all.rbegin(); range != all.rend(); ++range) scopes.push_back({outer, *range});
  }
  std::ranges::reverse(scopes);
  return scopes;
}

bool is_free(const Axis* axis) {
  return axis != nullptr && axis->block == 0 && axis->factors.empty() &&
         (axis->tunable == kFreeAxis || axis->tunable < 0);
}

int64_t likely_length(const Range& range) {
  const Bounds length = known_length(range);
  if (length.low == length.high) return std::max<int64_t>(length.low, 0);
  if (range.end->hint > 0) return range.end->hint;
  return range.axis != nullptr && range.axis->size_hint > 1 ? range.axis->size_hint
                                                            : kUnknownLength;
}

Value* slice_length(const Kernel& kernel, const Axis* axis) {
  return axis->length != nullptr ? axis->length : kernel.index(axis->block);
}

std::vector<Value*> free_values(Op* op) {
  if (op->regions.empty()) return op->operands;
  std::unordered_set<const Op*> inside;
  walk(op, [&](const Op* inner) { inside.insert(inner); });
  std::vector<Value*> values;
  for_each_use(op, [&](Value*& use) {
    if (!inside.contains(use->def) && !inside.contains(use->owner)) values.push_back(use);
  });
  return values;
}

Cone::Cone(const std::vector<Value*>& values) {
  const auto is_input = [&](Value* value) {
    if (value->def != nullptr) return false;
    inputs_.insert(value);
    const Op* owner = value->owner;
    has_carries_ |= owner != nullptr && owner->kind == OpKind::For &&
                    value != owner->regions[0].args[0] && value != owner->regions[0].args[1];
    return true;
  };
  visit_sources(values, is_input, [&](Op* op) { add(op); });
}

void Cone::add(Op* op) {
  ops_.push_back(op);
  members_.insert(op);
  walk(op, [&](const Op* inner) {
    kinds_.insert(inner->kind);
    for (const Axis* axis : axes_of(inner)) {
      axes_.insert(axis);
      axes_.insert(axis->factors.begin(), axis->factors.end());
    }
  });
}

bool Cone::follows(const Scope& scope) const {
  return !scope.is_branch() && (has_carries_ || uses(scope.range.position) ||
                                uses(scope.range.stop) || axes_.contains(scope.range.axis));
}

Value* recompute(Builder& builder, Value* value, ValueMap& map) {
  visit_sources(
      {value}, [&](Value* source) { return source->def == nullptr || map.contains(source); },
      [&](const Op* op) { clone(builder, op, map); });
  return map(value);
}

Affine::Affine(Value* value) { add_parts(*this, value, 1, 0); }

Affine Affine::plus(const Affine& other, int64_t factor) const {
  Affine sum = *this;
  sum.constant += factor * other.constant;
  for (const auto& term : other.terms) add_term(sum, term.first, factor * term.second);
  return sum;
}

int64_t Affine::factor_of(const Value* atom) const {
  const auto found = std::ranges::find(terms, atom, &std::pair<Value*, int64_t>::first);
  return found == terms.end() ? 0 : found->second;
}

Affine Affine::without(const Value* atom) const {
  Affine rest = *this;
  std::erase_if(rest.terms, [&](const auto& term) { return term.first == atom; });
  return rest;
}

std::optional<int64_t> Affine::as_constant() const {
  return terms.empty() ? std::optional(constant) : std::nullopt;
}

bool Affine::is_given() const {
  return std::ranges::all_of(terms,
                             [](const auto& term) { return autodiff::is_given(term.first); });
}

Value* Affine::emit(Builder& builder, const std::function<Value*(Value*)>& stand_in) const {
  const Kernel& kernel = builder.kernel();
  Value* sum = nullptr;
  const auto add = [&](Value* term) {
    sum = sum == nullptr ? term : builder.pointwise(OpKind::Add, {sum, term});
  };
  for (const auto& term : terms) {
    Value* atom = builder.cast(stand_in(term.first), kernel.index_dtype);
    add(term.second == 1 ? atom
                         : builder.pointwise(OpKind::Mul, {atom, kernel.index(term.second)}));
  }
  if (constant != 0 || sum == nullptr) add(kernel.index(constant));
  return sum;
}

std::vector<Value*> extremes_of(Value* value, OpKind kind) {
  std::vector<Value*> found;
  add_extremes(found, value, kind, 0);
  return found;
}

void shift_lanes(Kernel& kernel, Region& region, const Axis* axis, Value* offset,
                 const Value* position, Value* moved) {
  rebuild(kernel, region, [&](Op* op, Builder& builder) {
    for (Region& inner : op->regions) shift_lanes(kernel, inner, axis, offset, position, moved);
    if (is_access(op->kind)) {
      const std::vector<Index> indices = indices_of(op);
      for (size_t i = 0; i < indices.size(); ++i) {
        const Index& index = indices[i];
        if (index.dim < 0 || Access{op}.value()->type.axes[index.dim] != axis) continue;
        op->operands[i] = index.base == position && index.step == 1
                              ? moved
                              : advance_index(builder, index.base, offset, index.step);
      }
    } else if (op->kind == OpKind::Iota && op->result()->type.axes[0] == axis) {
      const DType dtype = op->result()->dtype();
      op->kind = OpKind::Add;
      op->operands = {builder.cast(offset, dtype), builder.iota(op->result()->type.axes[0], dtype)};
    } else if (op->kind == OpKind::Add && op->operands[0] == position &&
               op->operands[1]->is(OpKind::Add) && op->operands[1]->def->operands[0] == offset) {
      op->operands = {moved, op->operands[1]->def->operands[1]};
    }
    builder.append(op);
  });
}

}  // namespace deuteron::autodiff
