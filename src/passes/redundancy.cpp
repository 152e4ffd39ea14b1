#include "passes/redundancy.h"

#include <algorithm>
#include <map>
#include <unordered_set>
#include <utility>

#include "ir/rewrite.h"
#include "passes/effects.h"
#include "passes/fold.h"
#include "passes/integer_facts.h"

namespace deuteron {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Value;

/// Whether its results follow from its operands, its masks and, for a load, memory.
bool is_movable(const Op* op) {
  return op->regions.empty() && !ir::is_lowered(op->kind) && !has_effect(op);
}

int storage_of(Op* load) { return ir::Access{load}.tensor()->storage; }

class Merger {
 public:
  bool merge(Op* op) {
    std::vector<std::pair<const ir::Axis*, const Op*>> outer_loops;
    if (op->kind == OpKind::For || op->kind == OpKind::Parallel) {
      for (const ir::Range& range : ir::ranges(op)) {
        outer_loops.emplace_back(range.axis, std::exchange(loops_[range.axis], op));
      }
    }
    for (ir::Region& region : op->regions) merge(region);
    for (const auto& [axis, loop] : outer_loops) loops_[axis] = loop;
    return changed_;
  }

 private:
  /// The kind, the operands, and what the op depends on unseen. Equal ops have equal keys.
  using Key = std::pair<OpKind, std::vector<const void*>>;
  using Available = std::multimap<Key, Op*>;

  Key key_of(Op* op) {
    std::vector<const void*> inputs(op->operands.begin(), op->operands.end());
    if (is_commutative(op->kind)) std::sort(inputs.begin(), inputs.end());
    for (const ir::Axis* axis : axes_of(op)) {
      inputs.push_back(axis);
      if (reads_masks(op)) inputs.push_back(loops_[axis]);
    }
    if (op->kind == OpKind::BlockSize) inputs.push_back(op->get<std::vector<ir::Axis*>>("axis")[0]);
    if (op->kind == OpKind::Load) {
      inputs.insert(inputs.end(),
                    {ir::Access{op}.tensor(), last_writers_[storage_of(op)], last_fence_});
    }
    return {op->kind, std::move(inputs)};
  }

  Op* find_equal(const Key& key, const Op* op) const {
    const auto same_type = [](const Value* a, const Value* b) { return a->type == b->type; };
    for (auto [entry, end] = available_.equal_range(key); entry != end; ++entry) {
      Op* other = entry->second;
      if (other->attrs == op->attrs && std::ranges::equal(op->results, other->results, same_type)) {
        return other;
      }
    }
    return nullptr;
  }

  /// A loop's stores come before its loads too, in the next iteration.
  void merge_unmovable(Op* op) {
    const std::set<int> written = storages_written(op);
    const bool is_fence = has_fence(op);
    const auto mark = [&](const void* place) {
      for (const int storage : written) last_writers_[storage] = place;
      if (is_fence) last_fence_ = place;
    };
    mark(&op->regions);
    merge(op);
    mark(&op->results);
  }

  void merge(ir::Region& region) {
    std::vector<Available::iterator> added;
    for (Op* op : std::exchange(region.ops, {})) {
      op->operands = map_(std::move(op->operands));
      if (!is_movable(op)) {
        merge_unmovable(op);
      } else if (Key key = key_of(op); const Op* equal = find_equal(key, op)) {
        map_.set(op->results, equal->results);
        changed_ = true;
        continue;
      } else {
        added.push_back(available_.emplace(std::move(key), op));
      }
      region.ops.push_back(op);
    }
    region.yields = map_(std::move(region.yields));
    for (const auto entry : added) available_.erase(entry);
  }

  Available available_;
  ir::ValueMap map_;
  std::map<const ir::Axis*, const Op*> loops_;  // The innermost over each axis.
  std::map<int, const void*> last_writers_;     // By storage: marks the start or the end of an op.
  const void* last_fence_ = nullptr;
  bool changed_ = false;
};

bool hoist_from(ir::Loop loop, ir::Builder& before) {
  const ir::Range range = loop.range();
  const std::set<int> written = storages_written(loop.op);
  const bool may_load_early =
      !loop.is_endless() && known_length(range).low > 0 && !has_fence(loop.op);
  std::unordered_set<const Value*> varying(loop.body().args.begin(), loop.body().args.end());
  const auto is_invariant = [&](Op* op) {
    if (!is_movable(op) || has_axis(op, range.axis)) return false;
    const auto varies = [&](const Value* value) { return varying.contains(value); };
    if (std::any_of(op->operands.begin(), op->operands.end(), varies)) return false;
    if (op->kind == OpKind::Assembly) return may_load_early;  // Pure or not, it may fault.
    return op->kind != OpKind::Load || (may_load_early && !written.contains(storage_of(op)));
  };
  const size_t op_count = loop.body().ops.size();
  for (Op* op : std::exchange(loop.body().ops, {})) {
    if (is_invariant(op)) {
      before.append(op);
    } else {
      loop.body().ops.push_back(op);
      varying.insert(op->results.begin(), op->results.end());
    }
  }
  return loop.body().ops.size() != op_count;
}

}  // namespace

bool merge_equal_ops(ir::Kernel& kernel) { return Merger().merge(kernel.root); }

bool hoist_invariants(ir::Kernel& kernel) {
  bool changed = false;
  ir::rewrite(kernel, [&](Op* op, ir::Builder& builder, ir::ValueMap&) {
    if (op->kind == OpKind::For) changed |= hoist_from({op}, builder);
    return false;
  });
  return changed;
}

}  // namespace deuteron
