#include <algorithm>
#include <unordered_set>

#include "cuda/lowering.h"
#include "schedule/shared_loops.h"
#include "support/math.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

// The swizzle repeats after this many rows, so each half of a box must be a multiple of them.
constexpr int kSwizzleRows = kPanelAlignment / kPanelRowBytes;

/// What two blocks can share if their items are neighbours along one range of the root.
class Sharing {
 public:
  Sharing(const Kernel& kernel, const Lowering& lowering, const Range& range)
      : varying_{range.position, range.stop} {
    walk(kernel.root, [&](Op* op) {
      if (op != kernel.root) follow(op);
    });
    const Uses uses(kernel);
    for (const Op* take : ops_of_kind(kernel.root, OpKind::RingTake)) {
      for (const Op* outer = uses.parent(take); outer != kernel.root; outer = uses.parent(outer))
        in_step_ &= !steers_apart(outer);
      add_tiles(take, lowering);
    }
  }

  /// Of the slots of all rings. Blocks that do not take the same slots in turn share nothing.
  int64_t bytes() const { return in_step_ ? bytes_ : 0; }

  struct Tile {
    int64_t ring;
    int64_t map;
  };
  const std::vector<Tile>& tiles() const { return tiles_; }

 private:
  bool varies(const Value* value) const { return varying_.contains(value); }

  bool steers_apart(const Op* op) const {
    return varies(op->operands[0]) || (op->kind == OpKind::For && varies(op->operands[1]));
  }

  void follow(Op* op) {
    bool depends = false;
    for_each_use(op, [&](Value*& use) { depends |= varies(use); });
    if (!depends) return;
    varying_.insert(op->results.begin(), op->results.end());
    if (op->kind != OpKind::For) return;
    const std::vector<Value*>& args = op->regions[0].args;
    varying_.insert(args.begin() + (steers_apart(op) ? 0 : 2), args.end());
  }

  void add_tiles(const Op* take, const Lowering& lowering) {
    if (!lowering.rings[take->get("ring")].in_loop) return;
    auto coordinate = take->operands.begin();
    auto tile = take->results.begin();
    for (const int64_t map : take->get<Ints>("maps")) {
      const std::vector<int>& box = lowering.maps[map].box;
      const auto end = coordinate + std::ssize(box);
      if (std::none_of(coordinate, end, [&](const Value* value) { return varies(value); }) &&
          box[1] % (kPairedBlocks * kSwizzleRows) == 0) {
        tiles_.push_back({take->get("ring"), map});
        bytes_ += shared_bytes((*tile)->type);
      }
      coordinate = end;
      ++tile;
    }
  }

  std::unordered_set<const Value*> varying_;
  std::vector<Tile> tiles_;
  int64_t bytes_ = 0;
  bool in_step_ = true;
};

bool has_whole_pairs(const Range& range) {
  const auto begin = range.begin->as_int();
  const auto end = range.end->as_int();
  return begin && end && *end > *begin &&
         ceil_div(*end - *begin, range.stride()) % kPairedBlocks == 0;
}

}  // namespace

void pair_blocks(Kernel& kernel, Lowering& lowering) {
  const CudaSchedule& schedule = lowering.schedule;
  if (lowering.rings.empty() || !lowering.target.is_hopper()) return;
  // A block that spins may wait for the item of its partner, which waits for it in turn.
  if (!schedule.multicast || !schedule.wgmma || !schedule.producers || schedule.cluster > 1 ||
      !lowering.flat_loops.empty() || lowering.target.sm_count < kPairedBlocks ||
      may_spin(kernel)) {
    return;
  }
  std::vector<Sharing::Tile> tiles;
  int64_t most_bytes = 0;
  for (const Range& range : ranges(kernel.root)) {
    if (!has_whole_pairs(range)) continue;
    const Sharing sharing(kernel, lowering, range);
    if (sharing.bytes() <= most_bytes) continue;
    most_bytes = sharing.bytes();
    tiles = sharing.tiles();
    lowering.paired_position = range.position;
  }
  for (const Sharing::Tile& tile : tiles) {
    lowering.rings[tile.ring].is_paired = true;
    lowering.maps[tile.map].box[1] /= kPairedBlocks;
    lowering.multicast_maps.insert(tile.map);
  }
}

}  // namespace deuteron::cuda
