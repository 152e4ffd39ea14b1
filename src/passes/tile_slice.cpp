// A *wide* value is one along the slice. Wide values are never kept: their ops leave the kernel and
// serve as recipes, which each *sink* (a reduction along the slice, or a wide store) follows again
// inside its loop.
#include "passes/tile_slice.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "ir/rewrite.h"
#include "passes/effects.h"
#include "passes/simplify.h"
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

/// Whether the slice is just a dimension of values that can be computed piece by piece.
bool is_divisible(const ir::Kernel& kernel, const Axis* slice) {
  bool divisible = slice->block > 0 && slice->factors.empty();
  ir::walk(kernel.root, [&](const Op* op) {
    if (op->kind == OpKind::For || op->kind == OpKind::Parallel) {
      for (const ir::Range& range : ir::ranges(op)) divisible &= range.axis != slice;
    }
    divisible &= op->kind == OpKind::Store || !has_effect(op);
    if (!has_axis(op, slice)) return;
    divisible &= op->regions.empty() && op->kind != OpKind::Reshape && !ir::is_lowered(op->kind) &&
                 op->kind != OpKind::Extract && op->kind != OpKind::Sort &&
                 (op->kind == OpKind::Store || !has_effect(op));
    for (const Value* result : op->results) {
      divisible &= std::count(result->type.axes.begin(), result->type.axes.end(), slice) <= 1;
    }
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

/// Builds the loop of one stage.
class LoopWriter {
 public:
  LoopWriter(Builder& outside, Axis* slice, Axis* tile)
      : kernel_(outside.kernel()),
        slice_(slice),
        tile_(tile),
        before_(outside),
        loop_(Builder(kernel_, unplaced_, outside.loc)
                  .loop({kernel_.index(0),
                         slice->length != nullptr ? slice->length : kernel_.index(slice->block),
                         tile})),
        inside_(outside.inside(loop_.body())) {}

  void write(const std::vector<Op*>& sinks) {
    for (const Op* sink : sinks) recompute_operands(sink);  // Every load precedes every store.
    for (Op* sink : sinks) {
      if (sink->kind == OpKind::Store) {
        copy(sink);
      } else {
        accumulate(sink);
      }
    }
    before_.append(loop_.op);
    for (Op* op : epilogue_) before_.append(op);
  }

 private:
  void recompute_operands(const Op* op) {
    for (Value* operand : op->operands) {
      if (!has_axis(operand, slice_) || pieces_.contains(operand)) continue;
      recompute_operands(operand->def);
      copy(operand->def);
    }
  }

  Value* position(ir::DType dtype) { return inside_.cast(loop_.range().position, dtype); }

  Value* advanced(const ir::Index& index) {
    const bool fits =
        index.base->dtype() == kernel_.index_dtype || size_bytes(index.base->dtype()) < 4;
    const ir::DType dtype = fits ? kernel_.index_dtype : ir::DType::I64;
    Value* offset =
        inside_.pointwise(OpKind::Mul, {position(dtype), kernel_.constant(dtype, index.step)});
    return inside_.pointwise(OpKind::Add, {inside_.cast(index.base, dtype), offset});
  }

  /// `op` for the current piece of the slice.
  Op* copy(const Op* op) {
    inside_.loc = op->loc;
    Op* piece = kernel_.new_op(op->kind, pieces_(op->operands), op->attrs, op->loc);
    for (Value* result : op->results) {
      ir::Type type = result->type;
      std::replace(type.axes.begin(), type.axes.end(), slice_, tile_);
      Value* made = kernel_.add_result(piece, std::move(type), result->name);
      if (has_axis(result, slice_)) pieces_.set(result, made);
    }
    if (op->kind == OpKind::Load || op->kind == OpKind::Store) {
      const Access access{piece};
      const std::vector<ir::Index> indices = access.indices();
      for (size_t i = 0; i < indices.size(); ++i) {
        const int dim = indices[i].dim;
        if (dim >= 0 && access.value()->type.axes[dim] == tile_)
          piece->operands[i] = advanced(indices[i]);
      }
    }
    inside_.append(piece);
    if (op->kind == OpKind::Iota) {
      Value* lanes = piece->result();
      pieces_.set(op->result(), inside_.pointwise(OpKind::Add, {lanes, position(lanes->dtype())}));
    }
    return piece;
  }

  Value* identity(OpKind combiner, const ir::Type& type) {
    return before_.splat(kernel_.constant(type.dtype, ir::identity_of(combiner, type.dtype)),
                         type.axes);
  }

  /// Makes `result` a result of the loop, so that its users need not change.
  size_t carry(Value* result, Value* init) {
    const size_t i = ir::add_carry(kernel_, loop_, init);
    loop_.carried(i)->name = result->name;
    loop_.op->results[i] = result;
    result->def = loop_.op;
    return i;
  }

  void accumulate(const Op* sink) {
    inside_.loc = sink->loc;
    if (sink->kind == OpKind::LogSumExp) return accumulate(ir::LogSumExp{const_cast<Op*>(sink)});
    Op* piece = copy(sink);
    if (sink->kind == OpKind::Dot) {
      const size_t i = carry(sink->result(), sink->operands[2]);
      piece->operands[2] = loop_.carried(i);
      loop_.next(i) = piece->result();
    } else {
      const OpKind combiner = ir::combiner_of(sink);
      const size_t i = carry(sink->result(), identity(combiner, sink->result()->type));
      loop_.next(i) = inside_.pointwise(combiner, {loop_.carried(i), piece->result()});
    }
  }

  void accumulate(ir::LogSumExp sink) {
    const ir::Type& row = sink.top()->type;
    const bool resumes = sink.is_running();
    const size_t top = carry(sink.top(), resumes ? sink.old_top() : identity(OpKind::Max, row));
    const size_t total =
        carry(sink.total(), resumes ? sink.old_total() : identity(OpKind::Add, row));
    const ir::LogSumExp step =
        inside_.log_sum_exp(pieces_(sink.scores()), sink.dim(), sink.scale(), sink.gain(),
                            loop_.carried(top), loop_.carried(total));
    loop_.next(top) = step.top();
    loop_.next(total) = step.total();
    if (!resumes) restore_nan(sink.top());
  }

  /// A row of -inf has the total NaN in the whole form, but 0 in the running form. The total is the
  /// loop's last result.
  void restore_nan(Value* top) {
    const auto number = [&](double n) { return kernel_.constant(top->dtype(), n); };
    Value* total = loop_.op->results.back();
    loop_.op->results.pop_back();
    Value* running = kernel_.add_result(loop_.op, total->type, total->name);
    Builder after(kernel_, epilogue_, inside_.loc);
    Value* is_empty = after.pointwise(OpKind::Eq, {top, number(-HUGE_VAL)});
    total->def = after.pointwise(OpKind::Select, {is_empty, number(NAN), running})->def;
    total->def->results = {total};
  }

  ir::Kernel& kernel_;
  Axis* slice_;
  Axis* tile_;
  Builder before_;
  std::vector<Op*> unplaced_;  // The loop, until its initial values stand before it.
  ir::Loop loop_;
  Builder inside_;
  std::vector<Op*> epilogue_;
  ir::ValueMap pieces_;
};

/// Narrow ops, and then a loop for some sinks.
struct Stage {
  std::vector<Op*> ops;
  std::vector<Op*> sinks;
};

/// A run of a region's ops that may be reordered into stages. Its wide stores all wait for the last
/// loop, where no recomputed load can see them.
struct Segment {
  std::vector<Stage> stages;
  std::vector<Op*> stores;
  size_t store_stage = 0;
  std::unordered_map<const Value*, size_t> value_stages;  // The first stage that may use each.
  std::map<int, size_t>
      storage_stages;  // Of the latest narrow access, so that these keep their order.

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
  /// The ops that the wide operands at or under `user` are recomputed from.
  std::vector<Op*> recipe_of(Op* user) const {
    std::vector<Op*> recipe;
    std::unordered_set<const Op*> seen;
    const auto note = [&](const Value* value) {
      if (has_axis(value, slice_) && seen.insert(value->def).second) recipe.push_back(value->def);
    };
    ir::for_each_use(user, note);
    for (size_t i = 0; i < recipe.size(); ++i) {
      for (const Value* operand : recipe[i]->operands) note(operand);
    }
    return recipe;
  }

  /// The storages that `op` may touch, of those that the kernel writes.
  std::set<int> storages_touched(Op* op) const {
    std::set<int> storages;
    const auto note = [&](Op* inner) {
      const bool is_access = inner->kind == OpKind::Load || inner->kind == OpKind::Store;
      if (is_access && written_.contains(storage_of(inner))) storages.insert(storage_of(inner));
    };
    ir::walk(op, note);
    if (!op->regions.empty()) std::ranges::for_each(recipe_of(op), note);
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

  /// Whether different pieces of two wide accesses never share an element.
  bool pieces_are_apart(Access a, Access b) const {
    if (a.tensor()->storage != b.tensor()->storage) return true;
    if (a.tensor() != b.tensor()) return false;
    const auto follows_slice = [&](Access access, const ir::Index& index) {
      return index.dim >= 0 && access.value()->type.axes[index.dim] == slice_ && index.step != 0 &&
             index.base->is_scalar();
    };
    const std::vector<ir::Index> others = b.indices();
    auto other = others.begin();
    return std::ranges::any_of(a.indices(), [&](const ir::Index& x) {
      const ir::Index& y = *other++;
      return follows_slice(a, x) && follows_slice(b, y) && x.base == y.base && x.step == y.step;
    });
  }

  void check_stores(const std::vector<Op*>& stores, const std::vector<Op*>& sinks) {
    for (Op* sink : sinks) {
      std::vector<Op*> ops = recipe_of(sink);
      ops.push_back(sink);
      for (Op* op : ops) {
        if (op->kind != OpKind::Load && op->kind != OpKind::Store) continue;
        for (Op* store : stores) is_sound_ &= op == store || pieces_are_apart({op}, {store});
      }
    }
  }

  void note_write(int storage) {
    for (Op* load : wide_loads_) {
      if (storage_of(load) == storage) overwritten_.insert(load);
    }
  }

  void flush(Segment& segment, ir::Region& region) {
    std::vector<Op*>& last = segment.stage(segment.store_stage).sinks;
    last.insert(last.end(), segment.stores.begin(), segment.stores.end());
    check_stores(segment.stores, last);
    for (const Stage& stage : segment.stages) {
      region.ops.insert(region.ops.end(), stage.ops.begin(), stage.ops.end());
      if (stage.sinks.empty()) continue;
      Builder builder(kernel_, region.ops, stage.sinks[0]->loc);
      LoopWriter(builder, slice_, tile_).write(stage.sinks);
    }
    for (Op* store : segment.stores) note_write(storage_of(store));
    segment = {};
  }

  /// Whether the loops so far must run before `op`, which is not a sink.
  bool must_wait(Op* op, const std::set<int>& touched, const Segment& segment) const {
    const auto is_in = [](const std::set<int>& storages) {
      return [&storages](Op* access) { return storages.contains(storage_of(access)); };
    };
    return std::ranges::any_of(segment.stores, is_in(touched)) ||
           std::ranges::any_of(wide_loads_, is_in(storages_written(op)));
  }

  static size_t earliest_stage(Op* op, const std::set<int>& touched, Segment& segment) {
    size_t stage = 0;
    ir::for_each_use(op,
                     [&](const Value* use) { stage = std::max(stage, segment.value_stages[use]); });
    for (const int storage : touched) stage = std::max(stage, segment.storage_stages[storage]);
    return stage;
  }

  void place_sink(Op* op, size_t stage, Segment& segment) {
    for (const Op* step : recipe_of(op)) is_sound_ &= can_repeat(step, op);
    (op->kind == OpKind::Store ? segment.stores : segment.stage(stage).sinks).push_back(op);
    segment.store_stage = std::max(segment.store_stage, stage);
  }

  void tile(ir::Region& region) {
    Segment segment;
    for (Op* op : std::exchange(region.ops, {})) {
      const bool is_wide = has_axis(op, slice_);
      const bool is_sink = is_wide && (op->results.empty() || !has_axis(op->result(), slice_));
      const std::set<int> touched = storages_touched(op);
      if (!is_sink && must_wait(op, touched, segment)) flush(segment, region);
      const size_t stage = earliest_stage(op, touched, segment);
      for (const Value* result : op->results)
        segment.value_stages[result] = stage + (is_sink ? 1 : 0);
      if (is_sink) {
        place_sink(op, stage, segment);
      } else if (!is_wide) {
        segment.stage(stage).ops.push_back(op);
        for (const int storage : touched) segment.storage_stages[storage] = stage;
        for (const int storage : storages_written(op)) note_write(storage);
        for (ir::Region& inner : op->regions) tile(inner);
      } else if (op->kind == OpKind::Load) {
        wide_loads_.push_back(op);
      }
    }
    flush(segment, region);
  }

  ir::Kernel& kernel_;
  Axis* slice_;
  Axis* tile_;
  const ir::Uses uses_;
  const std::set<int> written_;
  std::vector<Op*> wide_loads_;
  std::unordered_set<const Op*> overwritten_;  // Wide loads that would now give something else.
  bool is_sound_ = true;
};

Axis* try_to_tile(ir::Kernel& kernel, Axis* slice) {
  split_off_weights(kernel, slice);
  return SliceTiler(kernel, slice).run();
}

}  // namespace

Axis* tile_slice(ir::Kernel& kernel, Axis* axis) {
  if (!is_divisible(kernel, axis)) return nullptr;
  ir::Kernel trial = kernel.clone();
  const auto place = std::find(kernel.axes.begin(), kernel.axes.end(), axis) - kernel.axes.begin();
  if (try_to_tile(trial, trial.axes.at(place)) == nullptr) return nullptr;
  Axis* tile = try_to_tile(kernel, axis);
  simplify(kernel);
  return tile;
}

}  // namespace deuteron
