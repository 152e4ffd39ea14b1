#include <algorithm>

#include "cuda/lowering.h"
#include "passes/access_facts.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

using Pending = std::vector<Access>;  // The accesses that no barrier has followed yet.

class BarrierPass {
 public:
  BarrierPass(Kernel& kernel, int cluster) : kernel_(kernel), cluster_(cluster) {}

  void visit(Region& region, Pending& pending) {
    for (Op* op : std::exchange(region.ops, {})) {
      Builder builder(kernel_, region.ops, op->loc);
      if (op->kind == OpKind::Load || op->kind == OpKind::Store) {
        order(builder, {op}, pending);
      } else if (synchronizes(op) && cluster_ == 1) {
        pending.clear();
      } else {
        visit_regions(op, pending);
      }
      builder.append(op);
    }
  }

 private:
  void order(Builder& builder, Access access, Pending& pending) const {
    const bool races = std::ranges::any_of(pending, [&](Access earlier) {
      return (access.is_store() || earlier.is_store()) &&
             access.tensor()->storage == earlier.tensor()->storage;
    });
    if (races) {
      if (cluster_ > 1) throw Unfit{"the blocks of a cluster would race in memory", access.op->loc};
      builder.op(OpKind::Sync, {});
      pending.clear();
    }
    pending.push_back(access);
  }

  void visit_regions(Op* op, Pending& pending) {
    const Pending before = pending;
    for (Region& region : op->regions) {
      Pending inside = before;
      if (op->kind == OpKind::For) add_last_iteration(op, inside);
      visit(region, inside);
      for (const Access access : inside) {
        if (std::ranges::count(pending, access.op, &Access::op) == 0) pending.push_back(access);
      }
    }
  }

  /// A store that moves with its loop cannot race with itself, if nothing else there shares its
  /// memory.
  static void add_last_iteration(Op* loop, Pending& pending) {
    const std::vector<Access> accesses = accesses_under(loop);
    const auto storage = [](Access access) { return access.tensor()->storage; };
    for (const Access access : accesses) {
      const bool alone = std::ranges::count(accesses, storage(access), storage) == 1;
      if (!alone || !moves_with(access, loop)) pending.push_back(access);
    }
  }

  Kernel& kernel_;
  int cluster_;
};

}  // namespace

void insert_barriers(Kernel& kernel, Lowering& lowering) {
  Pending pending;
  BarrierPass(kernel, lowering.schedule.cluster).visit(kernel.body(), pending);
}

}  // namespace deuteron::cuda
