#include <algorithm>
#include <set>

#include "cuda/lowering.h"
#include "passes/effects.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

// For addresses, counters and what the code after the loop works on.
constexpr int64_t kSpareRegisters = 36;

/// Whether `op` is a loop of dots that needs no registers for tiles but those of its sums.
bool only_sums(Op* op) {
  if (op->kind != OpKind::For || ops_of_kind(op, OpKind::Wgmma).empty()) return false;
  return std::ranges::all_of(op->regions[0].ops, [](const Op* inner) {
    const auto is_free = [](const Value* value) { return value->is_scalar() || is_shared(value); };
    return inner->kind == OpKind::Wgmma ||
           (inner->regions.empty() && std::ranges::all_of(inner->results, is_free));
  });
}

class EarlyLoads {
 public:
  EarlyLoads(Kernel& kernel, const CudaSchedule& schedule)
      : written_(storages_written(kernel.root)),
        budget_(schedule.tile_registers() - kSpareRegisters) {}

  void visit(Region& region) const {
    for (Op* op : std::vector(region.ops)) {
      if (only_sums(op)) {
        hoist(region.ops, op);
      } else {
        for (Region& inner : op->regions) visit(inner);
      }
    }
  }

 private:
  /// Whether an op gives the same, and is as safe, wherever its operands are there.
  bool is_movable(Op* op) const {
    if (op->kind == OpKind::Load) {
      return op->result()->type.rank() <= 1 && !op->has("racy") &&
             !written_.contains(Access{op}.tensor()->storage);
    }
    return is_pointwise(op->kind) || op->kind == OpKind::Iota || op->kind == OpKind::Broadcast;
  }

  void hoist(std::vector<Op*>& ops, Op* loop) const {
    int64_t room = budget_;
    for (const Value* sum : loop->results) room -= registers_of(sum);
    const auto place = std::ranges::find(ops, loop);
    const auto end = std::find_if(
        place + 1, ops.end(), [](const Op* op) { return !op->regions.empty() || has_effect(op); });

    std::set<const Op*> late{loop};
    std::set<const Op*> moving;
    const auto is_late = [&](const Value* value) { return late.contains(value->def); };
    for (auto next = place + 1; next != end; ++next) {
      Op* op = *next;
      const bool is_load = op->kind == OpKind::Load;
      if (!is_movable(op) || std::ranges::any_of(op->operands, is_late) ||
          (is_load && registers_of(op->result()) > room)) {
        late.insert(op);
      } else if (is_load) {
        room -= registers_of(op->result());
        moving.insert(op);
      }
    }
    for (auto op = end; --op != place;) {
      if (!moving.contains(*op)) continue;
      for (const Value* operand : (*op)->operands) moving.insert(operand->def);
    }
    std::stable_partition(place, end, [&](const Op* op) { return moving.contains(op); });
  }

  std::set<int> written_;
  int64_t budget_;
};

}  // namespace

void load_early(Kernel& kernel, Lowering& lowering) {
  if (!lowering.schedule.wgmma || !lowering.schedule.overlap || has_fence(kernel.root)) return;
  EarlyLoads(kernel, lowering.schedule).visit(kernel.body());
}

}  // namespace deuteron::cuda
