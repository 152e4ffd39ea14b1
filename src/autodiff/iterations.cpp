#include "autodiff/iterations.h"

#include <algorithm>

#include "passes/effects.h"
#include "passes/integer_facts.h"

namespace deuteron::autodiff {

using namespace ir;

Iterations::Iterations(const Kernel& kernel)
    : uses_(kernel), written_(storages_written(kernel.root)) {
  walk(kernel.root, [&](const Op* op) { places_.emplace(op, places_.size()); });
}

bool Iterations::varies_with(const Value* value, const Range& range) const {
  const auto [entry, is_new] = varying_.try_emplace(range.position);
  if (is_new) {
    const Op* loop = range.position->owner;
    const Region& body = loop->regions[0];
    entry->second = {range.position, range.stop};
    if (loop->kind == OpKind::For) entry->second.insert(body.args.begin(), body.args.end());
    spread(body, range, entry->second);
  }
  return entry->second.contains(value);
}

void Iterations::spread(const Region& region, const Range& range, Values& varying) const {
  const auto varies = [&](const Value* value) { return varying.contains(value); };
  for (Op* op : region.ops) {
    bool depends = false;
    for_each_use(op, [&](Value*& use) { depends |= varies(use); });
    walk(op, [&](Op* inner) {
      depends |= acts_on_the_world(inner) || (reads_masks(inner) && has_axis(inner, range.axis)) ||
                 (is_access(inner->kind) && written_.contains(Access{inner}.tensor()->storage));
    });
    if (!depends) continue;
    varying.insert(op->results.begin(), op->results.end());
    for (const Region& inner : op->regions) {
      const bool keeps_range =
          op->kind == OpKind::For && !varies(op->operands[0]) && !varies(op->operands[1]);
      varying.insert(inner.args.begin() + (keeps_range ? 2 : 0), inner.args.end());
      spread(inner, range, varying);
    }
  }
}

bool runs_once(const Range& range) {
  return known_length(range).high <= std::max<int64_t>(range.stride(), 1);
}

}  // namespace deuteron::autodiff
