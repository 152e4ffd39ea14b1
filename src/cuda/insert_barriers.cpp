#include <algorithm>
#include <set>

#include "cuda/lowering.h"
#include "passes/access_facts.h"
#include "passes/effects.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

using Pending = std::vector<Access>;  // The accesses that no barrier has followed yet.

class BarrierPass {
 public:
  BarrierPass(Kernel& kernel, const CudaSchedule& schedule)
      : kernel_(kernel),
        uses_(kernel),
        // Where a cluster splits a loop, only its first block has effects.
        cluster_(schedule.splits_loop() ? 1 : schedule.cluster),
        has_other_blocks_(schedule.cluster > 1) {
    for (Op* atomic : ops_of_kind(kernel.root, OpKind::Atomic))
      updated_.insert(Access{atomic}.tensor()->storage);
  }

  void visit(Region& region, Pending& pending) {
    rebuild(kernel_, region, [&](Op* op, Builder& builder) {
      if (is_access(op->kind)) return order(builder, {op}, pending);
      if (op->kind == OpKind::Assembly && has_effect(op) && cluster_ > 1) {
        throw Unfit{"each block of a cluster would run the assembly", op->loc};
      }
      if (synchronizes(op) && cluster_ == 1) {
        pending.clear();
      } else {
        visit_regions(op, pending);
      }
      builder.append(op);
    });
  }

 private:
  /// Atomics of one kind may run in any order, as long as nobody sees what they give.
  bool commute(Access a, Access b) const {
    if (!a.is_atomic() || !b.is_atomic()) return !a.writes() && !b.writes();
    const auto& update = a.op->get<std::string>("update");
    return update == b.op->get<std::string>("update") && update != "xchg" && update != "cas" &&
           uses_.of(a.op->result()).empty() && uses_.of(b.op->result()).empty();
  }

  void sync(Builder& builder, Pending& pending) const {
    if (cluster_ > 1) throw Unfit{"the blocks of a cluster would race in memory", builder.loc};
    builder.op(OpKind::Sync, {});
    pending.clear();
  }

  /// Appends the access. One thread's release or acquire acts for the block if a barrier joins
  /// them.
  void order(Builder& builder, Access access, Pending& pending) const {
    Op* op = access.op;
    const bool is_fence = access.is_atomic() && op->get<std::string>("order") != "relaxed";
    const bool races = std::ranges::any_of(pending, [&](Access earlier) {
      return access.tensor()->storage == earlier.tensor()->storage && !commute(access, earlier) &&
             (repeated_.contains(earlier.op) || !lie_apart(access, earlier));
    });
    if (races || is_fence) sync(builder, pending);
    builder.append(op);
    pending.push_back(access);
    if (is_fence) sync(builder, pending);

    if (access.is_store() || !updated_.contains(access.tensor()->storage)) return;
    if (!access.is_atomic()) op->attrs["racy"] = int64_t{1};
    if (uses_.of(op->result()).empty()) return;
    if (has_other_blocks_)
      throw Unfit{"the blocks of a cluster could read different values", op->loc};
    if (has_copies(op->result())) op->attrs["shares"] = int64_t{1};
  }

  void visit_regions(Op* op, Pending& pending) {
    const Pending before = pending;
    for (Region& region : op->regions) {
      Pending inside = before;
      if (op->kind == OpKind::For) add_last_iteration(op, inside);
      visit(region, inside);
      if (op->has("endless")) add_last_iteration(op, inside);
      for (const Access access : inside) {
        if (std::ranges::count(pending, access.op, &Access::op) == 0) pending.push_back(access);
      }
    }
  }

  /// A store that moves with its loop cannot race with itself, if nothing else there shares its
  /// memory.
  void add_last_iteration(Op* loop, Pending& pending) {
    const std::vector<Access> accesses = accesses_under(loop);
    const auto storage = [](Access access) { return access.tensor()->storage; };
    for (const Access access : accesses) {
      const bool alone = std::ranges::count(accesses, storage(access), storage) == 1;
      repeated_.insert(access.op);
      if (!alone || !moves_with(access, loop)) pending.push_back(access);
    }
  }

  Kernel& kernel_;
  Uses uses_;
  int cluster_;
  bool has_other_blocks_;
  std::set<int> updated_;         // The storages of atomics.
  std::set<const Op*> repeated_;  // In loops, where an index may have had another value before.
};

}  // namespace

void insert_barriers(Kernel& kernel, Lowering& lowering) {
  Pending pending;
  BarrierPass(kernel, lowering.schedule).visit(kernel.body(), pending);
}

}  // namespace deuteron::cuda
