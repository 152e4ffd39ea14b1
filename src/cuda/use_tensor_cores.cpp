#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "cuda/lowering.h"
#include "cuda/masks.h"
#include "cuda/tma.h"
#include "passes/access_facts.h"
#include "passes/effects.h"
#include "passes/integer_facts.h"
#include "passes/simplify.h"
#include "schedule/dot_chains.h"
#include "support/math.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

constexpr int64_t kMostBoxRows = 256;
constexpr int64_t kLeastStages = 3;
constexpr int64_t kWgmmaSpareRegisters = 32;

/// The values that one is computed from. Of those of a loop or a branch, only its own count.
std::vector<Value*> inputs_of(const Value* value) {
  const Op* op = value->def != nullptr ? value->def : value->owner;
  if (op == nullptr) return {};
  if (op->regions.empty() || op->kind == OpKind::Parallel) return op->operands;
  const bool is_loop = op->kind == OpKind::For;
  std::vector<Value*> inputs(op->operands.begin(), op->operands.begin() + (is_loop ? 2 : 1));
  for (size_t i = 0; i < op->results.size(); ++i) {
    if (value != op->results[i] && !(is_loop && value == op->regions[0].args[2 + i])) continue;
    if (is_loop) inputs.push_back(op->operands[2 + i]);
    for (const Region& region : op->regions) inputs.push_back(region.yields[i]);
  }
  return inputs;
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
    const std::vector<Value*> inputs = inputs_of(next);
    pending.insert(pending.end(), inputs.begin(), inputs.end());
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
        written_(storages_written(kernel.root)),
        left_(mapping_.row_dim()),
        flat_loops_(lowering.flat_loops) {}

  void run() {
    std::vector<Op*> dots = ops_of_kind(kernel_.root, OpKind::Dot);
    std::erase_if(dots, [&](const Op* dot) { return !mapping_.on_tensor_cores(dot); });
    if (dots.empty()) return;
    for (Op* dot : dots) plan(dot);
    for (const Op* dot : dots) plan_chain(uses().parent(dot), dots);
    for (Op* dot : dots) group_loads(dot);
    const auto is_in_registers = [&](const Op* dot) { return dots_.at(dot)[left_].in_registers; };
    if (left_ == 1 && std::ranges::all_of(dots, is_in_registers) &&
        reads_along(dots[0]->result()->type.axes[1]))
      lowering_.mapping.interleave_rows();
    for (const Access access : accesses_under(kernel_.root)) {
      if (access.is_store() || only_adds(access, uses())) plan_store(access);
    }
    if (lowering_.schedule.wgmma) plan_epilogue_loads(dots);

    rewrite(kernel_, [&](Op* op, Builder& builder, ValueMap& map) {
      for (const auto& loads : takes_before_[op]) take(builder, loads);
      const auto load = ring_loads_.find(op);
      if (load == ring_loads_.end() || !load->second.is_read_by_threads) return false;
      map.set(op->result(), read(builder, op));
      return true;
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
    std::set<int> k_dims;  // For the dots that read the slot themselves.
    bool is_read_by_threads = false;
    bool has_ring = false;
    Value* tile = nullptr;
  };
  struct Operand {
    Op* ring_load = nullptr;
    int k = 0;
    bool in_registers = false;
  };

  const Uses& uses() const { return masks_.uses(); }

  /// A producer has no tiles, and must not race with the kernel's stores.
  bool producer_can_compute(Value* scalar) const {
    return !any_origin(scalar, [&](Value* value) -> std::optional<bool> {
      const Op* op = value->def != nullptr ? value->def : value->owner;
      if (!value->is_scalar() || (op != nullptr && op->has("endless"))) return true;
      const bool safe =
          op == nullptr || is_pointwise(op->kind) || op->kind == OpKind::ClusterRank ||
          (op->kind >= OpKind::Parallel && op->kind <= OpKind::If) ||
          (op->kind == OpKind::Load && !written_.contains(Access{value->def}.tensor()->storage));
      return safe ? std::nullopt : std::optional(true);
    });
  }

  bool producer_can_reach(const Op* load) const {
    std::vector<Value*> needed(load->operands.begin(), load->operands.end() - 1);
    for (Op* outer = uses().parent(load); outer != kernel_.root; outer = uses().parent(outer)) {
      if (outer->has("endless")) return false;
      needed.push_back(outer->operands[0]);
      if (outer->kind == OpKind::For) needed.push_back(outer->operands[1]);
    }
    return std::ranges::all_of(needed, [&](Value* value) { return producer_can_compute(value); });
  }

  /// Plans a ring for a load, and gives null if it can have none.
  RingLoad* ring_for(Op* op) {
    const Access load{op};
    auto tma = match_tma(kernel_, load);
    if (!lowering_.schedule.tma || !tma || written_.contains(load.tensor()->storage) ||
        !producer_can_reach(op)) {
      return nullptr;
    }
    const std::vector<Axis*>& axes = load.value()->type.axes;
    const int64_t rows = axes.size() == 2 ? mapping_.lanes(axes[1 - tma->fast_dim]) : 1;
    if (rows > kMostBoxRows) return nullptr;
    tma->map.box[1] = static_cast<int>(rows);
    return &ring_loads_.try_emplace(op, RingLoad{*tma}).first->second;
  }

  /// Whether `wgmma` can read an operand just as TMA brings it in.
  bool is_direct(const DotSource& source, const Op* dot) const {
    if (!source.is_direct() || source.is_masked || !masks_only_the_outside({source.value->def}))
      return false;
    // Only k is cleared of what TMA brings into masked lanes.
    const std::vector<Axis*>& axes = source.value->type.axes;
    return masks_.is_same(axes[0], source.value->def, dot) &&
           masks_.is_same(axes[1], source.value->def, dot) &&
           !masks_.is_carried(axes[1 - source.k], dot);
  }

  /// Plans rings for the loads, in a dot's own loop, from which the threads compute an operand.
  /// Gives whether there are any.
  bool plan_reads(Value* operand, const Op* dot) {
    if (uses().parent(dot)->kind != OpKind::For) return false;
    bool found = false;
    any_origin(operand, [&](Value* value) -> std::optional<bool> {
      Op* op = value->def;
      if (value->is_scalar() || op == nullptr || uses().parent(op) != uses().parent(dot))
        return false;
      if (op->kind != OpKind::Load)
        return op->kind < OpKind::Load ? std::nullopt : std::optional(false);
      if (RingLoad* ring = ring_for(op)) found = ring->is_read_by_threads = true;
      return false;
    });
    return found;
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

  /// Whether threads read a ring's tile that is contiguous along an axis.
  bool reads_along(const Axis* axis) const {
    return std::ranges::any_of(ring_loads_, [&](const auto& entry) {
      const Type& type = entry.first->result()->type;
      return entry.second.is_read_by_threads && type.rank() == 2 &&
             type.axes[entry.second.tma.fast_dim] == axis;
    });
  }

  void check_size(const Op* dot) const {
    const std::vector<Axis*>& axes = dot->result()->type.axes;
    // A scan pads its axis to a power of two, which three warpgroups cannot share out.
    if (mapping_.column_parts(axes) > 2)
      throw Unfit{"the rows of a dot do not divide among the warpgroups", dot->loc};
    const int64_t columns = mapping_.lanes(axes[1 - left_]);
    if (columns > kWgmmaMaxColumns) {
      throw Unfit{fmt("wgmma takes at most {} columns", kWgmmaMaxColumns), dot->loc};
    }
    // An instruction's operands must fit the registers that a thread starts with.
    const CudaSchedule& schedule = lowering_.schedule;
    if ((schedule.wgmma ? columns / 2 + kWgmmaSpareRegisters : 0) > schedule.first_registers() ||
        mapping_.lanes(axes[left_]) * columns > int64_t{kMostThreadRegisters} * schedule.threads) {
      throw Unfit{"a dot's result is too large for the registers", dot->loc};
    }
  }

  void plan(Op* dot) {
    check_size(dot);
    std::array<Operand, 2> operands;
    for (const int i : {0, 1}) {
      const DotSource source(dot, i);
      if (RingLoad* ring = is_direct(source, dot) ? ring_for(source.value->def) : nullptr) {
        operands[i] = {source.value->def, source.k};
        ring->k_dims.insert(source.k);
        continue;
      }
      Value* tile = dot->operands[i];
      // No few shuffles take an accumulator to the layout of a 32-bit operand.
      const bool stays = follows_dot(tile, uses().parent(dot))
                             ? tile->dtype() != DType::F32
                             : dot_origin(tile) != DotOrigin::Transposed && plan_reads(tile, dot);
      const bool has_own_rows = mapping_.column_parts(dot->result()->type.axes) == 1;
      operands[i] = {nullptr, 1 - i, i == left_ && stays && has_own_rows};
    }
    dots_[dot] = operands;
  }

  /// In a long chain, most slots are held to the end anyway, and registers are short. So its
  /// vectors come by a ring too, and all its loads that stand in one region share that ring.
  void plan_chain(Op* owner, const std::vector<Op*>& dots) {
    if (owner->regions.size() != 1 || !is_long_chain(owner->regions[0])) return;
    std::set<const Op*> loads;
    for (const Op* dot : dots) {
      if (uses().parent(dot) != owner) continue;
      for (const Operand& operand : dots_.at(dot)) loads.insert(operand.ring_load);
    }
    for (Op* op : owner->regions[0].ops) {
      if (op->kind != OpKind::Load || op->result()->type.rank() != 1 || !repeats(op)) continue;
      if (RingLoad* ring = ring_for(op)) {
        ring->is_read_by_threads = true;
        loads.insert(op);
      }
    }
    for (Op* outer = owner; outer != nullptr; outer = uses().parent(outer)) {
      for (Region& region : outer->regions) join_loads(region, loads);
    }
  }

  /// Takes those of `loads` whose indices need no more than scalar arithmetic at the first of them.
  void join_loads(Region& region, const std::set<const Op*>& loads) {
    const auto is_open = [&](const Op* op) {
      return loads.contains(op) && !ring_loads_.at(op).has_ring;
    };
    const auto first = std::ranges::find_if(region.ops, is_open);
    if (first == region.ops.end()) return;
    Op* place = *first;
    std::set<const Op*> late;
    for (auto next = first; next != region.ops.end(); ++next) {
      Op* op = *next;
      const bool is_ready = std::ranges::none_of(
          op->operands, [&](const Value* x) { return x->is_scalar() && late.contains(x->def); });
      if (!is_ready || !is_pointwise(op->kind) || !op->result()->is_scalar()) late.insert(op);
      if (!is_ready || !is_open(op)) continue;
      ring_loads_.at(op).has_ring = true;
      if (op == place) takes_before_[place].emplace_back();
      takes_before_[place].back().push_back(op);
    }
    std::stable_partition(first, region.ops.end(),
                          [&](const Op* op) { return !late.contains(op); });
  }

  /// The loads that only one dot needs, at one place, share a ring, and so its barriers.
  void group_loads(Op* dot) {
    std::set<const Op*> places;
    for (const Operand& operand : dots_.at(dot)) {
      if (operand.ring_load == nullptr) continue;
      RingLoad& planned = ring_loads_.at(operand.ring_load);
      if (planned.is_read_by_threads || std::exchange(planned.has_ring, true)) continue;
      Op* place = dot;
      while (uses().parent(place) != uses().parent(operand.ring_load)) place = uses().parent(place);
      auto& rings = takes_before_[place];
      if (places.insert(place).second) rings.emplace_back();
      rings.back().push_back(operand.ring_load);
    }
  }

  int64_t ring_bytes(const Op* load) const {
    Type type = load->result()->type;
    type.layout = mapping_.shared(type, ring_loads_.at(load).tma.fast_dim, true);
    return shared_bytes(type);
  }

  /// Whether an op runs many times for one work item.
  bool repeats(const Op* op) const {
    for (const Op* outer = uses().parent(op); outer != nullptr; outer = uses().parent(outer)) {
      if (outer->kind == OpKind::For && std::ranges::count(flat_loops_, outer) == 0) return true;
    }
    return false;
  }

  /// A load of a whole tile of the result, beside the loop that sums it, gets a ring too, and so
  /// arrives while the loop runs. That must leave the loop's own rings deep enough.
  void plan_epilogue_loads(const std::vector<Op*>& dots) {
    const CudaSchedule& schedule = lowering_.schedule;
    int64_t room = lowering_.target.smem_bytes / schedule.resident - kSharedBytesPerBlock -
                   int64_t{schedule.threads} / kWarpThreads * kStagingBytes;
    for (const auto& [load, planned] : ring_loads_) room -= kLeastStages * ring_bytes(load);
    for (Op* load : ops_of_kind(kernel_.root, OpKind::Load)) {
      const auto is_beside = [&](const Op* dot) {
        const Op* loop = uses().parent(dot);
        return repeats(dot) && uses().parent(loop) == uses().parent(load) &&
               dot->result()->type.axes == load->result()->type.axes;
      };
      if (ring_loads_.contains(load) || repeats(load) || std::ranges::none_of(dots, is_beside))
        continue;
      RingLoad* ring = ring_for(load);
      if (ring == nullptr) continue;
      ring->is_read_by_threads = true;
      if (ring_bytes(load) <= room) {
        room -= ring_bytes(load);
      } else {
        ring_loads_.erase(load);
      }
    }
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

  /// Whether TMA leaves out the masked lanes of a dimension by itself.
  bool is_clipped(Access access, int dim) const {
    const Axis* axis = access.value()->type.axes[dim];
    return ends_with_tensor(access, dim, uses().range_of(axis, access.op), mapping_.lanes(axis));
  }

  void plan_store(Access store) {
    auto tma = match_tma(kernel_, store);
    const DType dtype = store.tensor()->dtype;
    const bool adds = store.is_atomic();
    if (!lowering_.schedule.tma || !lowering_.target.is_hopper() || !tma || tma->fast_dim != 1 ||
        left_ != 0 || !masks_only_the_outside(store) ||
        (adds ? dtype != DType::F32 : !is_half(dtype)) || !is_accumulator(store.value()))
      return;
    // Nothing orders a TMA store with other accesses, or with a release.
    for (const Op* atomic : ops_of_kind(kernel_.root, OpKind::Atomic)) {
      if (atomic->get<std::string>("order") != "relaxed") return;
    }
    const auto commutes = [&](Access other) { return adds && only_adds(other, uses()); };
    if (!std::ranges::all_of(others_to_its_memory(kernel_, uses(), store), commutes)) return;
    for (const Op* outer = uses().parent(store.op); outer != kernel_.root;
         outer = uses().parent(outer)) {
      if (outer->kind == OpKind::For && !adds && !moves_with(store, outer)) return;
    }
    const std::vector<Axis*>& axes = store.value()->type.axes;
    const int64_t written = round_up(mapping_.lanes(axes[1]), panel_columns(dtype));
    const int64_t parts = mapping_.column_parts(axes);
    if (parts > 1 && mapping_.lanes(axes[1]) % (parts * panel_columns(dtype)) != 0) return;
    if (!ends_with_tensor(store, 1, uses().range_of(axes[1], store.op), written)) return;
    if (!adds && !is_clipped(store, 0) && mapping_.lanes(axes[0]) != axes[0]->block) return;
    tma->map.box[1] = kWarpRows;
    stores_.emplace(store.op, *tma);
  }

  int add_map(const TensorMapSpec& map) {
    constexpr size_t kMostMaps = 240;  // Of 128 bytes each; a kernel has 32764 for its parameters.
    if (lowering_.target.is_hopper() && lowering_.maps.size() == kMostMaps)
      throw Unfit{"its tensor maps would not fit in its parameters"};
    lowering_.maps.push_back(map);
    return static_cast<int>(lowering_.maps.size()) - 1;
  }

  /// A load's coordinates as they are now: `rewrite` has replaced its operands since it was
  /// planned.
  std::vector<Value*> coordinates(Builder& builder, Op* access) const {
    std::vector<Value*> values = match_tma(kernel_, {access}).value().coordinates;
    for (Value*& value : values) value = builder.cast(value, DType::I32);
    return values;
  }

  /// Loops that run one after the other, or in different branches, can use one ring.
  int64_t place_ring(const Ring& ring, const Op* loop) {
    const auto is_alike = [](const Type& a, const Type& b) {
      return a.dtype == b.dtype && a.layout == b.layout;
    };
    const auto overlaps = [&](const Op* other) {
      return other == loop || uses().is_inside(other, loop) || uses().is_inside(loop, other);
    };
    size_t number = 0;
    for (; number < lowering_.rings.size(); ++number) {
      const Ring& other = lowering_.rings[number];
      if (other.in_loop == ring.in_loop && other.is_read_by_threads == ring.is_read_by_threads &&
          std::ranges::equal(other.tiles, ring.tiles, is_alike) &&
          std::ranges::none_of(ring_users_[number], overlaps)) {
        break;
      }
    }
    if (number == lowering_.rings.size()) lowering_.rings.push_back(ring);
    ring_users_[number].push_back(loop);
    return static_cast<int64_t>(number);
  }

  void take(Builder& builder, const std::vector<Op*>& loads) {
    Ring ring{join(loads, "_", [](Op* load) { return Access{load}.tensor()->name; })};
    ring.in_loop = repeats(loads[0]);
    std::vector<Value*> operands;
    for (Op* load : loads) {
      for (Value* coordinate : coordinates(builder, load)) operands.push_back(coordinate);
    }
    Op* op = builder.op(OpKind::RingTake, operands);
    Ints maps;
    for (Op* load : loads) {
      RingLoad& planned = ring_loads_.at(load);
      Type type = load->result()->type;
      type.layout = mapping_.shared(type, planned.tma.fast_dim, true);
      ring.tiles.push_back(type);
      ring.is_read_by_threads |= planned.is_read_by_threads;
      maps.push_back(add_map(planned.tma.map));
      planned.tile = kernel_.add_result(op, type, Access{load}.tensor()->name + "_tile");
      for (const int k : planned.k_dims) {
        if (is_clipped({load}, k)) continue;
        builder.op(OpKind::ClearTail, {planned.tile, masks_.valid(builder, type.axes[k], load)},
                   {{"dim", int64_t{k}}});
      }
    }
    op->attrs = {{"ring", place_ring(ring, uses().parent(loads[0]))}, {"maps", maps}};
  }

  /// What a load gives, by way of a ring: its own, unless it has joined another.
  Value* read(Builder& builder, Op* op) {
    const Access load{op};
    const Type& type = load.value()->type;
    if (ring_loads_.at(op).tile == nullptr) take(builder, {op});
    Value* tile = builder.value(OpKind::FromShared, {ring_loads_.at(op).tile}, type);
    tile->name = load.value()->name;
    for (int dim = 0; dim < type.rank(); ++dim) {
      if (!is_clipped(load, dim)) tile = masks_.fill(builder, tile, dim, int64_t{0}, op);
    }
    if (masks_only_the_outside(load)) return tile;
    return builder.pointwise(OpKind::Select,
                             {load.mask(), tile, kernel_.constant(type.dtype, int64_t{0})});
  }

  Value* operand_of(Builder& builder, Op* dot, int i) {
    const Operand& planned = dots_.at(dot)[i];
    if (planned.ring_load != nullptr) return ring_loads_.at(planned.ring_load).tile;
    Value* tile = masks_.dot_operand(builder, dot, i);
    if (planned.in_registers) return tile;
    Type type = tile->type;
    const int fast_dim =
        dot_origin(tile) == DotOrigin::Transposed ? left_ : fast_dim_of(dot->operands[i]);
    type.layout = mapping_.shared(type, is_half(type.dtype) ? fast_dim : planned.k, true);
    return builder.value(OpKind::ToShared, {tile}, type, {{"async", int64_t{1}}});
  }

  Value* start_dot(Builder& builder, Op* dot) {
    const std::array<Operand, 2>& planned = dots_.at(dot);
    Value* left = operand_of(builder, dot, left_);
    Value* right = operand_of(builder, dot, 1 - left_);
    Value* acc = dot->operands[2];
    Value* zero = kernel_.constant(acc->dtype(), int64_t{0});
    const bool is_zero = acc->is(OpKind::Broadcast) && acc->def->operands[0] == zero;
    const bool adds_later = !is_zero && lowering_.schedule.wgmma && is_promoted(kernel_, dot);
    Value* result = builder.value(
        OpKind::Wgmma, {left, right, is_zero || adds_later ? zero : acc}, dot->result()->type,
        {{"a_k", int64_t{planned[left_].k}}, {"b_k", int64_t{planned[1 - left_].k}}});
    if (adds_later) result = builder.pointwise(OpKind::Add, {acc, result});
    result->name = dot->result()->name;
    return result;
  }

  /// The dimension along which the tile's loads, if it has any, are contiguous.
  static int fast_dim_of(const Value* tile) {
    const Op* def = tile->def;
    if (def == nullptr || tile->type.rank() != 2) return 1;
    if (def->kind == OpKind::FromShared) return def->operands[0]->type.layout->slots[0].dim;
    if (def->kind == OpKind::Load) return contiguous_dim({tile->def}) == 0 ? 0 : 1;
    const auto source =
        std::ranges::find(def->operands, 2, [](Value* x) { return x->type.rank(); });
    if (source == def->operands.end()) return 1;
    if (def->kind == OpKind::Broadcast)
      return static_cast<int>(def->get<Ints>("dims")[fast_dim_of(*source)]);
    return is_pointwise(def->kind) ? fast_dim_of(*source) : 1;
  }

  /// Whether TMA can store the tile at hand; null if it always can. It cannot leave out the last
  /// rows of a loop, and it faults at a start before the tensor.
  Value* suits_tma(Builder& builder, Access store) {
    Value* suits = nullptr;
    const auto require = [&](OpKind comparison, Value* a, Value* b) {
      Value* holds = builder.pointwise(comparison, {a, b});
      suits = suits == nullptr ? holds : builder.pointwise(OpKind::And, {suits, holds});
    };
    if (store.is_store() && !is_clipped(store, 0)) {
      const Axis* rows = store.value()->type.axes[0];
      require(OpKind::Eq, masks_.valid(builder, rows, store.op),
              kernel_.constant(DType::I32, rows->block));
    }
    if (masks_only_the_outside(store, Outside::FarEnd)) return suits;
    for (const Index& index : store.indices()) {
      if (index.dim >= 0 && known_bounds(index.base).low < 0)
        require(OpKind::Le, kernel_.constant(index.base->dtype(), int64_t{0}), index.base);
    }
    return suits;
  }

  /// The threads store a tile that does not suit TMA. Where rows end inside the tensor, as a
  /// group's do, a sum adds -0 to those beyond, which changes no number.
  void store(Builder builder, Op* op) {
    if (Value* suits = suits_tma(builder, {op})) {
      Op* branch = builder.begin_if(suits);
      branch->regions[1].ops.push_back(op);
      builder = builder.inside(branch->regions[0]);
    }
    Value* tile = Access{op}.value();
    Attributes attrs{{"map", int64_t{add_map(stores_.at(op).map)}}};
    if (Access{op}.is_atomic()) {
      attrs["adds"] = int64_t{1};
      if (!is_clipped({op}, 0)) tile = masks_.fill(builder, tile, 0, -0.0, op);
    }
    std::vector<Value*> operands = coordinates(builder, op);
    operands.push_back(tile);
    builder.op(OpKind::TmaStore, operands, attrs);
  }

  /// An operand that a loop does not change goes to shared memory once, before the loop.
  void hoist_shared_operands() {
    rewrite(kernel_, [&](Op* loop, Builder& builder, ValueMap&) {
      if (loop->kind != OpKind::For || std::ranges::count(flat_loops_, loop) > 0) return false;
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
  int left_;  // The operand that `wgmma` takes as its left one.
  const std::vector<Op*>& flat_loops_;
  std::map<size_t, std::vector<const Op*>> ring_users_;  // The ops whose regions take from each.
  std::map<const Op*, std::array<Operand, 2>> dots_;
  std::map<const Op*, RingLoad> ring_loads_;
  std::map<const Op*, std::vector<std::vector<Op*>>> takes_before_;
  std::map<const Op*, TmaAccess> stores_;
};

}  // namespace

int64_t Ring::slot_bytes() const {
  int64_t bytes = 0;
  for (const Type& tile : tiles) bytes += shared_bytes(tile);
  return bytes;
}

int64_t Ring::filled_bytes() const {
  int64_t bytes = 0;
  for (const Type& tile : tiles) bytes += tile.layout->slot_count() * size_bytes(tile.dtype);
  return bytes;
}

void use_tensor_cores(Kernel& kernel, Lowering& lowering) {
  TensorCorePass(kernel, lowering).run();
}

}  // namespace deuteron::cuda
