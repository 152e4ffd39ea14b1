// passes/slice_loop.h says what wide values, recipes and sinks are.
#include "passes/tile_slice.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "ir/rewrite.h"
#include "passes/effects.h"
#include "passes/optimize.h"
#include "passes/simplify.h"
#include "passes/slice_loop.h"
#include "passes/spell_log_sum_exp.h"

namespace deuteron {
namespace {

using ir::Access;
using ir::Axis;
using ir::Builder;
using ir::Op;
using ir::OpKind;
using ir::Value;

int storage_of(Op* access) { return Access{access}.tensor()->storage; }

/// Whether each lane of the result comes from its own place in the slice, or the result is narrow
/// and each of its lanes names a place.
bool is_divisible(ir::Extract extract, const Axis* slice) {
  const std::vector<Axis*>& axes = extract.source()->type.axes;
  const auto place = std::ranges::find(axes, slice);
  if (place == axes.end()) return true;
  const ir::Index index = extract.indices()[place - axes.begin()];
  const Value* result = extract.op->result();
  if (index.dim < 0) return !has_axis(result, slice);
  return result->type.axes[index.dim] == slice && index.base->as_int() == 0 && index.step == 1;
}

/// Whether a wide op can run piece by piece.
bool is_divisible(Op* op, const Axis* slice, const ir::Uses& uses) {
  for (const Value* result : op->results) {
    if (std::ranges::count(result->type.axes, slice) > 1) return false;
  }
  // clang-format off
  switch (op->kind) {
    case OpKind::For: case OpKind::If: case OpKind::Reshape: case OpKind::Print: return false;
    case OpKind::Atomic: return !has_fence(op) && uses.of(op->result()).empty();
    case OpKind::Assembly: return !has_effect(op);
    case OpKind::Sort: return !works_along(op, slice);
    case OpKind::Extract: return is_divisible(ir::Extract{op}, slice);
    default: return !ir::is_lowered(op->kind);
  }
  // clang-format on
}

/// Whether the slice is just a dimension of values that can be computed piece by piece.
bool is_divisible(const ir::Kernel& kernel, const Axis* slice) {
  const ir::Uses uses(kernel);
  bool divisible = slice->block > 0 && slice->factors.empty();
  ir::walk(kernel.root, [&](Op* op) {
    if (op->kind == OpKind::For || op->kind == OpKind::Parallel) {
      for (const ir::Range& range : ir::ranges(op)) divisible &= range.axis != slice;
    }
    if (has_axis(op, slice)) divisible &= is_divisible(op, slice, uses);
  });
  return divisible;
}

/// Leaves each log-sum-exp along the slice with users for its top and total only.
void split_off_weights(ir::Kernel& kernel, const Axis* slice) {
  ir::rewrite(kernel, [&](Op* op, Builder& builder, ir::ValueMap& map) {
    if (op->kind != OpKind::LogSumExp) return false;
    const ir::LogSumExp sum{op};
    if (sum.scores()->type.axes[sum.dim()] != slice) return false;
    builder.append(op);
    map.set(sum.weights(), spell_weights(builder, sum, sum.scores(), sum.top()));
    if (sum.is_running()) map.set(sum.rescale(), spell_rescale(builder, sum, sum.top()));
    return true;
  });
  remove_dead_code(kernel);
}

/// Whether nothing may be reordered around `op`.
bool is_boundary(Op* op) {
  return has_fence(op) || !ir::ops_of_kind(op, OpKind::Print).empty() ||
         !ir::ops_of_kind(op, OpKind::Break).empty();
}

/// Whether they are atomics that leave the same in memory in any order.
bool commute(const std::vector<Op*>& accesses) {
  return std::ranges::all_of(accesses, [&](Op* op) {
    if (op->kind != OpKind::Atomic) return false;
    const auto& update = op->get<std::string>("update");
    return update != "xchg" && update != "cas" &&
           op->attrs.at("update") == accesses[0]->attrs.at("update") &&
           Access{op}.tensor()->dtype == Access{accesses[0]}.tensor()->dtype;
  });
}

/// Whether different pieces of the accesses never share an element: along some dimension of one
/// tensor, all follow the slice alike.
bool pieces_are_apart(const std::vector<Op*>& accesses, const Axis* slice) {
  const Access first{accesses[0]};
  const std::vector<ir::Index> leaders = first.indices();
  for (size_t i = 0; i < leaders.size(); ++i) {
    const auto follows_alike = [&](Op* op) {
      const Access access{op};
      if (access.tensor() != first.tensor()) return false;
      const ir::Index index = access.indices()[i];
      return index.dim >= 0 && access.value()->type.axes[index.dim] == slice &&
             index.base == leaders[i].base && index.step == leaders[i].step;
    };
    if (leaders[i].step != 0 && leaders[i].base->is_scalar() &&
        std::ranges::all_of(accesses, follows_alike))
      return true;
  }
  return false;
}

/// Whether no piece can see or undo what an earlier piece wrote.
bool writes_keep_their_order(const SliceLoop& loop) {
  std::map<int, std::vector<Op*>> by_storage;
  for (const auto* ops : {&loop.recipe, &loop.sinks}) {
    for (Op* op : *ops) {
      if (ir::is_access(op->kind)) by_storage[storage_of(op)].push_back(op);
    }
  }
  return std::ranges::all_of(by_storage, [&](const auto& entry) {
    const std::vector<Op*>& accesses = entry.second;
    return accesses.size() == 1 || std::ranges::none_of(accesses, has_effect) ||
           commute(accesses) || pieces_are_apart(accesses, loop.slice);
  });
}

/// Narrow ops, and then a loop for some sinks.
struct Stage {
  std::vector<Op*> ops;
  std::vector<Op*> sinks;
};

/// A run of a region's ops that may be reordered into stages. Its wide writes all wait for the last
/// loop, where no recomputed load can see them.
struct Segment {
  std::vector<Stage> stages;
  std::vector<Op*> writes;
  std::set<int> written;
  size_t write_stage = 0;
  std::unordered_map<const Value*, size_t> value_stages;  // The first stage that may use each.
  /// Of the latest narrow access, so that these keep their order.
  std::map<int, size_t> storage_stages;

  Stage& stage(size_t i) {
    stages.resize(std::max(stages.size(), i + 1));
    return stages[i];
  }
};

class SliceTiler {
 public:
  SliceTiler(ir::Kernel& kernel, Axis* slice)
      : kernel_(kernel),
        slice_(slice),
        tile_(kernel.add_axis(
            {.name = slice->name + "_tile",
             .size_hint = slice->length != nullptr ? slice->length->hint : slice->block})),
        uses_(kernel),
        written_(storages_written(kernel.root)) {}

  /// Null if it would change the results, which it leaves changed.
  Axis* run() {
    tile(kernel_.body());
    return is_sound_ ? tile_ : nullptr;
  }

 private:
  /// The ops that the wide operands at or under `users` are recomputed from, in a valid order.
  std::vector<Op*> recipe_of(const std::vector<Op*>& users) const {
    std::vector<Op*> recipe;
    std::unordered_set<const Op*> seen;
    std::vector<std::pair<Op*, size_t>> path;  // Each op, and how many operands of it are done.
    const auto enter = [&](const Value* value) {
      if (has_axis(value, slice_) && seen.insert(value->def).second)
        path.emplace_back(value->def, 0);
    };
    for (Op* user : users) {
      ir::for_each_use(user, [&](const Value* use) {
        for (enter(use); !path.empty();) {
          Op* op = path.back().first;
          if (const size_t done = path.back().second++; done < op->operands.size()) {
            enter(op->operands[done]);
          } else {
            recipe.push_back(op);
            path.pop_back();
          }
        }
      });
    }
    return recipe;
  }

  /// The storages that `op` may touch, of those that the kernel writes.
  std::set<int> storages_touched(Op* op) const {
    std::set<int> storages;
    const auto note = [&](Op* inner) {
      if (ir::is_access(inner->kind) && written_.contains(storage_of(inner)))
        storages.insert(storage_of(inner));
    };
    ir::walk(op, note);
    if (op->kind == OpKind::For || op->kind == OpKind::If)
      std::ranges::for_each(recipe_of({op}), note);
    return storages;
  }

  /// Whether `op` gives at `place` what it gave where it stood.
  bool can_repeat(const Op* op, const Op* place) const {
    const auto has_same_mask = [&](const Axis* axis) {
      return uses_.range_of(axis, op).value_or(ir::Range{}).position ==
             uses_.range_of(axis, place).value_or(ir::Range{}).position;
    };
    return !overwritten_.contains(op) &&
           (!reads_masks(op) || std::ranges::all_of(axes_of(op), has_same_mask));
  }

  void note_write(int storage) {
    const auto loads = fresh_loads_.extract(storage);
    if (loads) overwritten_.insert(loads.mapped().begin(), loads.mapped().end());
  }

  void write_loop(const std::vector<Op*>& sinks, ir::Region& region) {
    SliceLoop loop{slice_, tile_, recipe_of(sinks), sinks};
    bool is_forward = false;
    for (Op* step : loop.recipe) {
      is_sound_ &= can_repeat(step, sinks[0]);
      if (step->kind != OpKind::Scan || !works_along(step, slice_)) continue;
      (ir::Combination{step}.is_reverse() ? loop.is_backward : is_forward) = true;
    }
    is_sound_ &= !(is_forward && loop.is_backward) && writes_keep_their_order(loop);
    Builder builder(kernel_, region.ops, sinks[0]->loc);
    if (is_sound_) write_slice_loop(builder, loop);
  }

  void flush(Segment& segment, ir::Region& region) {
    std::vector<Op*>& last = segment.stage(segment.write_stage).sinks;
    last.insert(last.end(), segment.writes.begin(), segment.writes.end());
    for (const Stage& stage : segment.stages) {
      region.ops.insert(region.ops.end(), stage.ops.begin(), stage.ops.end());
      if (is_sound_ && !stage.sinks.empty()) write_loop(stage.sinks, region);
    }
    for (const int storage : segment.written) note_write(storage);
    segment = {};
  }

  /// Whether the loops so far must run before `op`, which is not a sink.
  bool must_wait(Op* op, const std::set<int>& touched, const Segment& segment) const {
    const auto is_pending = [&](int storage) { return segment.written.contains(storage); };
    const auto is_loaded = [&](int storage) { return fresh_loads_.contains(storage); };
    return is_boundary(op) || std::ranges::any_of(touched, is_pending) ||
           std::ranges::any_of(storages_written(op), is_loaded);
  }

  static size_t earliest_stage(Op* op, const std::set<int>& touched, Segment& segment) {
    size_t stage = 0;
    ir::for_each_use(op,
                     [&](const Value* use) { stage = std::max(stage, segment.value_stages[use]); });
    for (const int storage : touched) stage = std::max(stage, segment.storage_stages[storage]);
    return stage;
  }

  static void place_sink(Op* op, size_t stage, Segment& segment) {
    (has_effect(op) ? segment.writes : segment.stage(stage).sinks).push_back(op);
    if (has_effect(op)) segment.written.insert(storage_of(op));
    segment.write_stage = std::max(segment.write_stage, stage);
  }

  void place_narrow(Op* op, size_t stage, const std::set<int>& touched, Segment& segment) {
    segment.stage(stage).ops.push_back(op);
    for (const int storage : touched) segment.storage_stages[storage] = stage;
    for (const int storage : storages_written(op)) note_write(storage);
    if (has_fence(op)) {
      while (!fresh_loads_.empty()) note_write(fresh_loads_.begin()->first);
    }
    for (ir::Region& inner : op->regions) tile(inner);
  }

  void tile(ir::Region& region) {
    Segment segment;
    for (Op* op : std::exchange(region.ops, {})) {
      const bool is_wide = has_axis(op, slice_);
      const bool is_sink = is_wide && (has_effect(op) || !has_axis(op->result(), slice_));
      const std::set<int> touched = storages_touched(op);
      if (!is_sink && must_wait(op, touched, segment)) flush(segment, region);
      const size_t stage = earliest_stage(op, touched, segment);
      for (const Value* result : op->results) {
        segment.value_stages[result] = stage + (is_sink ? 1 : 0);
      }
      if (is_sink) {
        place_sink(op, stage, segment);
      } else if (!is_wide) {
        place_narrow(op, stage, touched, segment);
      } else if (op->kind == OpKind::Load) {
        fresh_loads_[storage_of(op)].push_back(op);
      }
    }
    flush(segment, region);
  }

  ir::Kernel& kernel_;
  Axis* slice_;
  Axis* tile_;
  const ir::Uses uses_;
  const std::set<int> written_;
  std::map<int, std::vector<Op*>> fresh_loads_;  // By storage: the wide loads that still hold.
  std::unordered_set<const Op*> overwritten_;    // Those that would now give something else.
  bool is_sound_ = true;
};

/// Null, with the kernel ruined, if it cannot be done.
Axis* try_to_tile(ir::Kernel& kernel, Axis* slice) {
  if (!is_divisible(kernel, slice)) return nullptr;
  split_off_weights(kernel, slice);
  Axis* tile = SliceTiler(kernel, slice).run();
  if (tile != nullptr) simplify(kernel);
  return tile;
}

bool is_unbounded(const Axis* axis) {
  return axis->length != nullptr && axis->block == Axis::kUnbounded;
}

size_t place_of(const Axis* axis, const ir::Kernel& kernel) {
  return std::ranges::find(kernel.axes, axis) - kernel.axes.begin();
}

/// Tiles the unbounded slices among the first `count` axes, in order, as far as they allow it. Says
/// if all did.
bool tile_unbounded(ir::Kernel& kernel, size_t count) {
  bool all = true;
  for (size_t i = 0; i < count; ++i) {
    if (is_unbounded(kernel.axes[i])) all &= tile_slice(kernel, kernel.axes[i]) != nullptr;
  }
  return all;
}

}  // namespace

Axis* tile_slice(ir::Kernel& kernel, Axis* axis) {
  ir::Kernel trial = kernel.clone();
  if (try_to_tile(trial, trial.axes.at(place_of(axis, kernel))) == nullptr) return nullptr;
  // A slice that could stay whole must not stand in the way of one that cannot.
  if (!is_unbounded(axis) && !tile_unbounded(trial, kernel.axes.size())) return nullptr;
  return try_to_tile(kernel, axis);
}

bool can_tile_slice(const ir::Kernel& kernel, const Axis* axis) {
  const size_t place = place_of(axis, kernel);
  ir::Kernel trial = kernel.clone();
  optimize(trial);
  tile_unbounded(trial, place);
  return try_to_tile(trial, trial.axes.at(place)) != nullptr;
}

}  // namespace deuteron
