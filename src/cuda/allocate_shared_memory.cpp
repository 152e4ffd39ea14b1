#include <algorithm>
#include <map>

#include "cuda/lowering.h"
#include "support/math.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

class Allocator {
 public:
  Allocator(Kernel& kernel, Lowering& lowering)
      : kernel_(kernel), lowering_(lowering), uses_(kernel) {}

  void run() {
    number(kernel_.root);
    place_tiles();
    place_scratch();
    if (lowering_.fetch_rows > 0) {
      lowering_.fetch_offset =
          claim(lowering_.fetch_rows * lowering_.schedule.threads * kVectorBytes, kPanelRowBytes);
    }
    const int64_t tiles_end = end_;
    const int sharers = lowering_.rings.empty() ? 1 : lowering_.schedule.resident;
    const int64_t room =
        (lowering_.target.smem_bytes + kSharedBytesPerBlock) / sharers - kSharedBytesPerBlock;
    const auto fits = [&](int stages, int outer_stages, int buffers) {
      end_ = tiles_end;
      place_rest(stages, outer_stages, buffers);
      lowering_.program.smem_bytes = end_;
      return end_ <= room;
    };
    // A second slot lets a persistent block fetch for its next item, and a second staging buffer
    // lets a warp go on while TMA reads. Both are worth more than a fifth stage.
    const bool adds_in_panels = std::ranges::any_of(ops_of_kind(kernel_.root, OpKind::TmaStore),
                                                    [](const Op* op) { return op->has("adds"); });
    const int most = lowering_.schedule.max_stages;
    for (int stages = most; stages > 0; --stages) {
      if (fits(stages, 2, 2)) return;
      if (stages > 2 && adds_in_panels) {
        if (stages <= 4 && fits(stages, 1, 2)) return;
        continue;
      }
      if (stages <= 4 && (fits(stages, 2, 1) || fits(stages, 1, 2) || fits(stages, 1, 1))) return;
    }
    throw Unfit{fmt("it needs {} bytes of shared memory, and {} are there", end_, room)};
  }

 private:
  struct Span {
    int first;
    int last;
  };

  void number(const Op* op) {
    const int first = next_number_++;
    for (const Region& region : op->regions) {
      for (const Op* inner : region.ops) number(inner);
    }
    spans_[op] = {first, next_number_ - 1};
  }

  /// A use in a loop keeps a tile from outside alive through the whole loop.
  int last_use(const Value* tile) const {
    int last = spans_.at(tile->def).last;
    for (const Op* user : uses_.of(tile)) {
      if (user->kind == OpKind::Reshape) last = std::max(last, last_use(user->result()));
      while (uses_.parent(user) != uses_.parent(tile->def)) user = uses_.parent(user);
      last = std::max(last, spans_.at(user).last);
    }
    return last;
  }

  /// Tiles may share memory because each `to_shared` starts with a barrier.
  void place_tiles() {
    struct Placed {
      int64_t end;
      int last;
    };
    std::map<int64_t, Placed> live;
    for (Op* op : ops_of_kind(kernel_.root, OpKind::ToShared)) {
      if (op->has("alternates")) continue;
      std::erase_if(live,
                    [&](const auto& entry) { return entry.second.last < spans_.at(op).first; });
      const int64_t bytes = shared_bytes(op->result()->type);
      int64_t offset = 0;
      for (const auto& [start, placed] : live) {
        if (offset + bytes > start) offset = round_up(placed.end, kPanelAlignment);
      }
      op->attrs["offset"] = offset;
      live[offset] = {offset + bytes, last_use(op->result())};
      end_ = std::max(end_, offset + bytes);
    }
    for (Op* op : ops_of_kind(kernel_.root, OpKind::ToShared)) {
      if (op->has("alternates"))
        op->attrs["offset"] = claim(2 * shared_bytes(op->result()->type), kPanelAlignment);
    }
  }

  void place_scratch() {
    int64_t bytes = 0;
    walk(kernel_.root, [&](const Op* op) { bytes = std::max(bytes, scratch_bytes(op)); });
    if (bytes > 0) lowering_.scratch_offset = claim(bytes, kVectorBytes);
  }

  int64_t claim(int64_t bytes, int64_t alignment) {
    const int64_t offset = round_up(end_, alignment);
    end_ = offset + bytes;
    return offset;
  }

  void place_rest(int stages, int outer_stages, int buffers) {
    if (!lowering_.schedule.persistent) outer_stages = 1;
    if (ops_of_kind(kernel_.root, OpKind::TmaStore).empty()) buffers = 0;
    for (Ring& ring : lowering_.rings) {
      // A slot that serves several iterations is half used up, on average.
      const int deep = std::min(stages, (stages + ring.period - 1) / ring.period + 1);
      ring.stages = std::max(ring.in_loop ? deep : outer_stages, ring.min_stages);
      ring.offset = claim(ring.stages * ring.slot_bytes(), kPanelAlignment);
    }
    const int64_t warps = lowering_.schedule.threads / kWarpThreads;
    lowering_.staging_buffers = buffers;
    if (buffers > 0)
      lowering_.staging_offset = claim(warps * buffers * kStagingBytes, kPanelAlignment);
    for (Ring& ring : lowering_.rings)
      ring.barriers = claim(2 * kBarrierBytes * ring.stages, kBarrierBytes);
    for (Op* op : ops_of_kind(kernel_.root, OpKind::ReduceThreads)) place_exchange(op);
    for (Op* op : ops_of_kind(kernel_.root, OpKind::Handover)) {
      const int64_t bytes = slot_count(op->result()) *
                            handover_threads(op->result(), lowering_.schedule.threads) *
                            exchange_bytes(op->result()->dtype());
      op->attrs["offset"] = claim(bytes, kVectorBytes);
      op->attrs["bytes"] = bytes;
      op->attrs["barrier"] = claim(kBarrierBytes, kBarrierBytes);
    }
  }

  /// Every part of every element has a cell, whichever threads hold copies of it.
  void place_exchange(Op* op) {
    const Spread spread = Spread::of(op);
    if (spread.warp_count() == 1) return;
    int64_t cells = spread.warp_count() * std::ssize(op->operands);
    for (const Axis* axis : op->results[0]->type.axes) cells *= lowering_.mapping.lanes(axis);
    const int64_t bytes = cells * exchange_bytes(op->results[0]->dtype());
    const int sets = spread.cluster > 1 && uses_.parent(op) != kernel_.root ? 2 : 1;
    op->attrs["offset"] = claim(sets * bytes, kVectorBytes);
    op->attrs["bytes"] = bytes;
    if (sets > 1) op->attrs["repeats"] = int64_t{1};
    if (spread.cluster > 1) op->attrs["barrier"] = claim(sets * kBarrierBytes, kBarrierBytes);
  }

  Kernel& kernel_;
  Lowering& lowering_;
  Uses uses_;
  std::map<const Op*, Span> spans_;
  int next_number_ = 0;
  int64_t end_ = 0;
};

}  // namespace

void allocate_shared_memory(Kernel& kernel, Lowering& lowering) {
  Allocator(kernel, lowering).run();
}

}  // namespace deuteron::cuda
