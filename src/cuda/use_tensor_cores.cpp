#include <algorithm>
#include <map>
#include <set>

#include "cuda/lowering.h"
#include "cuda/masks.h"
#include "cuda/tma.h"
#include "passes/access_facts.h"
#include "passes/effects.h"
#include "passes/simplify.h"
#include "support/math.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

constexpr int64_t kMostBoxRows = 256;
constexpr int64_t kWgmmaSpareRegisters = 32;

/// A dot's operand with any transposes peeled off, and the place of k in it.
struct Source {
  Value* value;
  int k;
};

Source source_of(const Op* dot, int operand) {
  Source source{dot->operands[operand], 1 - operand};
  while (source.value->is(OpKind::Broadcast) && source.value->def->operands[0]->type.rank() == 2) {
    if (source.value->def->get<Ints>("dims")[0] == 1) source.k = 1 - source.k;
    source.value = source.value->def->operands[0];
  }
  return source;
}

/// Whether `test` holds for a value or for one that it is computed from. `test` may return
/// nothing to look at the operands of the value's op instead.
bool any_origin(Value* value, const std::function<std::optional<bool>(Value*)>& test) {
  std::set<Value*> seen;
  for (std::vector<Value*> pending{value}; !pending.empty();) {
    Value* next = pending.back();
    pending.pop_back();
    if (!seen.insert(next).second) continue;
    const std::optional<bool> verdict = test(next);
    if (verdict == true) return true;
    if (verdict) continue;
    const Op* source = next->def != nullptr ? next->def : next->owner;
    if (next->def != nullptr) {
      pending.insert(pending.end(), source->operands.begin(), source->operands.end());
      for (const Region& region : source->regions) {
        pending.insert(pending.end(), region.yields.begin(), region.yields.end());
      }
    } else if (source != nullptr) {
      for (const Range& range : ranges(source))
        pending.insert(pending.end(), {range.begin, range.end});
    }
  }
  return false;
}

class TensorCorePass {
 public:
  TensorCorePass(Kernel& kernel, Lowering& lowering)
      : kernel_(kernel),
        lowering_(lowering),
        mapping_(lowering.mapping),
        masks_(kernel, mapping_),
        written_(storages_written(kernel.root)) {}

  void run() {
    for (Op* dot : ops_of_kind(kernel_.root, OpKind::Dot)) {
      if (mapping_.on_tensor_cores(dot)) plan(dot);
    }
    if (dots_.empty()) return;
    for (Op* store : ops_of_kind(kernel_.root, OpKind::Store)) plan_store({store});
    rewrite(kernel_, [&](Op* op, Builder& builder, ValueMap&) {
      for (const auto& loads : takes_before_[op]) take(builder, loads);
      return false;
    });
    rewrite(kernel_, [&](Op* op, Builder& builder, ValueMap& map) {
      if (dots_.contains(op)) map.set(op->result(), start_dot(builder, op));
      if (stores_.contains(op)) store(builder, op);
      return dots_.contains(op) || stores_.contains(op);
    });
    hoist_shared_operands();
    remove_dead_code(kernel_);
  }

 private:
  struct RingLoad {
    TmaAccess tma;
    std::set<int> k_dims;
    Value* tile = nullptr;
  };
  struct Operand {
    Op* ring_load = nullptr;
    int k = 0;
    bool in_registers = false;
  };

  const Uses& uses() const { return masks_.uses(); }

  /// A producer has no tiles and no carried values, and must not race with the kernel's stores.
  bool producer_can_compute(Value* scalar) const {
    return !any_origin(scalar, [&](Value* value) -> std::optional<bool> {
      if (!value->is_scalar()) return true;
      if (value->owner != nullptr && value->owner->kind == OpKind::For) {
        const Range range = Loop{value->owner}.range();
        if (value != range.position && value != range.stop) return true;
      }
      if (value->def == nullptr || is_pointwise(value->def->kind)) return std::nullopt;
      const bool safe =
          value->is(OpKind::Load) && !written_.contains(Access{value->def}.tensor()->storage);
      return safe ? std::nullopt : std::optional(true);
    });
  }

  bool producer_can_reach(const Op* load) const {
    std::vector<Value*> needed = load->operands;
    for (Op* outer = uses().parent(load); outer != kernel_.root; outer = uses().parent(outer)) {
      if (outer->has("endless")) return false;
      needed.push_back(outer->operands[0]);
      if (outer->kind == OpKind::For) needed.push_back(outer->operands[1]);
    }
    return std::ranges::all_of(needed, [&](Value* value) { return producer_can_compute(value); });
  }

  std::optional<TmaAccess> ring_access(const Source& source, const Op* dot) const {
    if (!lowering_.schedule.tma || !source.value->is(OpKind::Load)) return std::nullopt;
    const Access load{source.value->def};
    auto tma = match_tma(kernel_, load);
    if (!tma || written_.contains(load.tensor()->storage) || !producer_can_reach(load.op)) {
      return std::nullopt;
    }
    const std::vector<Axis*>& axes = source.value->type.axes;
    const int64_t rows = mapping_.lanes(axes[1 - tma->fast_dim]);
    // Only k is cleared of what TMA brings into masked lanes.
    const bool masks_agree = masks_.is_same(axes[0], load.op, dot) &&
                             masks_.is_same(axes[1], load.op, dot) &&
                             !masks_.is_carried(axes[1 - source.k], dot);
    if (rows > kMostBoxRows || !masks_agree) return std::nullopt;
    tma->map.box[1] = static_cast<int>(rows);
    return tma;
  }

  /// Whether a tile is computed, in registers, from a dot that stands in `region_owner`.
  bool follows_dot(Value* tile, const Op* region_owner) const {
    return any_origin(tile, [&](Value* value) -> std::optional<bool> {
      if (value->type.rank() != 2 || value->def == nullptr) return false;
      if (value->is(OpKind::Dot))
        return dots_.contains(value->def) && uses().parent(value->def) == region_owner;
      if (value->is(OpKind::Broadcast) || value->is(OpKind::Load) || value->is(OpKind::Reshape) ||
          value->is(OpKind::Extract))
        return false;
      return std::nullopt;
    });
  }

  void plan(Op* dot) {
    if (mapping_.lanes(dot->result()->type.axes[1]) > kWgmmaMaxColumns) {
      throw Unfit{fmt("wgmma takes at most {} columns", kWgmmaMaxColumns), dot->loc};
    }
    // An instruction's operands must fit the registers that a thread starts with.
    const int threads = lowering_.schedule.threads;
    const std::vector<Axis*>& axes = dot->result()->type.axes;
    const int64_t columns = mapping_.lanes(axes[1]);
    if (columns / 2 + kWgmmaSpareRegisters > starting_registers(threads / kWarpgroupThreads) ||
        mapping_.lanes(axes[0]) * columns > int64_t{kMostThreadRegisters} * threads) {
      throw Unfit{"a dot's result is too large for the registers", dot->loc};
    }
    std::array<Operand, 2> operands;
    std::map<Op*, size_t> groups;
    for (const int i : {0, 1}) {
      const Source source = source_of(dot, i);
      const auto tma = ring_access(source, dot);
      if (!tma) {
        operands[i] = {nullptr, 1 - i, i == 0 && follows_dot(dot->operands[0], uses().parent(dot))};
        continue;
      }
      Op* load = source.value->def;
      operands[i] = {load, source.k};
      const auto [entry, is_new] = ring_loads_.try_emplace(load, RingLoad{*tma});
      entry->second.k_dims.insert(source.k);
      if (!is_new) continue;
      // The loads that one dot needs at one place share a ring, and so its barriers.
      Op* place = dot;
      while (uses().parent(place) != uses().parent(load)) place = uses().parent(place);
      auto& rings = takes_before_[place];
      if (groups.try_emplace(place, rings.size()).second) rings.emplace_back();
      rings.back().push_back(load);
    }
    dots_[dot] = operands;
  }

  /// Whether a tile will have an accumulator's layout.
  bool is_accumulator(Value* tile) const {
    return any_origin(tile, [&](Value* value) -> std::optional<bool> {
      if (value->type.axes != tile->type.axes || value->def == nullptr) return false;
      if (value->is(OpKind::Dot)) return dots_.contains(value->def);
      const bool passes_layout = is_pointwise(value->def->kind) || !value->def->regions.empty();
      return passes_layout ? std::nullopt : std::optional(false);
    });
  }

  void plan_store(Access store) {
    auto tma = match_tma(kernel_, store);
    if (!lowering_.schedule.tma || !tma || tma->fast_dim != 1 || !is_accumulator(store.value()))
      return;
    // Nothing orders a TMA store with other accesses, or with a release.
    for (const Op* atomic : ops_of_kind(kernel_.root, OpKind::Atomic)) {
      if (atomic->get<std::string>("order") != "relaxed") return;
    }
    const auto shares_memory = [&](Access other) {
      return other.op != store.op && other.tensor()->storage == store.tensor()->storage;
    };
    if (std::ranges::any_of(accesses_under(kernel_.root), shares_memory)) return;
    for (const Op* outer = uses().parent(store.op); outer != kernel_.root;
         outer = uses().parent(outer)) {
      if (outer->kind == OpKind::For && !moves_with(store, outer)) return;
    }
    for (const int dim : {0, 1}) {
      const Axis* axis = store.value()->type.axes[dim];
      const int64_t written = round_up(mapping_.lanes(axis), dim == 1 ? kPanelColumns : 1);
      if (!ends_with_tensor(store, dim, uses().range_of(axis, store.op), written)) return;
    }
    tma->map.box[1] = kWarpRows;
    stores_.emplace(store.op, *tma);
  }

  int add_map(const TensorMapSpec& map) {
    lowering_.program.tensor_maps.push_back(map);
    return static_cast<int>(lowering_.program.tensor_maps.size()) - 1;
  }

  /// A load's coordinates as they are now: `rewrite` has replaced its operands since it was
  /// planned.
  std::vector<Value*> coordinates(Builder& builder, Op* access) const {
    std::vector<Value*> values = match_tma(kernel_, {access}).value().coordinates;
    for (Value*& value : values) value = builder.cast(value, DType::I32);
    return values;
  }

  void take(Builder& builder, const std::vector<Op*>& loads) {
    Ring ring{join(loads, "_", [](Op* load) { return Access{load}.tensor()->name; })};
    for (const Op* outer = uses().parent(loads[0]); outer != nullptr;
         outer = uses().parent(outer)) {
      ring.in_loop |= outer->kind == OpKind::For;
    }
    std::vector<Value*> operands;
    for (Op* load : loads) {
      for (Value* coordinate : coordinates(builder, load)) operands.push_back(coordinate);
    }
    Op* op = builder.op(OpKind::RingTake, operands, {{"ring", std::ssize(lowering_.rings)}});
    for (Op* load : loads) {
      RingLoad& planned = ring_loads_.at(load);
      Type type = load->result()->type;
      type.layout = mapping_.shared(type, planned.tma.fast_dim, true);
      ring.tiles.push_back({add_map(planned.tma.map), type});
      planned.tile = kernel_.add_result(op, type, Access{load}.tensor()->name + "_tile");
      for (const int k : planned.k_dims) {
        const Axis* axis = type.axes[k];
        if (ends_with_tensor({load}, k, uses().range_of(axis, load), mapping_.lanes(axis)))
          continue;
        builder.op(OpKind::ClearTail, {planned.tile, masks_.valid(builder, axis, load)},
                   {{"dim", int64_t{k}}});
      }
    }
    lowering_.rings.push_back(ring);
  }

  Value* start_dot(Builder& builder, Op* dot) {
    std::vector<Value*> operands;
    const std::array<Operand, 2>& planned = dots_.at(dot);
    for (const int i : {0, 1}) {
      if (planned[i].ring_load != nullptr) {
        operands.push_back(ring_loads_.at(planned[i].ring_load).tile);
        continue;
      }
      Value* tile = masks_.dot_operand(builder, dot, i);
      if (!planned[i].in_registers) {
        Type type = tile->type;
        type.layout = mapping_.shared(type, fast_dim_of(dot->operands[i]), true);
        tile = builder.value(OpKind::ToShared, {tile}, type, {{"async", int64_t{1}}});
      }
      operands.push_back(tile);
    }
    Value* acc = dot->operands[2];
    const bool is_zero = acc->is(OpKind::Broadcast) && acc->def->operands[0]->as_float() == 0.0;
    operands.push_back(is_zero ? acc->def->operands[0] : acc);
    Value* result = builder.value(OpKind::Wgmma, operands, dot->result()->type,
                                  {{"a_k", int64_t{planned[0].k}}, {"b_k", int64_t{planned[1].k}}});
    result->name = dot->result()->name;
    return result;
  }

  /// The dimension along which the tile's loads, if it has any, are contiguous.
  static int fast_dim_of(const Value* tile) {
    const Op* def = tile->def;
    if (def == nullptr || tile->type.rank() != 2) return 1;
    if (def->kind == OpKind::Load) return contiguous_dim({tile->def}) == 0 ? 0 : 1;
    const auto source =
        std::ranges::find(def->operands, 2, [](Value* x) { return x->type.rank(); });
    if (source == def->operands.end()) return 1;
    if (def->kind == OpKind::Broadcast)
      return static_cast<int>(def->get<Ints>("dims")[fast_dim_of(*source)]);
    return is_pointwise(def->kind) ? fast_dim_of(*source) : 1;
  }

  void store(Builder& builder, Op* op) {
    std::vector<Value*> operands = coordinates(builder, op);
    operands.push_back(Access{op}.value());
    builder.op(OpKind::TmaStore, operands, {{"map", int64_t{add_map(stores_.at(op).map)}}});
  }

  /// An operand that a loop does not change goes to shared memory once, before the loop.
  void hoist_shared_operands() {
    rewrite(kernel_, [&](Op* loop, Builder& builder, ValueMap&) {
      if (loop->kind != OpKind::For) return false;
      std::set<const Op*> staying;
      const auto varies = [&](const Value* value) {
        return value->owner == loop || staying.contains(value->def);
      };
      std::erase_if(loop->regions[0].ops, [&](Op* op) {
        const bool movable = is_pointwise(op->kind) || op->kind == OpKind::Iota ||
                             op->kind == OpKind::Broadcast || op->kind == OpKind::ToShared;
        if (movable && std::ranges::none_of(op->operands, varies)) {
          builder.append(op);
        } else {
          staying.insert(op);
        }
        return !staying.contains(op);
      });
      return false;
    });
  }

  Kernel& kernel_;
  Lowering& lowering_;
  const Mapping& mapping_;
  Masks masks_;
  std::set<int> written_;
  std::map<const Op*, std::array<Operand, 2>> dots_;
  std::map<const Op*, RingLoad> ring_loads_;
  std::map<const Op*, std::vector<std::vector<Op*>>> takes_before_;
  std::map<const Op*, TmaAccess> stores_;
};

}  // namespace

int64_t Ring::slot_bytes() const {
  int64_t bytes = 0;
  for (const Tile& tile : tiles) bytes += shared_bytes(tile.type);
  return bytes;
}

void use_tensor_cores(Kernel& kernel, Lowering& lowering) {
  TensorCorePass(kernel, lowering).run();
}

}  // namespace deuteron::cuda
