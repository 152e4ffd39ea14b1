#include "passes/bind_block_sizes.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "ir/rewrite.h"
#include "passes/effects.h"
#include "passes/integer_facts.h"
#include "passes/simplify.h"
#include "passes/spell_log_sum_exp.h"

namespace deuteron {
namespace {

using ir::Axis;
using ir::Builder;
using ir::Op;
using ir::OpKind;
using ir::Value;
using ir::ValueMap;

int64_t bind(Axis* axis) {
  if (axis->factors.empty()) {
    expect(axis->block > 0, fmt("the axis {} has no block size", axis->name));
    return axis->block;
  }
  int64_t block = 1;
  for (Axis* factor : axis->factors) {
    if (__builtin_mul_overflow(block, bind(factor), &block)) {
      throw Error(Code::Config, fmt("the block sizes make the axis {} too long", axis->name))
          .help("choose smaller block sizes");
    }
  }
  return axis->block = block;
}

// Loops that run once.

bool runs_once(const ir::Range& range) {
  const Bounds length = known_length(range);
  return length.low >= 1 && length.high <= range.stride();
}

/// For each axis, the one length of all loops over it, if they run once and no op sees the lanes
/// beyond it; or else 0.
std::unordered_map<const Axis*, int64_t> true_lengths(const ir::Kernel& kernel,
                                                      const ir::Uses& uses) {
  std::unordered_map<const Axis*, int64_t> lengths;
  ir::walk(kernel.root, [&](Op* op) {
    if (op->kind == OpKind::For || op->kind == OpKind::Parallel) {
      for (const ir::Range& range : ir::ranges(op)) {
        const auto [low, high] = known_length(range);
        int64_t& length = lengths.try_emplace(range.axis, low).first->second;
        if (op->kind != OpKind::For || !runs_once(range) || low != high || length != low)
          length = 0;
      }
      return;
    }
    for (const Axis* axis : axes_of(op)) {
      if (op->kind == OpKind::Reshape || (reads_masks(op) && !uses.range_of(axis, op)))
        lengths[axis] = 0;
    }
  });
  return lengths;
}

/// Whether the loop gives its axis the mask that it has around the loop anyway.
bool keeps_mask(const Op* loop, const ir::Range& range, const ir::Uses& uses) {
  if (range.axis == nullptr) return true;
  const auto outer = uses.range_of(range.axis, loop);
  if (outer && outer->position == range.begin && outer->stop == range.end) return true;
  return is_always_full(range) && (!outer || is_always_full(*outer));
}

bool inline_single_iterations(ir::Kernel& kernel) {
  const ir::Uses uses(kernel);
  const auto lengths = true_lengths(kernel, uses);
  std::unordered_set<const Op*> chosen;
  for (Op* op : ir::ops_of_kind(kernel.root, OpKind::For)) {
    const ir::Range range = ir::Loop{op}.range();
    if (!runs_once(range)) continue;
    if (range.axis != nullptr && lengths.at(range.axis) > 0)
      range.axis->block = lengths.at(range.axis);
    if (keeps_mask(op, range, uses)) chosen.insert(op);
  }
  if (chosen.empty()) return false;
  ir::rewrite(kernel, [&](Op* op, Builder& builder, ValueMap& map) {
    if (!chosen.contains(op)) return false;
    const ir::Region& body = op->regions[0];
    map.set(body.args, op->operands);  // (position, stop) become (begin, end).
    ir::replace_uses(op, map);
    for (Op* inner : body.ops) builder.append(inner);
    map.set(op->results, body.yields);
    return true;
  });
  return true;
}

// Axes of one lane. First the ops that need such an axis are spelt without that need, still in the
// old types; then the axes leave the types.

bool is_unit(const Axis* axis) { return axis != nullptr && axis->block == 1; }

Value* drop_dim(Builder& builder, Value* x, int dim) {
  std::vector<Axis*> axes = x->type.axes;
  axes.erase(axes.begin() + dim);
  return builder.reshape(x, std::move(axes));
}

Value* multiply_and_reduce(Builder& builder, const Op* dot) {
  const ir::Type& type = dot->result()->type;
  const int k = type.rank() - 1;
  std::vector<Axis*> axes = dot->operands[0]->type.axes;  // [batch,] m, k, n
  axes.push_back(type.axes.back());
  const auto spread = [&](Value* x, int missing) {
    return builder.broadcast(builder.cast(x, type.dtype), axes, ir::dims_without(k + 2, missing));
  };
  Value* products = builder.pointwise(
      OpKind::Mul, {spread(dot->operands[0], k + 1), spread(dot->operands[1], k - 1)});
  Value* sum =
      is_unit(axes[k]) ? drop_dim(builder, products, k) : builder.reduce(OpKind::Add, products, k);
  return builder.pointwise(OpKind::Add, {dot->operands[2], sum});
}

std::vector<Value*> log_sum_exp_of_one(Builder& builder, ir::LogSumExp op) {
  Value* score = drop_dim(builder, op.scores(), op.dim());
  Value* top = spell_scaled(builder, op, score);
  if (op.is_running()) top = builder.pointwise(OpKind::Max, {op.old_top(), top});
  Value* weight = spell_weights(builder, op, score, top);
  Value* weights = builder.reshape(weight, op.weights()->type.axes);
  if (!op.is_running()) return {top, weight, weights};
  Value* rescale = spell_rescale(builder, op, top);
  Value* kept = builder.pointwise(OpKind::Mul, {op.old_total(), rescale});
  return {top, builder.pointwise(OpKind::Add, {kept, weight}), weights, rescale};
}

Value* zeros_like(Builder& builder, const Value* x) {
  return builder.splat(builder.kernel().constant(x->dtype(), int64_t{0}), x->type.axes);
}

/// Stand-ins for the results of an op that works along a unit axis; none for other ops.
std::vector<Value*> respell(Op* op, Builder& builder) {
  if (op->kind == OpKind::Iota && is_unit(op->result()->type.axes[0])) {
    return {zeros_like(builder, op->result())};
  }
  if (op->kind == OpKind::Extract && std::ranges::all_of(op->operands.back()->type.axes, is_unit)) {
    return {builder.splat(builder.reshape(op->operands.back(), {}), op->result()->type.axes)};
  }
  if (op->kind == OpKind::Dot) {
    const auto& a = op->operands[0]->type.axes;
    const bool is_thin =
        std::any_of(a.end() - 2, a.end(), is_unit) || is_unit(op->result()->type.axes.back());
    if (is_thin) return {multiply_and_reduce(builder, op)};
  }
  if (!works_along_dim(op)) return {};
  const auto dim = static_cast<int>(op->get("dim"));
  if (!is_unit(op->operands[0]->type.axes[dim])) return {};
  if (op->kind == OpKind::LogSumExp) return log_sum_exp_of_one(builder, {op});
  if (op->kind == OpKind::Sort) return {op->operands[0], zeros_like(builder, op->results[1])};
  std::vector<Value*> tiles = op->operands;
  if (op->kind == OpKind::Scan) return tiles;
  for (Value*& tile : tiles) tile = drop_dim(builder, tile, dim);
  return tiles;
}

/// The number that dimension `dim` has once the unit axes are gone; -1 if it goes too.
int64_t renumbered(int64_t dim, const ir::Type& type) {
  if (dim < 0 || is_unit(type.axes[dim])) return -1;
  return dim - std::count_if(type.axes.begin(), type.axes.begin() + dim, is_unit);
}

void renumber_indices(Op* op, const ir::Type& tile) {
  auto& dims = std::get<ir::Ints>(op->attrs["dims"]);
  for (size_t i = 0; i < dims.size(); ++i) {
    dims[i] = renumbered(dims[i], tile);
    if (dims[i] < 0) std::get<ir::Ints>(op->attrs["steps"])[i] = 1;
  }
}

void drop_unit_indices(ir::Extract extract) {
  const ir::Type& source = extract.source()->type;
  for (int dim = source.rank(); dim-- > 0;) {
    if (!is_unit(source.axes[dim])) continue;
    extract.op->operands.erase(extract.op->operands.begin() + dim);
    for (const char* name : {"dims", "steps"}) {
      auto& numbers = std::get<ir::Ints>(extract.op->attrs[name]);
      numbers.erase(numbers.begin() + dim);
    }
  }
}

void renumber_attributes(Op* op) {
  if (works_along_dim(op)) {
    op->attrs["dim"] = renumbered(op->get("dim"), op->operands[0]->type);
  } else if (op->kind == OpKind::Broadcast) {
    auto& dims = std::get<ir::Ints>(op->attrs["dims"]);
    for (int64_t& dim : dims) dim = renumbered(dim, op->result()->type);
    std::erase(dims, -1);
  } else if (ir::is_access(op->kind)) {
    renumber_indices(op, ir::Access{op}.value()->type);
  } else if (op->kind == OpKind::Extract) {
    drop_unit_indices({op});
    renumber_indices(op, op->result()->type);
  } else if (op->kind == OpKind::For || op->kind == OpKind::Parallel) {
    auto& axes = std::get<std::vector<Axis*>>(op->attrs["axes"]);
    for (size_t i = 0; i < axes.size(); ++i) {
      if (!is_unit(axes[i])) continue;
      axes[i] = nullptr;
      std::get<ir::Ints>(op->attrs["steps"])[i] = 1;
    }
  }
}

}  // namespace

void remove_unit_axes(ir::Kernel& kernel) {
  ir::rewrite(kernel, [](Op* op, Builder& builder, ValueMap& map) {
    const std::vector<Value*> results = respell(op, builder);
    if (!results.empty()) map.set(op->results, results);
    return !results.empty();
  });
  ir::walk(kernel.root, renumber_attributes);
  ir::walk(kernel.root, [](Op* op) {
    for (Value* result : op->results) std::erase_if(result->type.axes, is_unit);
    for (const ir::Region& region : op->regions) {
      for (Value* arg : region.args) std::erase_if(arg->type.axes, is_unit);
    }
  });
  simplify(kernel);
}

void bind_block_sizes(ir::Kernel& kernel) {
  for (Axis* axis : kernel.axes) bind(axis);
  do {
    simplify(kernel);  // Folds every `BlockSize` before any block shrinks.
  } while (inline_single_iterations(kernel));
  if (std::ranges::any_of(kernel.axes, is_unit)) remove_unit_axes(kernel);
}

}  // namespace deuteron
