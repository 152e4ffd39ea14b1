#include "passes/access_facts.h"

#include <algorithm>
#include <set>
#include <string>
#include <utility>

#include "ir/rewrite.h"

namespace deuteron {

using namespace ir;

std::vector<Access> accesses_under(Op* op) {
  std::vector<Access> found;
  walk(op, [&](Op* inner) {
    if (is_access(inner->kind)) found.push_back({inner});
  });
  return found;
}

bool is_uniform_along(const Value* value, int dim) {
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
    } else if (next->def != nullptr && is_pointwise(next->def->kind)) {
      for (const Value* operand : next->def->operands) pending.emplace_back(operand, along);
    } else {
      return false;
    }
  }
  return true;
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

}  // namespace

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

}  // namespace deuteron
