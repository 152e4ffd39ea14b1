#include <algorithm>
#include <numeric>
#include <optional>
#include <set>

#include "cuda/lowering.h"
#include "passes/access_facts.h"
#include "passes/effects.h"
#include "passes/simplify.h"
#include "schedule/dot_chains.h"
#include "schedule/loop_loads.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

/// An operand that threads load and then write to shared memory as it is.
struct Copy {
  Op* to_shared;
  Op* load;
  Type target;             // The shared tile, with its dimensions in the load's order.
  std::vector<Op*> steps;  // The ops of the loop that lead to the load, which is the last.
};

class CopyPass {
 public:
  CopyPass(Kernel& kernel, Lowering& lowering)
      : kernel_(kernel),
        lowering_(lowering),
        uses_(kernel),
        written_(storages_written(kernel.root)) {}

  void run() {
    for (Op* op : ops_of_kind(kernel_.root, OpKind::ToShared)) {
      if (auto copy = match(op)) copies_.push_back(std::move(*copy));
    }
    // A slot stays taken while `wgmma` runs on into the next iteration.
    const int stages = copies_.empty() ? 0 : count_stages();
    if (stages < (lowering_.schedule.wgmma ? 3 : 2)) return;
    const int distance = std::max(stages - 2, 1);
    const auto first_ring = std::ssize(lowering_.rings);
    for (const Copy& copy : copies_) {
      lowering_.rings.push_back({.name = Access{copy.load}.tensor()->name,
                                 .tiles = {copy.target},
                                 .has_maps = false,
                                 .min_stages = stages});
    }
    rewrite(kernel_, [&](Op* op, Builder& builder, ValueMap& map) {
      bool is_replaced = false;
      for (int64_t i = 0; i < std::ssize(copies_); ++i) {
        const Copy& copy = copies_[i];
        if (op == uses_.parent(copy.load)) start(builder, copy, first_ring + i, distance);
        if (op != copy.to_shared) continue;
        map.set(op->result(), take(builder, copy, first_ring + i, distance));
        is_replaced = true;
      }
      return is_replaced;
    });
    remove_dead_code(kernel_);
  }

 private:
  std::optional<Copy> match(Op* to_shared) const {
    Op* loop = uses_.parent(to_shared);
    if (!to_shared->has("async") || loop->kind != OpKind::For ||
        std::ranges::count(lowering_.flat_loops, loop) > 0 ||
        !ops_of_kind(loop, OpKind::Break).empty() || has_fence(loop)) {
      return std::nullopt;
    }
    // `order_chain` moves takes and releases, and knows nothing of fills.
    if (lowering_.schedule.wgmma && is_long_chain(loop->regions[0])) return std::nullopt;
    Value* tile = to_shared->operands[0];
    Type target = to_shared->result()->type;
    while (tile->is(OpKind::Broadcast) && tile->def->operands[0]->type.rank() == target.rank()) {
      const Ints& dims = tile->def->get<Ints>("dims");
      for (Digit& digit : target.layout->slots)
        digit.dim = static_cast<int>(std::ranges::find(dims, digit.dim) - dims.begin());
      tile = tile->def->operands[0];
      target.axes = tile->type.axes;
    }
    if (!tile->is(OpKind::Load) || uses_.parent(tile->def) != loop || !fits({tile->def}, target))
      return std::nullopt;
    std::vector<Op*> steps = steps_to(tile->def, {loop}, written_);
    if (steps.empty()) return std::nullopt;
    return Copy{to_shared, tile->def, target, std::move(steps)};
  }

  /// Whether the load's vectors stay whole in shared memory, and are long enough for `cp.async`.
  static bool fits(Access load, const Type& target) {
    for (int dim = 0; dim < target.rank(); ++dim) {
      if (load.value()->type.layout->extent(dim) > target.layout->extent(dim)) return false;
    }
    return contiguous_dim(load) == target.layout->slots[0].dim &&
           access_width(load) * size_bytes(target.dtype) >= kLeastCopyBytes;
  }

  /// As many as fit beside the other shared tiles, if the producers' rings get as many.
  int count_stages() const {
    const CudaSchedule& schedule = lowering_.schedule;
    int64_t room = lowering_.target.smem_bytes / schedule.resident - kSharedBytesPerBlock;
    if (!ops_of_kind(kernel_.root, OpKind::TmaStore).empty())
      room -= int64_t{schedule.threads} / kWarpThreads * kStagingBytes;
    int64_t stage_bytes = 0;
    for (const Ring& ring : lowering_.rings) {
      stage_bytes += ring.in_loop ? ring.slot_bytes() : 0;
      room -= ring.in_loop ? 0 : ring.slot_bytes();
    }
    walk(kernel_.root, [&](const Op* op) {
      if (std::ranges::count(copies_, op, &Copy::to_shared) > 0) {
        stage_bytes += shared_bytes(op->result()->type);
      } else if (op->kind == OpKind::ToShared) {
        room -= shared_bytes(op->result()->type);
      } else if (op->kind == OpKind::Handover) {
        room -= slot_count(op->result()) * schedule.threads * exchange_bytes(op->result()->dtype());
      }
    });
    return static_cast<int>(std::min<int64_t>(room / stage_bytes, schedule.max_stages));
  }

  /// Copies the tile of the iteration from `position` to `stop`.
  void fill(Builder builder, const Copy& copy, int64_t ring, Value* position, Value* stop) const {
    const Range range = Loop{uses_.parent(copy.load)}.range();
    ValueMap map;
    map.set({range.position, range.stop}, {position, stop});
    for (const Op* op : copy.steps) clone(builder, op, map);
    Value* tile = map(copy.load->result());
    tile->def->attrs["copied"] = int64_t{1};
    builder.value(OpKind::RingFill, {tile}, copy.target, {{"ring", ring}, {"effect", int64_t{1}}});
  }

  void start(Builder& builder, const Copy& copy, int64_t ring, int distance) const {
    const Range range = Loop{uses_.parent(copy.load)}.range();
    Value* end = reach(builder, range.begin, kernel_.index(distance * range.stride()), range.end);
    const Loop first = builder.loop({range.begin, end, nullptr, range.stride()});
    first.range().position->name = range.position->name;
    fill(builder.inside(first.body()), copy, ring, first.range().position, first.range().stop);
  }

  Value* take(Builder& builder, const Copy& copy, int64_t ring, int distance) const {
    const Range range = Loop{uses_.parent(copy.load)}.range();
    Value* ahead =
        reach(builder, range.position, kernel_.index(distance * range.stride()), range.end);
    ahead->name = range.position->name + "_ahead";
    Op* branch = builder.begin_if(builder.pointwise(OpKind::Lt, {ahead, range.end}));
    Builder inside = builder.inside(branch->regions[0]);
    fill(inside, copy, ring, ahead, reach(inside, ahead, kernel_.index(range.stride()), range.end));
    Value* tile = builder.value(OpKind::RingTake, {}, copy.to_shared->result()->type,
                                {{"ring", ring}, {"effect", int64_t{1}}});
    tile->name = lowering_.rings[ring].name + "_tile";
    return tile;
  }

  Kernel& kernel_;
  Lowering& lowering_;
  Uses uses_;
  std::set<int> written_;
  std::vector<Copy> copies_;
};

}  // namespace

void copy_ahead(Kernel& kernel, Lowering& lowering) {
  if (lowering.schedule.overlap) CopyPass(kernel, lowering).run();
}

}  // namespace deuteron::cuda
