#include "autodiff/draft.h"

#include <algorithm>

namespace deuteron::autodiff {

using namespace ir;

Draft::Draft(const BoundKernel& original) : bound(original.clone()), forward(bound.kernel.root) {
  std::vector<Op*> ops;
  Builder builder(kernel(), ops);
  ValueMap map;
  root = kernel().root = clone(builder, forward, map);
  walk(forward, [&](Op* op) {
    if (!op->regions.empty()) twins[op] = op;
    for (Value* result : op->results) notes[result].twin = result;
    for (const Region& region : op->regions) {
      for (Value* arg : region.args) notes[arg].twin = arg;
    }
  });
  std::vector<Op*> originals;
  walk(forward, [&](Op* op) { originals.push_back(op); });
  size_t place = 0;
  walk(root, [&](const Op* op) { inherit(op, originals[place++]); });
}

const Note& Draft::note(const Value* value) const {
  static const Note none;
  const auto found = notes.find(value);
  return found == notes.end() ? none : found->second;
}

void Draft::inherit(const Op* copy, const Op* original) {
  if (twins.contains(original)) twins[copy] = twins.at(original);
  const auto pass_on = [&](const std::vector<Value*>& to, const std::vector<Value*>& from) {
    for (size_t i = 0; i < from.size(); ++i) notes[to[i]] = Note(note(from[i]));
  };
  pass_on(copy->results, original->results);
  for (size_t i = 0; i < original->regions.size(); ++i) {
    pass_on(copy->regions[i].args, original->regions[i].args);
  }
}

Region& region_holding(Op* parent, const Op* op) {
  const bool is_second =
      parent->regions.size() > 1 && std::ranges::count(parent->regions[1].ops, op) > 0;
  return parent->regions[is_second ? 1 : 0];
}

Value* filled(Builder& builder, const Type& type, double number) {
  return builder.splat(builder.kernel().constant(type.dtype, number), type.axes);
}

}  // namespace deuteron::autodiff
