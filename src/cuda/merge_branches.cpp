#include "cuda/merge_branches.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "ir/rewrite.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

bool works_by_lane(Op* op) {
  bool holds = true;
  walk(op, [&](const Op* inner) {
    holds &= inner->kind < OpKind::Reshape || inner->kind == OpKind::If ||
             inner->kind == OpKind::FromShared || inner->kind == OpKind::Load;
  });
  return holds;
}

/// Whether an op only hands a tile on to a dot, and so can wait until the stretch is over.
bool hands_on(const Op* op) {
  return op->has("alternates") || (op->kind == OpKind::Broadcast && is_half(op->result()->dtype()));
}

/// Runs both arms of a branch that touches no memory, and selects its results.
bool make_selects(Builder& builder, const Op* op, ValueMap& map) {
  const auto is_arithmetic = [](const Region& arm) {
    return std::ranges::all_of(arm.ops,
                               [](const Op* inner) { return inner->kind < OpKind::Reshape; });
  };
  if (op->kind != OpKind::If || !std::ranges::all_of(op->regions, is_arithmetic)) return false;
  for (const Region& arm : op->regions) {
    for (const Op* inner : arm.ops) clone(builder, inner, map);
  }
  for (size_t i = 0; i < op->results.size(); ++i) {
    const std::vector<Value*> operands{op->operands[0], op->regions[0].yields[i],
                                       op->regions[1].yields[i]};
    map.set(op->results[i], builder.pointwise(OpKind::Select, map(operands)));
  }
  return true;
}

class Stretch {
 public:
  /// Takes the next op, unless it ends the stretch.
  bool add(Op* op) {
    if (!works_by_lane(op) && !hands_on(op)) return false;
    Part part = hands_on(op)                                           ? After
                : op->results.size() == 1 && op->result()->is_scalar() ? Before
                                                                       : Inside;
    for_each_use(op, [&](Value*& use) {
      if (const auto maker = parts_.find(use->def); maker != parts_.end())
        part = std::max(part, maker->second);
    });
    parts_[op] = part;
    ops_.push_back(op);
    return true;
  }

  /// Appends the ops, and sets stand-ins for those of their results that are `needed`.
  void build(Builder& builder, std::set<const Value*> needed, ValueMap& merged) const {
    if (std::ranges::none_of(in(Inside), [&](const Op* op) { return idle_side(op) >= 0; })) {
      for (Op* op : ops_) builder.append(op);
      return;
    }
    for (Op* op : in(Before)) builder.append(op);
    for (Op* op : in(After)) for_each_use(op, [&](Value*& use) { needed.insert(use); });
    std::vector<Value*> results;
    Value* is_idle = nullptr;
    for (const Op* op : in(Inside)) {
      std::ranges::copy_if(op->results, std::back_inserter(results),
                           [&](const Value* result) { return needed.contains(result); });
      if (idle_side(op) < 0) continue;
      Value* test = op->operands[0];
      if (idle_side(op) == 1) test = builder.pointwise(OpKind::Not, {test});
      is_idle = is_idle != nullptr ? builder.pointwise(OpKind::And, {is_idle, test}) : test;
    }
    Op* branch = builder.begin_if(is_idle);
    for (const int side : {0, 1})
      branch->regions[side].yields =
          copy(builder.inside(branch->regions[side]), side == 0)(results);
    builder.finish_if(branch);
    merged.set(results, branch->results);
    for (Op* op : in(After)) builder.append(op);
  }

 private:
  enum Part { Before, Inside, After };

  std::vector<Op*> in(Part part) const {
    std::vector<Op*> found = ops_;
    std::erase_if(found, [&](const Op* op) { return parts_.at(op) != part; });
    return found;
  }

  /// The empty region of a branch whose condition is known before the stretch, or -1.
  int idle_side(const Op* op) const {
    if (op->kind != OpKind::If) return -1;
    const auto maker = parts_.find(op->operands[0]->def);
    if (maker != parts_.end() && maker->second != Before) return -1;
    return op->regions[0].ops.empty() ? 0 : op->regions[1].ops.empty() ? 1 : -1;
  }

  /// Adds 0 to their results. Otherwise the compiler would compute what the two versions have in
  /// common before the branch, and hold all of that.
  void disguise_dots(Builder& builder, ValueMap& map) const {
    for (Op* op : in(Inside)) {
      for_each_use(op, [&](Value*& use) {
        if (!use->is(OpKind::WgmmaWait) || use->dtype() != DType::F32 || map.contains(use)) return;
        Value* zero = builder.kernel().constant(DType::F32, 0.0);
        map.set(use, builder.pointwise(OpKind::Add, {use, zero}));
      });
    }
  }

  ValueMap copy(Builder builder, bool is_idle) const {
    ValueMap map;
    if (!is_idle) disguise_dots(builder, map);
    for (const Op* op : in(Inside)) {
      const int side = is_idle ? idle_side(op) : op->has("guard") ? 1 : -1;
      if (side < 0) {
        if (!make_selects(builder, op, map)) clone(builder, op, map);
        continue;
      }
      for (const Op* inner : op->regions[side].ops) clone(builder, inner, map);
      map.set(op->results, map(op->regions[side].yields));
    }
    return map;
  }

  std::vector<Op*> ops_;
  std::map<const Op*, Part> parts_;
};

}  // namespace

void merge_branches(Kernel& kernel, Region& region) {
  const std::vector<Op*> ops = std::exchange(region.ops, {});
  ValueMap merged;
  Builder builder(kernel, region.ops);
  for (size_t next = 0; next < ops.size(); ++next) {
    Stretch stretch;
    builder.loc = ops[next]->loc;
    for (; next < ops.size(); ++next) {
      replace_uses(ops[next], merged);
      if (!stretch.add(ops[next])) break;
    }
    std::set<const Value*> needed(region.yields.begin(), region.yields.end());
    for (Op* op : std::span(ops).subspan(next))
      for_each_use(op, [&](Value*& use) { needed.insert(use); });
    stretch.build(builder, std::move(needed), merged);
    if (next < ops.size()) builder.append(ops[next]);
  }
  for (Op* op : region.ops) replace_uses(op, merged);
  region.yields = merged(region.yields);
}

}  // namespace deuteron::cuda
