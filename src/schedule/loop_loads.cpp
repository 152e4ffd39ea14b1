#include "schedule/loop_loads.h"

#include <algorithm>

#include "ir/rewrite.h"
#include "passes/effects.h"

namespace deuteron {

using namespace ir;

std::optional<std::vector<Op*>> steps_to(const std::vector<Value*>& values, Loop loop,
                                         const std::set<int>& written) {
  std::set<const Value*> needed(values.begin(), values.end());
  const auto is_needed = [&](const Value* value) { return needed.contains(value); };
  std::vector<Op*> steps;
  const std::vector<Op*>& ops = loop.body().ops;
  for (size_t i = ops.size(); i-- > 0;) {
    Op* op = ops[i];
    if (std::ranges::none_of(op->results, is_needed)) continue;
    const bool is_pure =
        op->kind == OpKind::Load
            ? !written.contains(Access{op}.tensor()->storage)
            : is_pointwise(op->kind) || op->kind == OpKind::Iota || op->kind == OpKind::Broadcast;
    if (!is_pure) return std::nullopt;
    needed.insert(op->operands.begin(), op->operands.end());
    steps.insert(steps.begin(), op);
  }
  const std::vector<Value*>& args = loop.body().args;
  if (std::any_of(args.begin() + 2, args.end(), is_needed)) return std::nullopt;
  return steps;
}

std::vector<Op*> steps_to(Op* load, Loop loop, const std::set<int>& written) {
  return steps_to(load->results, loop, written).value_or(std::vector<Op*>{});
}

Value* reach(Builder& builder, Value* from, Value* length, Value* end) {
  Value* left = builder.pointwise(OpKind::Sub, {end, from});
  return builder.pointwise(OpKind::Add, {from, builder.pointwise(OpKind::Min, {left, length})});
}

std::vector<Op*> predictable_loads(const Kernel& kernel, Op* loop) {
  if (Loop{loop}.is_endless() || ops_of_kind(loop, OpKind::For).size() > 1 ||
      has_fence(kernel.root)) {
    return {};
  }
  const std::set<int> written = storages_written(kernel.root);
  std::vector<Op*> loads;
  for (Op* op : Loop{loop}.body().ops) {
    if (op->kind != OpKind::Load || size_bytes(op->result()->dtype()) < 2) continue;
    if (std::ranges::count(steps_to(op, {loop}, written), OpKind::Load, &Op::kind) == 1 &&
        std::ranges::all_of(indices_of(op), [](Index i) { return i.base->is_scalar(); })) {
      loads.push_back(op);
    }
  }
  return loads;
}

}  // namespace deuteron
