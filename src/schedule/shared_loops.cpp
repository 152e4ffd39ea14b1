#include "schedule/shared_loops.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "ir/rewrite.h"
#include "passes/access_facts.h"
#include "passes/carries.h"
#include "passes/effects.h"

namespace deuteron {

using namespace ir;

namespace {

bool has_dots(Op* op) { return !ops_of_kind(op, OpKind::Dot).empty(); }

bool loads_from(Op* op, const std::set<int>& storages) {
  return std::ranges::any_of(ops_of_kind(op, OpKind::Load), [&](Op* load) {
    return storages.contains(Access{load}.tensor()->storage);
  });
}

/// The loop that ends a region and does all its work, if there is one. What comes before it is
/// cheap enough to repeat for each iteration.
Op* only_loop(const Region& region) {
  if (region.ops.empty()) return nullptr;
  Op* last = region.ops.back();
  const bool is_cheap = std::none_of(region.ops.begin(), region.ops.end() - 1, [](Op* op) {
    const bool has_tiles =
        std::ranges::any_of(op->results, [](const Value* x) { return x->type.rank() > 1; });
    return contains_effect(op) || has_dots(op) ||
           (has_tiles && (!op->regions.empty() || op->kind == OpKind::Load));
  });
  return is_cheap && last->kind == OpKind::For && last->results.empty() ? last : nullptr;
}

/// Whether each memory that the kernel writes has one store, which moves with the loop, or is only
/// added to.
bool is_independent(const Kernel& kernel, Op* loop) {
  const Uses uses(kernel);
  const auto is_sum = [&](Access access) { return only_adds(access, uses); };
  bool holds = true;
  walk(loop, [&](Op* op) {
    if (!has_effect(op) || !holds) return;
    holds = is_access(op->kind);
    if (!holds) return;
    const std::vector<Access> others = others_to_its_memory(kernel, uses, {op});
    holds = op->kind == OpKind::Store ? moves_with({op}, loop) && others.empty()
                                      : is_sum({op}) && std::ranges::all_of(others, is_sum);
  });
  return holds;
}

}  // namespace

std::vector<Op*> independent_loops(const Kernel& kernel) {
  std::vector<Op*> loops;
  std::unordered_set<const Value*> varying;  // With the positions of `loops`.
  const auto varies = [&](const Value* value) { return varying.contains(value); };
  for (Op* loop = only_loop(kernel.body()); loop != nullptr; loop = only_loop(loop->regions[0])) {
    if (std::ranges::any_of(loop->operands, varies) || !is_independent(kernel, loop)) break;
    loops.push_back(loop);
    varying.insert(loop->regions[0].args.begin(), loop->regions[0].args.end());
    // The bounds are found even for a group in which this loop never runs, so they must not load.
    for (Op* op : loop->regions[0].ops) {
      if (!ops_of_kind(op, OpKind::Load).empty())
        varying.insert(op->results.begin(), op->results.end());
    }
    add_dependents(loop->regions[0], varying);
  }
  return loops;
}

Op* splittable_loop(const Kernel& kernel) {
  const std::vector<Op*>& ops = kernel.body().ops;
  const auto loop = std::ranges::find_if(ops, has_dots);
  if (loop == ops.end() || (*loop)->kind != OpKind::For ||
      std::any_of(ops.begin(), loop, contains_effect) ||
      std::any_of(loop + 1, ops.end(), has_dots) || !combinable_carries({*loop})) {
    return nullptr;
  }
  // The first block would write what the others may still read.
  const std::set<int> written = storages_written(kernel.root);
  const auto reads_written = [&](Op* op) { return loads_from(op, written); };
  return std::any_of(ops.begin(), loop + 1, reads_written) ? nullptr : *loop;
}

bool may_spin(const Kernel& kernel) {
  return contains(kernel.root, [](Op* op) {
    return op->kind == OpKind::For && Loop{op}.is_endless() && contains(op, acts_on_the_world);
  });
}

}  // namespace deuteron
