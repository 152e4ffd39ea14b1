#include "passes/fold_extracts.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "ir/rewrite.h"
#include "passes/affine_indices.h"
#include "passes/effects.h"
#include "passes/integer_facts.h"

namespace deuteron {
namespace {

using ir::Axis;
using ir::Builder;
using ir::Index;
using ir::Op;
using ir::OpKind;
using ir::Value;

constexpr int kMostRepeated = 24;  // Ops that are computed again to save one extract.

/// Which lanes of a source an extract takes, and the axes of its result.
struct Lanes {
  std::vector<Index> indices;
  std::vector<Axis*> axes;

  /// The same lanes of the tile that a broadcast with `dims` spreads.
  Lanes before_broadcast(const ir::Ints& dims) const {
    Lanes lanes{{}, axes};
    for (const int64_t dim : dims) lanes.indices.push_back(indices[dim]);
    return lanes;
  }

  bool keeps(const Value* source, int dim) const {
    const Index& index = indices[dim];
    return index.base->as_int() == 0 && index.step == 1 && index.dim >= 0 &&
           axes[index.dim] == source->type.axes[dim];
  }
};

/// Steps are kept so small that the product of two cannot overflow.
bool has_small_steps(const std::vector<Index>& indices) {
  return std::ranges::all_of(indices, [](const Index& index) {
    return index.step >= INT32_MIN && index.step <= INT32_MAX;
  });
}

bool is_affine(const std::vector<Index>& indices) {
  const auto is_scalar = [](const Index& index) { return index.base->is_scalar(); };
  return std::ranges::all_of(indices, is_scalar) && has_small_steps(indices);
}

/// The `dims` of the broadcast that the extract is, if it is one.
std::optional<ir::Ints> as_broadcast(const Value* source, const Lanes& lanes) {
  ir::Ints dims;
  for (int i = 0; i < source->type.rank(); ++i) {
    const int dim = lanes.indices[i].dim;
    if (!lanes.keeps(source, i) || std::ranges::count(dims, dim) > 0) return std::nullopt;
    dims.push_back(dim);
  }
  return dims;
}

/// The dimensions of the result along which its lanes may differ.
ir::Ints varying_dims(const Lanes& lanes) {
  ir::Ints dims = ir::dims_without(static_cast<int>(lanes.axes.size()), -1);
  if (!is_affine(lanes.indices)) return dims;
  std::erase_if(
      dims, [&](int64_t dim) { return std::ranges::count(lanes.indices, dim, &Index::dim) == 0; });
  return dims;
}

/// Those of `inner`, an access or an extract, for some lanes of its result.
std::vector<Index> composed_indices(Builder& builder, const Op* inner, const Lanes& lanes) {
  std::vector<Index> indices = ir::indices_of(inner);
  for (Index& index : indices) {
    if (index.dim < 0) continue;
    const Index& outer = lanes.indices[index.dim];
    index = {advance_index(builder, index.base, outer.base, index.step), outer.dim,
             outer.dim < 0 ? 1 : index.step * outer.step};
  }
  return indices;
}

Value* spell_index(Builder& builder, const Lanes& lanes, ir::DType dtype) {
  const Index& index = lanes.indices[0];
  Value* lane = index.base;
  if (index.dim >= 0) {
    Value* ramp = builder.iota(lanes.axes[index.dim], builder.kernel().index_dtype);
    lane =
        advance_index(builder, lane, builder.broadcast(ramp, lanes.axes, {index.dim}), index.step);
  }
  lane = builder.cast(lane, dtype);
  return lane->is_scalar() ? builder.splat(lane, lanes.axes) : lane;
}

class ExtractFolder {
 public:
  explicit ExtractFolder(ir::Kernel& kernel) : kernel_(kernel), uses_(kernel) {
    ir::walk(kernel.root, [&](const Op* op) {
      for (const ir::Region& region : op->regions) survey(region);
    });
  }

  bool run() {
    bool changed = false;
    ir::rewrite(kernel_, [&](Op* op, Builder& builder, ir::ValueMap& map) {
      if (op->kind != OpKind::Extract || has_layout(op)) return false;
      extract_ = op;
      Value* simpler =
          fold(builder, op->operands.back(), {ir::indices_of(op), op->result()->type.axes});
      if (simpler == nullptr) return false;
      if (simpler->name.empty() && simpler->def != nullptr) simpler->name = op->result()->name;
      map.set(op->result(), simpler);
      changed = true;
      return true;
    });
    return changed;
  }

 private:
  struct Place {
    const ir::Region* region = nullptr;
    size_t number = 0;
    size_t stale_from = SIZE_MAX;  // Of a load: the first op after it that may overwrite it.
  };

  void survey(const ir::Region& region) {
    std::map<int, std::vector<const Op*>> fresh_loads;
    for (size_t i = 0; i < region.ops.size(); ++i) {
      Op* op = region.ops[i];
      places_[op] = {&region, i};
      const auto expire = [&](int storage) {
        for (const Op* load : fresh_loads[storage]) places_[load].stale_from = i;
        fresh_loads.erase(storage);
      };
      std::ranges::for_each(storages_written(op), expire);
      if (has_fence(op)) {
        while (!fresh_loads.empty()) expire(fresh_loads.begin()->first);
      }
      if (op->kind == OpKind::Load) fresh_loads[ir::Access{op}.tensor()->storage].push_back(op);
      const auto is_extract = [](const Op* user) { return user->kind == OpKind::Extract; };
      if (ir::is_pointwise(op->kind) && std::ranges::all_of(uses_.of(op->result()), is_extract)) {
        only_extracted_.insert(op->result());
      }
    }
  }

  /// An extract may name lanes that do not exist, but a load would fault there.
  bool stays_inside(const Value* source, const Lanes& lanes, int dim) const {
    if (lanes.keeps(source, dim)) return true;
    const Axis* axis = source->type.axes[dim];
    const Index& index = lanes.indices[dim];
    const int64_t count = index.dim < 0 ? 1 : lanes.axes[index.dim]->block;
    if (count <= 0 || count > INT32_MAX || uses_.range_of(axis, extract_)) return false;
    const int64_t reach = index.step * (count - 1);
    const Bounds base = known_bounds(index.base);
    return base.low >= std::max<int64_t>(-reach, 0) &&
           base.high < axis->block - std::max<int64_t>(reach, 0);
  }

  /// Whether `op` sees the masks and the memory that the extract sees.
  bool is_repeatable(const Op* op) const {
    const auto there = places_.find(op);
    const Place& here = places_.at(extract_);
    return there != places_.end() && there->second.region == here.region &&
           there->second.stale_from > here.number;
  }

  bool can_reload(const Value* source, const Lanes& lanes) const {
    const ir::Access load{source->def};
    if (!is_repeatable(load.op) || !load.mask()->is_scalar() || !is_affine(load.indices()) ||
        !is_affine(lanes.indices)) {
      return false;
    }
    for (int dim = 0; dim < source->type.rank(); ++dim) {
      if (!stays_inside(source, lanes, dim)) return false;
    }
    return true;
  }

  /// Whether the lanes can be had without any extract, for at most `budget` ops.
  bool vanishes(const Value* source, const Lanes& lanes, int& budget) const {
    if (source->is_scalar() || as_broadcast(source, lanes)) return true;
    const Op* op = source->def;
    if (op == nullptr || --budget < 0) return false;
    if (op->kind == OpKind::Iota) return true;
    if (op->kind == OpKind::Load) return can_reload(source, lanes);
    if (op->kind == OpKind::Broadcast) {
      return vanishes(op->operands[0], lanes.before_broadcast(op->get<ir::Ints>("dims")), budget);
    }
    return ir::is_pointwise(op->kind) &&
           std::ranges::all_of(op->operands, [&](const Value* operand) {
             return vanishes(operand, lanes, budget);
           });
  }

  /// What is simpler than the extract itself, or null.
  Value* fold(Builder& builder, Value* source, const Lanes& lanes) {
    int budget = kMostRepeated;
    const bool is_computed = source->def != nullptr && ir::is_pointwise(source->def->kind);
    const bool may_repeat =
        !is_computed || only_extracted_.contains(source) || as_broadcast(source, lanes);
    if (may_repeat && vanishes(source, lanes, budget)) return recompute(builder, source, lanes);
    if (source->is(OpKind::Broadcast)) {
      const Lanes inner = lanes.before_broadcast(source->def->get<ir::Ints>("dims"));
      return builder.extract(source->def->operands[0], inner.indices, inner.axes);
    }
    if (source->is(OpKind::Extract) && is_repeatable(source->def) &&
        is_affine(ir::indices_of(source->def)) && has_small_steps(lanes.indices)) {
      return builder.extract(source->def->operands.back(),
                             composed_indices(builder, source->def, lanes), lanes.axes);
    }
    if (varying_dims(lanes).size() == lanes.axes.size()) return nullptr;
    return spread(builder, lanes,
                  [&](const Lanes& few) { return builder.extract(source, few.indices, few.axes); });
  }

  /// Calls `make` for the dimensions that vary, and broadcasts along the others.
  template <typename Make>
  static Value* spread(Builder& builder, const Lanes& lanes, Make make) {
    const ir::Ints dims = varying_dims(lanes);
    Lanes few{lanes.indices, {}};
    for (const int64_t dim : dims) few.axes.push_back(lanes.axes[dim]);
    for (Index& index : few.indices) {
      if (index.dim >= 0)
        index.dim = static_cast<int>(std::ranges::find(dims, index.dim) - dims.begin());
    }
    return builder.broadcast(make(few), lanes.axes, dims);
  }

  /// Needs: the extract `vanishes`.
  static Value* recompute(Builder& builder, Value* source, const Lanes& lanes) {
    if (const auto dims = as_broadcast(source, lanes))
      return builder.broadcast(source, lanes.axes, *dims);
    Op* op = source->def;
    if (op->kind == OpKind::Iota) return spell_index(builder, lanes, source->dtype());
    if (op->kind == OpKind::Broadcast) {
      return recompute(builder, op->operands[0], lanes.before_broadcast(op->get<ir::Ints>("dims")));
    }
    Builder there = builder;
    there.loc = op->loc;
    if (op->kind == OpKind::Load) {
      const ir::Access load{op};
      return spread(there, lanes, [&](const Lanes& few) {
        return there.load(load.tensor(), composed_indices(there, op, few), few.axes, load.mask());
      });
    }
    std::vector<Value*> operands = op->operands;
    for (Value*& operand : operands) {
      if (!operand->is_scalar()) operand = recompute(builder, operand, lanes);
    }
    return there.value(op->kind, std::move(operands), {source->dtype(), lanes.axes}, op->attrs);
  }

  ir::Kernel& kernel_;
  const ir::Uses uses_;
  std::unordered_map<const Op*, Place> places_;
  std::unordered_set<const Value*> only_extracted_;  // Of the results of pointwise ops.
  const Op* extract_ = nullptr;                      // The one that is being folded.
};

}  // namespace

bool fold_extracts(ir::Kernel& kernel) {
  return !ir::ops_of_kind(kernel.root, OpKind::Extract).empty() && ExtractFolder(kernel).run();
}

}  // namespace deuteron
