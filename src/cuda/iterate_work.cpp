#include <algorithm>
#include <set>

#include "cuda/counting.h"
#include "cuda/lowering.h"
#include "passes/integer_facts.h"
#include "passes/simplify.h"
#include "schedule/shared_loops.h"
#include "schedule/workload.h"
#include "support/math.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

// Blocks for each SM of a persistent kernel that has only other blocks to hide its loads behind.
constexpr int kPlainResident = 4;

/// One step of the ranges of groups.
struct Group {
  ValueMap map;               // Of the positions of those ranges.
  std::vector<Range> ranges;  // Of its items.
  std::vector<Value*> trips;
  Value* items = nullptr;

  /// Of so many groups, if each count that comes at run time is 1.
  int64_t least_items(const Value* groups) const {
    int64_t least = groups->as_int().value_or(1);
    for (const Value* count : trips) least *= count->as_int().value_or(1);
    return least;
  }
};

class WorkIterator {
 public:
  WorkIterator(Kernel& kernel, Lowering& lowering)
      : kernel_(kernel),
        schedule_(lowering.schedule),
        program_(lowering.program),
        flat_loops_(lowering.flat_loops),
        paired_position_(lowering.paired_position),
        ranges_(ranges(kernel.root)),
        keeps_order_(may_spin(kernel)) {
    for (const Range& range : ranges_) {
      program_.grid.push_back({host_int(kernel, range.begin), host_int(kernel, range.end),
                               range.stride() * blocks_along(range)});
    }
    if (!flat_loops_.empty()) add_flat_loops();
    // Tiles of one batch entry share operands, so they run side by side.
    std::ranges::reverse(ranges_);
    if (schedule_.tensor_cores && !keeps_order_) {
      std::stable_partition(ranges_.begin(), ranges_.end(),
                            [](const Range& range) { return range.axis != nullptr; });
      is_uneven_ = !loops_that_follow(kernel, ranges_[0]).empty();
    }
    const int resident = schedule_.tensor_cores ? schedule_.resident : kPlainResident;
    if (schedule_.persistent) {
      program_.max_clusters = int64_t{lowering.target.sm_count} * resident /
                              (paired_position_ != nullptr ? kPairedBlocks : 1);
    }
    program_.fills_grid = !flat_loops_.empty();
  }

  void run() {
    Op* old_root = kernel_.root;
    make_root(kernel_, {{kernel_.index(0), kernel_.index(1)}}, old_root->loc);
    Builder builder(kernel_, kernel_.body().ops, old_root->loc);
    ValueMap map;
    Value* item = builder.value(OpKind::ClusterIndex, {}, {DType::U32});
    if (!flat_loops_.empty()) {
      item = loop_over_groups(builder, item, map);
    } else {
      const Counting count(builder);
      for (const Range& range : ranges_) {
        trips_.push_back(
            count(OpKind::FloorDiv, count.trips(range), count.number(blocks_along(range))));
      }
      if (schedule_.persistent) item = loop_over_items(builder, item);
    }
    const std::vector<Value*> steps = decode(builder, item);
    for (size_t i = 0; i < ranges_.size(); ++i) locate(builder, ranges_[i], steps[i], map);
    append_body(builder, old_root);
    replace_uses(kernel_.root, map);
    remove_dead_code(kernel_);
  }

 private:
  /// The blocks of a cluster that take neighbouring steps of a range as one item.
  int64_t blocks_along(const Range& range) const {
    return range.position == paired_position_ ? kPairedBlocks : 1;
  }

  void append_body(Builder& builder, const Op* loop) const {
    for (Op* op : loop->regions[0].ops) {
      if (std::ranges::count(flat_loops_, op) > 0) {
        append_body(builder, op);
      } else {
        builder.append(op);
      }
    }
  }

  /// Finds the ops behind the bounds of the flat loops, and the ranges of the root that they
  /// follow.
  void add_flat_loops() {
    std::set<const Value*> needed;
    std::vector<Op*> ops;
    Builder all(kernel_, ops);
    append_body(all, kernel_.root);
    for (const Op* loop : flat_loops_) needed.insert(loop->operands.begin(), loop->operands.end());
    const auto is_needed = [&](const Value* value) { return needed.contains(value); };
    for (size_t i = ops.size(); i-- > 0;) {
      if (std::ranges::none_of(ops[i]->results, is_needed)) continue;
      for_each_use(ops[i], [&](Value*& use) { needed.insert(use); });
      bound_ops_.insert(bound_ops_.begin(), ops[i]);
    }
    for (const Range& range : std::exchange(ranges_, {})) {
      (is_needed(range.position) || is_needed(range.stop) ? group_ranges_ : ranges_)
          .push_back(range);
    }
    for (const Op* loop : flat_loops_) ranges_.push_back(ranges(loop)[0]);
  }

  /// Every block walks through all groups, counts their items, and takes every n-th of those. So
  /// the work is even however the groups differ, and no table of prefix sums is needed. Uneven
  /// items go in pairs here too, if there are enough for all blocks.
  Value* loop_over_groups(Builder& builder, Value* block, ValueMap& map) {
    using enum OpKind;
    const Counting count(builder);
    const DType index = kernel_.index_dtype;

    Value* groups = count.number(1);
    for (const Range& range : group_ranges_)
      groups = count(Mul, groups, group_trips_.emplace_back(count.trips(range)));
    const int64_t width = groups_at_once(groups);
    const Loop walk = builder.loop({kernel_.index(0), builder.cast(groups, index), nullptr, width},
                                   {builder.cast(block, index)});
    walk.range().position->name = "first_group";
    walk.carried(0)->name = "first_item";

    builder = builder.inside(walk.body());
    WarpSums deals(builder, width);
    Value* first_group = builder.cast(walk.range().position, DType::U32);
    Value* own_group = count(Add, first_group, deals.lane());
    Value* last_group = count(Sub, groups, count.number(1));
    const Group own = open_group(builder, count(Min, own_group, last_group));
    const int64_t share = is_uneven_ && own.least_items(groups) >= program_.max_clusters ? 2 : 1;
    share_ = count.number(share);
    Value* own_deals = count(FloorDiv, count(Add, own.items, count.number(share - 1)), share_);
    own_deals =
        builder.pointwise(Select, {count(Lt, own_group, groups), own_deals, count.number(0)});
    Value* all_deals = builder.cast(deals.add_up(own_deals), index);
    const Loop items = builder.loop({walk.carried(0), all_deals, nullptr, program_.max_clusters},
                                    {walk.carried(0)});
    walk.next(0) = count(Sub, items.op->result(), all_deals);

    builder = builder.inside(items.body());
    items.next(0) = count(Add, items.range().position, kernel_.index(program_.max_clusters));
    const auto [lane, deal] = deals.find(builder.cast(items.range().position, DType::U32));
    Group group = open_group(builder, count(Add, first_group, lane));
    map = std::move(group.map);
    ranges_ = group.ranges;
    trips_ = group.trips;
    if (share == 1) return deal;
    Value* first = count(Mul, deal, share_);
    Value* end = count(Min, count(Add, first, share_), group.items);
    const Loop pair = builder.loop({builder.cast(first, index), builder.cast(end, index)});
    pair.range().position->name = "item_of_pair";
    builder = builder.inside(pair.body());
    return builder.cast(pair.range().position, DType::U32);
  }

  /// The threads of a warp count a group each, unless it takes all threads to find the bounds.
  int64_t groups_at_once(const Value* groups) const {
    const auto makes_tile = [](const Op* op) {
      return !std::ranges::all_of(op->results, &Value::is_scalar);
    };
    if (std::ranges::any_of(bound_ops_, [&](Op* op) { return contains(op, makes_tile); })) return 1;
    return next_power_of_two(
        std::clamp<int64_t>(groups->as_int().value_or(kWarpThreads), 1, kWarpThreads));
  }

  Group open_group(Builder& builder, Value* number) const {
    using enum OpKind;
    const Counting count(builder);
    Group group{.ranges = ranges_, .items = count.number(1)};
    for (size_t i = group_trips_.size(); i-- > 0;) {
      Value* step = i == 0 ? number : count(Mod, number, group_trips_[i]);
      locate(builder, group_ranges_[i], step, group.map);
      number = count(FloorDiv, number, group_trips_[i]);
    }
    ValueMap bounds = group.map;
    for (const Op* op : bound_ops_) clone(builder, op, bounds);
    for (Range& range : group.ranges) {
      range.begin = bounds(range.begin);
      range.end = bounds(range.end);
      group.items = count(Mul, group.items, group.trips.emplace_back(count.trips(range, true)));
    }
    return group;
  }

  /// Moves `builder` into a loop over this block's items, and gives the item. Uneven items are
  /// dealt out in pairs, which `decode` makes of a long one and a short one.
  Value* loop_over_items(Builder& builder, Value* block) {
    using enum OpKind;
    const Counting count(builder);
    Value* total = count.number(1);
    for (Value* trips : trips_) total = count(Mul, total, trips);
    Value* share = share_ = share_of(builder, total);
    Value* blocks = builder.value(ClusterCount, {}, {DType::U32});
    Value* round = count(Mul, blocks, share);
    Value* first = count(Mul, block, share);
    Value* left = count(Sub, total, first);
    Value* items = count(Add, count(Mul, count(FloorDiv, left, round), share),
                         count(Min, count(Mod, left, round), share));
    const Loop loop = builder.loop({kernel_.index(0), builder.cast(items, kernel_.index_dtype)});
    loop.range().position->name = "done";

    builder = builder.inside(loop.body());
    Value* done = builder.cast(loop.range().position, DType::U32);
    Value* rounds_done = count(FloorDiv, done, share);
    if (is_uneven_) {
      // Pairs may differ too, and repeat with a period that divides the number of blocks. So each
      // full round moves a block on by one place.
      Value* moved = count(Mul, count(Mod, count(Add, block, rounds_done), blocks), share);
      Value* is_full = count(Lt, rounds_done, count(FloorDiv, total, round));
      first = builder.pointwise(Select, {is_full, moved, first});
    }
    Value* item =
        count(Add, count(Add, count(Mul, rounds_done, round), first), count(Mod, done, share));
    item->name = "item";
    return item;
  }

  /// How many items a block takes at once: 2 if they are uneven, and enough for all blocks.
  Value* share_of(Builder& builder, Value* total) const {
    const Counting count(builder);
    const int64_t enough = 2 * program_.max_clusters;
    if (!is_uneven_ || total->constant)
      return count.number(is_uneven_ && total->as_int() >= enough ? 2 : 1);
    Value* are_few = count(OpKind::Lt, total, count.number(enough));
    return builder.pointwise(OpKind::Select, {are_few, count.number(1), count.number(2)});
  }

  /// Which step of each range an item is.
  std::vector<Value*> decode(Builder& builder, Value* item) const {
    using enum OpKind;
    const Counting count(builder);
    std::vector<Value*> steps;
    if (schedule_.l2_group > 1 && ranges_.size() > 1 && ranges_[1].axis != nullptr && !is_uneven_ &&
        !keeps_order_) {
      Value* plane = count(Mul, trips_[0], trips_[1]);
      Value* place = count(Mod, item, plane);
      Value* group = count.number(ceil_div(schedule_.l2_group, blocks_along(ranges_[1])));
      Value* group_items = count(Mul, trips_[0], group);
      Value* first_row = count(Mul, count(FloorDiv, place, group_items), group);
      Value* rows = count(Min, count(Sub, trips_[1], first_row), group);
      place = count(Mod, place, group_items);
      steps = {count(FloorDiv, place, rows), count(Add, first_row, count(Mod, place, rows))};
      item = count(FloorDiv, item, plane);
    }
    for (size_t i = steps.size(); i < ranges_.size(); ++i) {
      steps.push_back(i + 1 == ranges_.size() ? item : count(Mod, item, trips_[i]));
      item = count(FloorDiv, item, trips_[i]);
    }
    if (is_uneven_) {
      // The last steps are taken to be the longest, and start first.
      Value* depth = count(FloorDiv, steps[0], share_);
      Value* from_end = count(Sub, count(Sub, trips_[0], count.number(1)), depth);
      Value* is_long = count(Eq, count(Mod, steps[0], share_), count.number(0));
      steps[0] =
          share_->as_int() == 1 ? from_end : builder.pointwise(Select, {is_long, from_end, depth});
    }
    return steps;
  }

  void locate(Builder& builder, const Range& range, Value* step, ValueMap& map) const {
    using enum OpKind;
    const Counting count(builder);
    if (blocks_along(range) > 1) {
      step = count(Add, count(Mul, step, count.number(kPairedBlocks)),
                   builder.value(ClusterRank, {}, {DType::U32}));
    }
    Value* stride = kernel_.index(range.stride());
    Value* position =
        count(Add, count(Mul, builder.cast(step, kernel_.index_dtype), stride), range.begin);
    Value* length =
        is_always_full(range) ? stride : count(Min, count(Sub, range.end, position), stride);
    Value* stop = count(Add, position, length);
    if (!position->constant) position->name = range.position->name;
    stop->name = range.stop->name;
    map.set({range.position, range.stop}, {position, stop});
  }

  Kernel& kernel_;
  const CudaSchedule& schedule_;
  Program& program_;
  const std::vector<Op*>& flat_loops_;
  const Value* paired_position_;
  std::vector<Op*> bound_ops_;
  std::vector<Range> group_ranges_;
  std::vector<Value*> group_trips_;
  std::vector<Range> ranges_;  // Those of items, the fastest first.
  std::vector<Value*> trips_;
  bool keeps_order_;
  bool is_uneven_ = false;
  Value* share_ = kernel_.constant(DType::U32, int64_t{1});
};

}  // namespace

void iterate_work(Kernel& kernel, Lowering& lowering) { WorkIterator(kernel, lowering).run(); }

}  // namespace deuteron::cuda
