#include "cpu/storage.h"

#include <algorithm>

#include "passes/effects.h"

namespace deuteron::cpu {

using namespace ir;

namespace {

/// About what a store to scratch and a load back cost.
constexpr int kMostRepeatedCycles = 3;

/// A nest is collected by recursion, so a longer chain is cut at a buffer.
constexpr int kMostFusedDepth = 256;

bool adds_dimensions(const Op* op) {
  return op->kind == OpKind::Broadcast && op->result()->type.rank() > op->operands[0]->type.rank();
}

bool needs_buffer(const Op* user, const Value* operand) {
  if (user->kind == OpKind::Dot) return user->operands[0] == operand;
  if (user->kind == OpKind::Extract) return user->operands.back() == operand;
  return user->kind == OpKind::Reshape || is_combination(user->kind) ||
         user->kind == OpKind::Sort || user->kind == OpKind::Print;
}

}  // namespace

bool is_lanewise(const Op* op) {
  return is_pointwise(op->kind) || op->kind == OpKind::Iota || op->kind == OpKind::Broadcast ||
         op->kind == OpKind::Load || op->kind == OpKind::Extract;
}

int cycles_of(const Op* op) {
  // clang-format off
  switch (op->kind) {
    case OpKind::Iota: case OpKind::Broadcast: return 0;
    case OpKind::Div: case OpKind::Sqrt: case OpKind::Rsqrt: return 6;
    case OpKind::Exp: case OpKind::Exp2: case OpKind::Expm1: return 12;
    case OpKind::Log: case OpKind::Log2: case OpKind::Log1p: return 20;
    case OpKind::Tanh: case OpKind::Erf: case OpKind::FloorDiv: case OpKind::Mod: return 24;
    case OpKind::Extract: return 4;
    default: return is_library_function(op->kind) ? 200 : 1;
  }
  // clang-format on
}

StoragePlan::StoragePlan(const Kernel& kernel) : uses_(kernel) {
  const std::set<int> written = storages_written(kernel.root);
  std::vector<Op*> lanewise;
  std::unordered_map<const Value*, int> cycles;  // If all that can be fused into the value is.
  walk(kernel.root, [&](Op* op) {
    if (!is_lanewise(op) || op->result()->is_scalar()) return;
    lanewise.push_back(op);
    int total = cycles_of(op);
    for (const Value* operand : op->operands) total += cycles[operand];
    cycles[op->result()] = adds_dimensions(op) ? 0 : std::min(total, kMostRepeatedCycles + 1);
  });

  std::reverse(lanewise.begin(), lanewise.end());
  for (Op* op : lanewise) {
    Demand demand = demand_for(op);
    const bool may_change =
        op->kind == OpKind::Load && written.contains(Access{op}.tensor()->storage);
    const bool wasteful =
        (demand.repeated || demand.nests.size() > 1) && cycles[op->result()] > kMostRepeatedCycles;
    if (!may_change && !wasteful && !demand.needs_buffer) fused_[op->result()] = std::move(demand);
  }
}

StoragePlan::Demand StoragePlan::demand_for(const Op* op) const {
  Demand demand;
  for (const Op* user : uses_.of(op->result())) {
    demand.repeated |= loop_separates(op, user) || adds_dimensions(user);
    demand.needs_buffer |= needs_buffer(user, op->result());
    if (is_lanewise(user) && is_fused(user->result())) {
      const Demand& further = fused_.at(user->result());
      demand.nests.insert(further.nests.begin(), further.nests.end());
      demand.repeated |= further.repeated;
      demand.depth = std::max(demand.depth, further.depth + 1);
    } else {
      demand.nests.insert(user);
    }
  }
  demand.needs_buffer |= demand.depth >= kMostFusedDepth;
  return demand;
}

bool StoragePlan::loop_separates(const Op* def, const Op* user) const {
  for (const Op* outer = uses_.parent(user); outer != nullptr; outer = uses_.parent(outer)) {
    if (outer->kind == OpKind::For) return !uses_.is_inside(def, outer);
  }
  return false;
}

size_t StoragePlan::evaluations(const Value* value) const {
  return is_fused(value) ? fused_.at(value).nests.size() : 1;
}

bool StoragePlan::updates_in_place(Loop loop, size_t carry) const {
  if (loop.is_endless()) return false;  // It may leave after the next value is computed.
  // The carried value must reach the next one lane for lane, and be read on no other path.
  const Value* next = loop.next(carry);
  if (std::count(loop.body().yields.begin(), loop.body().yields.end(), next) > 1) return false;
  for (const Value* value = loop.carried(carry); uses_.of(value).size() == 1;) {
    const Op* user = uses_.of(value)[0];
    const bool accumulates = user->kind == OpKind::Dot && user->operands[2] == value;
    if (uses_.parent(user) != loop.op || !(accumulates || is_pointwise(user->kind))) return false;
    value = user->result();
    if (value == next) return !is_fused(next) || uses_.of(next).size() == 1;
  }
  return false;
}

}  // namespace deuteron::cpu
