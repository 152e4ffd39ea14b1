#include "passes/access_facts.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <set>
#include <string>
#include <utility>

#include "ir/rewrite.h"
#include "passes/effects.h"
#include "passes/integer_facts.h"
#include "support/strides.h"

namespace deuteron {

using namespace ir;

std::vector<Access> accesses_under(Op* op) {
  std::vector<Access> found;
  walk(op, [&](Op* inner) {
    if (is_access(inner->kind)) found.push_back({inner});
  });
  return found;
}

namespace {

/// Visits a tile that may vary along `dim`, looking through broadcasts, and where `visit` gives
/// true, its operands likewise.
void visit_origins(const Value* value, int dim,
                   const std::function<bool(const Value*, int)>& visit) {
  std::set<std::pair<const Value*, int>> seen;
  std::vector<std::pair<const Value*, int>> pending{{value, dim}};
  while (!pending.empty()) {
    const auto [next, along] = pending.back();
    pending.pop_back();
    if (next->is_scalar() || !seen.emplace(next, along).second) continue;
    if (next->is(OpKind::Broadcast)) {
      const auto& dims = next->def->get<Ints>("dims");
      const auto source = std::ranges::find(dims, along);
      if (source != dims.end()) pending.emplace_back(next->def->operands[0], source - dims.begin());
    } else if (visit(next, along)) {
      for (const Value* operand : next->def->operands) pending.emplace_back(operand, along);
    }
  }
}

constexpr int64_t kLongestRun = 64;

/// If `value` counts up by 1 along `dim`: a power of two that divides its first lane. Else 0.
int64_t ramp_start(const Value* value, int dim, int depth = 0) {
  const Op* op = value->def;
  const bool is_wide = value->dtype() == DType::I32 || value->dtype() == DType::I64;
  if (op == nullptr || value->is_scalar() || !is_wide || depth > 16) return 0;
  if (op->kind == OpKind::Iota) return kLongestRun;
  if (op->kind == OpKind::Cast) return ramp_start(op->operands[0], dim, depth + 1);
  if (op->kind == OpKind::Broadcast) {
    const auto& dims = op->get<Ints>("dims");
    const auto source = std::ranges::find(dims, dim);
    return source == dims.end()
               ? 0
               : ramp_start(op->operands[0], static_cast<int>(source - dims.begin()), depth + 1);
  }
  const int sides = op->kind == OpKind::Add ? 2 : op->kind == OpKind::Sub ? 1 : 0;
  for (int side = 0; side < sides; ++side) {
    const Value* other = op->operands[1 - side];
    if (!is_uniform_along(other, dim)) continue;
    const int64_t start = ramp_start(op->operands[side], dim, depth + 1);
    return start == 0 ? 0 : std::gcd(start, known_multiple(other));
  }
  return 0;
}

/// A comparison of a ramp with a limit changes at one lane, or none.
int64_t run_of_comparison(const Op* op, int dim) {
  for (const int side : {0, 1}) {
    const Value* limit = op->operands[1 - side];
    const int64_t start = is_uniform_along(limit, dim) ? ramp_start(op->operands[side], dim) : 0;
    if (start == 0) continue;
    if ((op->kind == OpKind::Lt) == (side == 0)) return std::gcd(start, known_multiple(limit));
    return limit->constant ? std::gcd(start, *limit->as_int() % kLongestRun + 1) : 1;
  }
  return 1;
}

}  // namespace

bool is_uniform_along(const Value* value, int dim) {
  bool is_uniform = true;
  visit_origins(value, dim, [&](const Value* origin, int) {
    return is_uniform &= origin->def != nullptr && is_pointwise(origin->def->kind);
  });
  return is_uniform;
}

int64_t equal_run(const Value* mask, int dim) {
  int64_t run = kLongestRun;
  visit_origins(mask, dim, [&](const Value* value, int along) {
    if ((!value->is(OpKind::Lt) && !value->is(OpKind::Le)) || is_uniform_along(value, along)) {
      if (value->def == nullptr || !is_pointwise(value->def->kind)) run = 1;
      return run > 1;
    }
    run = std::min(run, run_of_comparison(value->def, along));
    return false;
  });
  return run;
}

int contiguous_dim(Access access) {
  const std::vector<Index> indices = access.indices();
  for (size_t i = indices.size(); i-- > 0;) {
    const int dim = indices[i].dim;
    if (dim < 0 || indices[i].step != 1 || access.tensor()->strides[i]->as_int() != 1) continue;
    const bool alone = std::ranges::count(indices, dim, &Index::dim) == 1;
    const auto is_uniform = [&](const Index& index) { return is_uniform_along(index.base, dim); };
    if (alone && std::ranges::all_of(indices, is_uniform)) return dim;
  }
  return -1;
}

std::map<const Axis*, int64_t> contiguity_votes(const Kernel& kernel) {
  std::map<const Axis*, int64_t> votes;
  for (const Access access : accesses_under(kernel.root)) {
    const int dim = contiguous_dim(access);
    if (dim < 0) continue;
    const Type& type = access.value()->type;
    votes[type.axes[dim]] += int64_t{size_bytes(type.dtype)} << (8 * std::min(type.rank(), 6));
  }
  return votes;
}

namespace {

/// Whether `value` is `position` plus something that the loop does not change.
bool follows(const Value* value, const Value* position, const Op* loop) {
  if (value == position) return true;
  if (!value->is(OpKind::Add) || !value->is_scalar()) return false;
  const std::vector<Value*>& terms = value->def->operands;
  if (std::ranges::count(terms, position) != 1) return false;
  const Value* offset = terms[terms[0] == position ? 1 : 0];
  bool is_inside = offset->owner == loop;
  for (Op* op : loop->regions[0].ops) {
    walk(op, [&](const Op* inner) { is_inside |= inner == offset->def || inner == offset->owner; });
  }
  return !is_inside;
}

/// An integer as another one, or null, plus a constant.
std::pair<const Value*, int64_t> split_constant(const Value* value) {
  if (value->constant) return {nullptr, *value->as_int()};
  if (value->is(OpKind::Add)) {
    const std::vector<Value*>& terms = value->def->operands;
    if (terms[1]->constant) return {terms[0], *terms[1]->as_int()};
    if (terms[0]->constant) return {terms[1], *terms[0]->as_int()};
  }
  return {value, 0};
}

/// Whether different indices are known to name different elements.
bool has_distinct_elements(const Tensor* tensor) {
  Ints sizes;
  Ints strides;
  for (int i = 0; i < tensor->rank(); ++i) {
    if (!tensor->sizes[i]->constant || !tensor->strides[i]->constant) return false;
    sizes.push_back(*tensor->sizes[i]->as_int());
    strides.push_back(*tensor->strides[i]->as_int());
  }
  return !strides_may_overlap(sizes, strides);
}

/// Whether, along the tensor's dimension `dim`, all of `first` comes before all of `second`.
bool ends_before(Access first, Access second, int dim) {
  constexpr int64_t kFar = 1 << 30;  // Nearer than this, no index wraps round to meet another.
  const Index low = first.indices()[dim];
  const Index high = second.indices()[dim];
  if (!low.base->is_scalar() || !high.base->is_scalar() || low.step < 1 || high.step < 1)
    return false;
  const auto [origin, begin] = split_constant(low.base);
  const auto [other_origin, other_begin] = split_constant(high.base);
  const Axis* axis = low.dim < 0 ? nullptr : first.value()->type.axes[low.dim];
  if (origin != other_origin || begin < 0 || other_begin > kFar || other_begin <= begin)
    return false;
  return axis == nullptr || (axis->factors.empty() && axis->block > 0 &&
                             axis->block <= (other_begin - begin) / low.step);
}

/// Whether `position` is the index of each lane of a vector that runs along `index`.
bool counts_lanes(const Value* position, const Index& index) {
  if (index.step != 1) return false;
  if (position->is(OpKind::Iota)) return index.base->as_int() == 0;
  if (!position->is(OpKind::Add)) return false;
  const std::vector<Value*>& terms = position->def->operands;
  return std::ranges::count(terms, index.base) == 1 &&
         std::ranges::any_of(terms, [](const Value* term) { return term->is(OpKind::Iota); });
}

/// `dims` are the access's dimensions for those of `mask`.
bool holds_inside(Access access, const Value* mask, const Ints& dims, Outside outside) {
  if (mask->def == nullptr) return mask->as_int() == 1;
  const std::vector<Value*>& operands = mask->def->operands;
  if (mask->is(OpKind::And)) {
    return std::ranges::all_of(
        operands, [&](const Value* part) { return holds_inside(access, part, dims, outside); });
  }
  if (mask->is(OpKind::Broadcast)) {
    Ints inner = mask->def->get<Ints>("dims");
    for (int64_t& dim : inner) dim = dims[dim];
    return holds_inside(access, operands[0], inner, outside);
  }
  if ((!mask->is(OpKind::Lt) && !mask->is(OpKind::Le)) || mask->type.rank() != 1) return false;
  const std::vector<Index> indices = access.indices();
  const auto index = std::ranges::find(indices, dims[0], &Index::dim);
  if (index == indices.end()) return false;
  if (mask->is(OpKind::Le)) {
    return outside == Outside::BothEnds && operands[0]->as_int() == 0 &&
           counts_lanes(operands[1], *index);
  }
  return counts_lanes(operands[0], *index) &&
         is_at_least(operands[1], access.tensor()->sizes[index - indices.begin()]);
}

/// Whether a branch on a flag that the whole launch shares has one of them in each arm.
bool are_alternatives(const Kernel& kernel, const Uses& uses, const Op* a, const Op* b) {
  const Op* branch = uses.parent(a);
  if (branch != uses.parent(b) || branch->kind != OpKind::If) return false;
  const std::vector<Op*>& arm = branch->regions[0].ops;
  const Value* flag = branch->operands[0];
  if (std::ranges::count(arm, a) == std::ranges::count(arm, b) || !flag->is(OpKind::Load))
    return false;
  const Access load{flag->def};
  return load.tensor()->rank() == 0 && !load.has_mask() &&
         !storages_written(kernel.root).contains(load.tensor()->storage);
}

}  // namespace

bool masks_only_the_outside(Access access, Outside outside) {
  return holds_inside(access, access.mask(), dims_without(access.value()->type.rank(), -1),
                      outside);
}

std::vector<Access> others_to_its_memory(const Kernel& kernel, const Uses& uses, Access access) {
  std::vector<Access> others = accesses_under(kernel.root);
  std::erase_if(others, [&](Access other) {
    return other.op == access.op || other.tensor()->storage != access.tensor()->storage ||
           are_alternatives(kernel, uses, access.op, other.op);
  });
  return others;
}

bool only_adds(Access access, const Uses& uses) {
  return access.is_atomic() && access.op->get<std::string>("update") == "add" &&
         access.op->get<std::string>("order") == "relaxed" && uses.of(access.op->result()).empty();
}

bool moves_with(Access access, const Op* loop) {
  const Range range = ranges(loop)[0];
  return std::ranges::any_of(access.indices(), [&](const Index& index) {
    const bool within_tile =
        index.dim < 0 || (index.step == 1 && access.value()->type.axes[index.dim] == range.axis);
    return within_tile && follows(index.base, range.position, loop);
  });
}

bool lie_apart(Access a, Access b) {
  if (a.tensor() != b.tensor() || !has_distinct_elements(a.tensor())) return false;
  for (int dim = 0; dim < a.tensor()->rank(); ++dim) {
    if (ends_before(a, b, dim) || ends_before(b, a, dim)) return true;
  }
  return false;
}

}  // namespace deuteron
