#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "ir/rewrite.h"
#include "passes/effects.h"
#include "passes/simplify.h"

namespace deuteron {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Value;

/// Marks from the effects backwards, so that a carry that only feeds itself stays unmarked.
class Liveness {
 public:
  explicit Liveness(Op* root) {
    mark_effects(root);
    while (!pending_.empty()) {
      const Value* value = pending_.back();
      pending_.pop_back();
      mark_sources(value);
    }
  }

  bool contains(const void* op_or_value) const { return live_.contains(op_or_value); }

 private:
  bool mark_effects(const Op* op) {
    bool found = has_effect(op);
    if (op->kind == OpKind::For || op->kind == OpKind::If) note_places(op);
    for (const ir::Region& region : op->regions) {
      for (const Op* inner : region.ops) found |= mark_effects(inner);
    }
    if (found) mark(op);
    return found;
  }

  void note_places(const Op* op) {
    for (size_t i = 0; i < op->results.size(); ++i) {
      places_[op->results[i]] = i;
      if (op->kind == OpKind::For) places_[op->regions[0].args[2 + i]] = i;
    }
  }

  void mark(const Value* value) {
    if (live_.insert(value).second) pending_.push_back(value);
  }

  void mark(const Op* op) {
    if (!live_.insert(op).second) return;
    const size_t needed = op->kind == OpKind::For ? 2 : op->operands.size();
    for (size_t i = 0; i < needed; ++i) mark(op->operands[i]);
    if (op->kind == OpKind::For || op->kind == OpKind::If) return;
    for (const ir::Region& region : op->regions) {
      for (const Value* yield : region.yields) mark(yield);
    }
  }

  void mark_sources(const Value* value) {
    const Op* op = value->def;
    if (op != nullptr) mark(op);
    const auto found = places_.find(value);
    if (found == places_.end()) return;
    const size_t place = found->second;
    if (op == nullptr) return mark(value->owner->results[place]);
    for (const ir::Region& region : op->regions) mark(region.yields[place]);
    if (op->kind == OpKind::For) mark(op->operands[2 + place]);
  }

  std::unordered_set<const void*> live_;
  std::unordered_map<const Value*, size_t> places_;  // Of carries, and of the results of branches.
  std::vector<const Value*> pending_;
};

void remove_result(Op* op, size_t place) {
  const auto erase = [&](std::vector<Value*>& values, int skipped) {
    values.erase(values.begin() + skipped + static_cast<int>(place));
  };
  erase(op->results, 0);
  for (ir::Region& region : op->regions) erase(region.yields, 0);
  if (op->kind != OpKind::For) return;
  erase(op->operands, 2);
  erase(op->regions[0].args, 2);
}

}  // namespace

void remove_dead_code(ir::Kernel& kernel) {
  const Liveness live(kernel.root);
  ir::walk(kernel.root, [&](Op* op) {
    for (ir::Region& region : op->regions) {
      std::erase_if(region.ops, [&](const Op* inner) { return !live.contains(inner); });
    }
    if (op->kind != OpKind::For && op->kind != OpKind::If) return;
    for (size_t place = op->results.size(); place-- > 0;) {
      if (!live.contains(op->results[place])) remove_result(op, place);
    }
  });
}

}  // namespace deuteron
