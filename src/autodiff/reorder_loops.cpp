#include "autodiff/reorder_loops.h"

#include <algorithm>
#include <deque>
#include <unordered_map>
#include <utility>

#include "autodiff/invert_bounds.h"
#include "autodiff/move_sums.h"
#include "autodiff/side_kernels.h"
#include "ir/plan_arithmetic.h"
#include "passes/effects.h"
#include "passes/simplify.h"
#include "support/math.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

// Long chunks start at multiples of this, so that they can be read in vectors.
constexpr int64_t kChunkAlignment = 64;

bool follows(const Range& range, const Scope& scope) {
  return Cone({range.begin, range.end}).follows(scope);
}

/// One range, cut into pieces of `length` that the root's first range counts.
struct Chunks {
  size_t scope = 0;
  int64_t count = 1;
  int64_t length = 0;  // 0 if only the kernel can tell.
  int64_t alignment = 1;
};

std::optional<Chunks> chunks_of(const Uses& uses, const Nest& nest, int64_t most) {
  std::optional<Chunks> chunks;
  int64_t longest = 1;
  for (size_t i = 0; most > 1 && i < nest.parts.size(); ++i) {
    const Range& range = nest.scope(i).range;
    if (nest.parts[i] != Part::Summed || !has_given_bounds(range)) continue;
    const int64_t trips = ceil_div(likely_length(range), std::max<int64_t>(range.stride(), 1));
    if (trips <= longest) continue;
    longest = trips;
    chunks = Chunks{i, std::min(most, trips)};
  }
  if (!chunks) return chunks;
  const Range& range = nest.scope(chunks->scope).range;
  const int64_t length = ceil_div(likely_length(range), chunks->count);
  chunks->alignment = range.stride();
  if (is_free(range.axis)) {
    // A quotient of a tile's position holds for all its lanes only if the tile is aligned.
    if (std::ranges::count(uses.of(range.position), OpKind::FloorDiv, &Op::kind) == 0)
      chunks->alignment = length >= 8 * kChunkAlignment ? kChunkAlignment : 1;
    range.axis->size_hint = length;
  }
  if (chunks->alignment > 0 && range.begin->constant && range.end->constant) {
    chunks->length = ceil_div(length, chunks->alignment) * chunks->alignment;
    chunks->count = ceil_div(likely_length(range), chunks->length);
  }
  return chunks->count > 1 ? chunks : std::nullopt;
}

/// Copies one nest under a new root. Each op goes to the outermost level that it can.
class NestCopier {
 public:
  NestCopier(BoundKernel& bound, const Uses& uses, const Nest& nest,
             std::unordered_set<const Op*>& running)
      : bound_(bound), kernel_(bound.kernel), uses_(uses), nest_(nest), running_(running) {}

  std::optional<Chunks> chunks;
  std::optional<Inversion> inversion;

  /// Those of the new root. Their positions are still the old ones.
  std::vector<Range> root_ranges() {
    std::vector<Range> all;
    if (chunks) all.push_back({kernel_.index(0), kernel_.index(chunks->count)});
    for (size_t i = 0; i < nest_.parts.size(); ++i) {
      if (nest_.parts[i] == Part::Summed || nest_.scope(i).is_branch()) continue;
      Range range = nest_.scope(i).range;
      if (inversion && i == inversion->inner && !make_hull_given(range)) break;
      if (!has_given_bounds(range)) break;
      all.push_back(range);
      in_root_.push_back(i);
    }
    return all;
  }

  /// Appends the nest to the body of the kernel's root, which has `root_ranges`.
  bool copy() {
    levels_.push_back({kernel_.root});
    const std::vector<Range> made = ranges(kernel_.root);
    for (size_t k = 0; k < in_root_.size(); ++k) enter(in_root_[k], made[k + (chunks ? 1 : 0)]);
    for (const bool is_summed : {false, true}) {
      for (size_t i = 0; i < nest_.parts.size(); ++i) {
        if (!opened_.contains(i) && is_summed == must_be_inside(i)) open(i);
      }
    }
    if (!has_failed_) copy_effects();
    close();
    return !has_failed_;
  }

 private:
  struct Level {
    Op* op = nullptr;
    int side = 0;
    std::vector<Op*> ops;
  };

  bool make_hull_given(Range& range) {
    std::vector<Value*> bounds;
    for (const auto* terms : {&inversion->hull_begins, &inversion->hull_ends}) {
      if (!std::ranges::all_of(*terms, &Affine::is_given)) return false;
      const OpKind kind = bounds.empty() ? OpKind::Max : OpKind::Min;
      bounds.push_back(bound_.value_of(extreme_expr(bound_, kind, *terms)));
    }
    range.begin = bounds[0];
    range.end = bounds[1];
    return true;
  }

  /// Whether a scope is summed, or is a branch that follows one that is.
  bool must_be_inside(size_t i) const {
    if (!nest_.scope(i).is_branch()) return nest_.parts[i] == Part::Summed;
    const Cone cone({nest_.scope(i).op->operands[0]});
    for (size_t k = 0; k < i; ++k) {
      const bool is_inner = !nest_.scope(k).is_root() && cone.has(OpKind::Load);
      if ((is_inner || cone.follows(nest_.scope(k))) && must_be_inside(k)) return true;
    }
    return false;
  }

  int depth() const { return static_cast<int>(levels_.size()) - 1; }
  Builder here() { return {kernel_, levels_.back().ops, nest_.innermost()->loc}; }
  StandIn stand_in() {
    return [this](Value* old) { return value(old); };
  }

  void enter(size_t i, const Range& made) {
    const Range& old = nest_.scope(i).range;
    map_.set({old.position, old.stop}, {made.position, made.stop});
    depths_[old.position] = depths_[old.stop] = depths_[old.axis] = opened_[i] = depth();
  }

  Range push_loop(const Range& range) {
    std::vector<Op*> unused;
    const Loop loop = Builder(kernel_, unused, nest_.innermost()->loc).loop(range);
    levels_.push_back({loop.op});
    return loop.range();
  }

  void open(size_t i) {
    const Scope& scope = nest_.scope(i);
    if (scope.is_branch()) {
      std::vector<Op*> unused;
      Op* branch = Builder(kernel_, unused, scope.op->loc).begin_if(value(scope.op->operands[0]));
      levels_.push_back({branch, scope.side});
      opened_[i] = depth();
      return;
    }
    Range range = scope.range;
    if (inversion && i == inversion->inner) {
      Builder builder = here();
      const Range hull = hull_of(builder, *inversion, stand_in());
      return enter(i, push_loop({hull.begin, hull.end, range.axis}));
    }
    range.begin = value(range.begin);
    range.end = value(range.end);
    if (inversion && i == inversion->outer) return open_visitors(range);
    const bool is_chunked = chunks && i == chunks->scope;
    enter(i, push_loop(is_chunked ? chunk_of(range) : range));
    if (is_chunked) levels_.back().op->attrs[std::string(kChunked)] = int64_t{1};
    if (scope.is_root()) running_.insert(levels_.back().op);
  }

  Range chunk_of(Range range) {
    using enum OpKind;
    Builder builder = here();
    const auto divided_up = [&](Value* a, Value* b) {
      Value* most = builder.pointwise(Add, {a, builder.pointwise(Sub, {b, kernel_.index(1)})});
      return builder.pointwise(FloorDiv, {most, b});
    };
    Value* length = kernel_.index(chunks->length);
    if (chunks->length == 0) {
      Value* unit = chunks->alignment > 0 ? kernel_.index(chunks->alignment)
                                          : builder.block_size(range.axis, kernel_.index_dtype);
      Value* whole = builder.pointwise(
          Max, {builder.pointwise(Sub, {range.end, range.begin}), kernel_.index(0)});
      length = builder.pointwise(
          Mul, {divided_up(divided_up(whole, kernel_.index(chunks->count)), unit), unit});
    }
    Value* start = builder.pointwise(Mul, {ranges(kernel_.root)[0].position, length});
    range.begin = builder.pointwise(Add, {range.begin, start});
    const bool is_even = chunks->length > 0 && likely_length(nest_.scope(chunks->scope).range) ==
                                                   chunks->length * chunks->count;
    Value* stop = builder.pointwise(Add, {range.begin, length});
    range.end = is_even ? stop : builder.pointwise(Min, {stop, range.end});
    return range;
  }

  /// Loops over the runs of the table, and gives the bounds of one.
  Range open_runs(Range range, Value* position) {
    Builder outside = here();
    const std::vector<Index> row =
        table_row(outside, *inversion, nest_.reach.scopes, position, stand_in());
    const auto read = [&](Value* run, int64_t column) {
      Builder builder = here();
      std::vector<Index> indices = row;
      Value* first = builder.pointwise(OpKind::Mul, {run, kernel_.index(3)});
      indices.push_back({builder.pointwise(OpKind::Add, {first, kernel_.index(column)})});
      return builder.load(inversion->table, indices, {});
    };
    Value* zero = kernel_.index(0);
    Value* run = push_loop({zero, read(zero, 0)}).position;
    // The table holds multiples of the granule, and this lets the back end see so.
    Value* granule = kernel_.index(inversion->granule);
    Value* gap = here().pointwise(OpKind::Sub, {read(run, 1), range.begin});
    gap = here().pointwise(OpKind::FloorDiv, {gap, granule});
    gap = here().pointwise(OpKind::Mul, {gap, granule});
    range.begin = here().pointwise(OpKind::Add, {range.begin, gap});
    Value* end = read(run, 2);
    range.end = here().pointwise(OpKind::Min, {end, range.end});
    push_loop({zero, read(run, 3)});
    return range;
  }

  void open_visitors(const Range& whole) {
    using enum OpKind;
    Value* inner = value(nest_.scope(inversion->inner).range.position);
    Builder outside = here();
    const Range tile =
        push_loop(inversion->is_affine ? visitors_of(outside, *inversion, whole, inner, stand_in())
                                       : open_runs(whole, inner));
    Range granule = tile;
    if (is_free(tile.axis)) {
      Builder builder = here();
      Value* size = kernel_.index(inversion->granule);
      lane_offset_ =
          builder.pointwise(Mod, {builder.pointwise(Sub, {tile.position, whole.begin}), size});
      granule.position = builder.pointwise(Sub, {tile.position, lane_offset_});
      granule.stop =
          builder.pointwise(Min, {builder.pointwise(Add, {granule.position, size}), whole.end});
    }
    enter(inversion->outer, granule);
    for (size_t i = inversion->outer + 1; i < inversion->inner; ++i) opened_.emplace(i, depth());
  }

  /// The outermost level at which `op` computes what it did.
  int level_for(Op* op) {
    int level = 0;
    const auto require = [&](const void* source) {
      const auto found = depths_.find(source);
      if (found != depths_.end()) level = std::max(level, found->second);
      return found != depths_.end();
    };
    for (const Value* input : free_values(op)) has_failed_ |= !require(input) && !is_given(input);
    bool may_fault = false;
    walk(op, [&](const Op* inner) {
      may_fault |=
          inner->kind == OpKind::Load || inner->kind == OpKind::Assembly || inner->has("endless");
      for (const Axis* axis : axes_of(inner)) {
        require(axis);
        for (const Axis* factor : axis->factors) require(factor);
      }
    });
    // Loads that have moved inwards, or stand in the body, are hoisted only where that is safe.
    const std::vector<Scope> scopes = scopes_of(uses_, op);
    for (size_t i = 0; i < scopes.size(); ++i) {
      const bool has_lanes =
          scopes[i].is_tiled() && Cone(op->results).has_axis(scopes[i].range.axis);
      if (!has_lanes && (!may_fault || scopes[i].is_root())) continue;
      has_failed_ |= !opened_.contains(i);
      level = std::max(level, opened_.contains(i) ? opened_.at(i) : 0);
    }
    return level;
  }

  void place(Op* op, int level) {
    const bool is_granule =
        lane_offset_ != nullptr && op->kind == OpKind::BlockSize &&
        op->get<std::vector<Axis*>>("axis")[0] == nest_.scope(inversion->outer).range.axis;
    Builder builder(kernel_, levels_[level].ops);
    if (is_granule) {
      map_.set(op->result(), kernel_.constant(op->result()->dtype(), inversion->granule));
    } else {
      clone(builder, op, map_);
    }
    placed_.insert(op);
    for (const Value* result : op->results) depths_[result] = level;
  }

  Value* value(Value* old) {
    const Cone cone({old});
    for (Op* op : cone.ops()) {
      if (!placed_.contains(op)) place(op, level_for(op));
    }
    has_failed_ |= !is_given(old) && !depths_.contains(old);
    return map_(old);
  }

  void copy_effects() {
    std::vector<Value*> inputs;
    const Region& body = nest_.innermost()->regions[0];
    for (Op* op : body.ops) {
      if (!contains_effect(op)) continue;
      const std::vector<Value*> own = free_values(op);
      inputs.insert(inputs.end(), own.begin(), own.end());
    }
    const Cone cone(inputs);
    walk(nest_.scope(0).op, [&](Op* op) {
      if (uses_.parent(op) == nest_.innermost() && contains_effect(op)) {
        level_for(op);
        place(op, depth());
      } else if (cone.has(op) && !placed_.contains(op)) {
        place(op, level_for(op));
      }
    });
  }

  void close() {
    for (; depth() > 0; levels_.pop_back()) {
      Level& level = levels_.back();
      Region& region = level.op->regions[level.side];
      region.ops = std::move(level.ops);
      levels_[depth() - 1].ops.push_back(level.op);
      if (lane_offset_ == nullptr || depth() != opened_.at(inversion->outer)) continue;
      const Range& old = nest_.scope(inversion->outer).range;
      shift_lanes(kernel_, region, old.axis, lane_offset_, map_(old.position), region.args[0]);
    }
    std::vector<Op*>& body = kernel_.body().ops;
    body.insert(body.end(), levels_[0].ops.begin(), levels_[0].ops.end());
  }

  BoundKernel& bound_;
  Kernel& kernel_;
  const Uses& uses_;  // Of the old root.
  const Nest& nest_;
  std::unordered_set<const Op*>& running_;

  std::deque<Level> levels_;
  std::vector<size_t> in_root_;
  std::unordered_map<size_t, int> opened_;       // The level of each old scope,
  std::unordered_map<const void*, int> depths_;  // and of each old value and axis.
  std::unordered_set<const Op*> placed_;
  ValueMap map_;
  Value* lane_offset_ = nullptr;  // Of a tile in its granule.
  bool has_failed_ = false;
};

/// Whether the nest's bounds let its loops trade places; `inversion` is set if that needs one.
bool find_inversion(const Nest& nest, std::optional<Inversion>& inversion) {
  for (size_t i = 0; i < nest.parts.size(); ++i) {
    const Scope& scope = nest.scope(i);
    if (scope.is_branch()) continue;
    if (scope.op->has("endless") || !scope.op->results.empty()) return false;
    bool depends = false;
    for (size_t k = 0; k < i; ++k) {
      if (scope.range.axis != nullptr && nest.scope(k).range.axis == scope.range.axis) return false;
      depends |= nest.parts[k] == Part::Summed && follows(scope.range, nest.scope(k));
    }
    if (!depends || nest.parts[i] == Part::Summed) continue;
    if (inversion) return false;
    inversion = invert_bounds(nest.reach, nest.parts, i);
    if (!inversion) return false;
  }
  return true;
}

void limit_block(Axis* axis, int64_t most) {
  if (!is_free(axis)) return;
  axis->max_block = most;
  axis->observable = true;
}

/// A dot's operand that is loaded once can stay on chip.
bool hoist_loads(Kernel& kernel, const std::unordered_set<const Op*>& running) {
  const Uses uses(kernel);
  bool changed = false;
  for (Op* op : ops_of_kind(kernel.root, OpKind::Load)) {
    const std::vector<Scope> scopes = scopes_of(uses, op);
    const Scope& scope = scopes.back();
    const auto is_inside = [&](const Value* value) {
      return value->owner == scope.op || uses.is_inside(value->def, scope.op);
    };
    if (scope.op->kind != OpKind::For || has_axis(op, scope.range.axis) ||
        std::ranges::any_of(op->operands, is_inside) ||
        !(running.contains(scope.op) || reach_of(uses, {op}).stays_inside())) {
      continue;
    }
    std::vector<Op*>& outer = scopes[scopes.size() - 2].region().ops;
    std::erase(scope.region().ops, op);
    outer.insert(std::ranges::find(outer, scope.op), op);
    changed = true;
  }
  return changed;
}

}  // namespace

Nest::Nest(Reach whole) : reach(std::move(whole)), parts(reach.parts) {
  while (scope(parts.size() - 1).is_branch()) parts.pop_back();
  for (size_t i = 0; i < parts.size(); ++i) {
    if (parts[i] != Part::Summed) continue;
    if (scope(i).is_tiled()) break;
    for (size_t k = i + 1; k < parts.size(); ++k) {
      if (parts[k] != Part::Summed && !scope(k).is_branch() && follows(scope(k).range, scope(i)))
        parts[i] = Part::Colliding;
    }
  }
}

bool Nest::has_sums() const { return std::ranges::count(parts, Part::Summed) > 0; }

std::vector<Range> Nest::parallel_ranges() const {
  std::vector<Range> all;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (parts[i] != Part::Summed && !scope(i).is_branch()) all.push_back(scope(i).range);
  }
  return all;
}

std::optional<std::vector<BoundKernel>> reorder_loops(BoundKernel& bound,
                                                      std::vector<Scratch>& scratch,
                                                      const std::vector<Nest>& nests,
                                                      int64_t chunks) {
  Kernel& kernel = bound.kernel;
  const Uses uses(kernel);
  const Op* old_root = kernel.root;
  std::vector<BoundKernel> earlier;
  std::unordered_set<const Op*> running;
  for (const Nest& nest : nests) {
    NestCopier copier(bound, uses, nest, running);
    std::optional<Inversion>& inversion = copier.inversion;
    if (!find_inversion(nest, inversion) || (inversion && nests.size() > 1)) return std::nullopt;
    if (inversion && !inversion->is_affine) {
      auto visits = tabulate_visits(bound, scratch, nest.reach.scopes, *inversion);
      if (!visits) return std::nullopt;
      earlier.push_back(std::move(*visits));
    }
    if (inversion) {
      limit_block(nest.scope(inversion->outer).range.axis, inversion->granule);
      limit_block(nest.scope(inversion->inner).range.axis, inversion->unit);
    } else if (nests.size() == 1) {
      copier.chunks = chunks_of(uses, nest, chunks);
    }
    const std::vector<Range> all = copier.root_ranges();
    ValueMap unused;
    if (kernel.root == old_root) open_root(kernel, all, unused);
    if (!copier.copy()) return std::nullopt;
  }
  do {
    simplify(kernel);
  } while (!ops_of_kind(kernel.root, OpKind::Dot).empty() && hoist_loads(kernel, running));
  gather_sums(bound, running);
  return earlier;
}

}  // namespace deuteron::autodiff
