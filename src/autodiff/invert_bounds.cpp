#include "autodiff/invert_bounds.h"

#include <algorithm>

#include "autodiff/side_kernels.h"
#include "ir/plan_arithmetic.h"
#include "passes/integer_facts.h"
#include "support/math.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

// The widest tile that a loop of several dots has registers for.
constexpr int64_t kGranule = 128;

class Inverter {
 public:
  Inverter(const Reach& reach, const std::vector<Part>& parts, size_t inner)
      : reach_(reach), scopes_(reach.scopes), parts_(parts), result_{.inner = inner} {}

  std::optional<Inversion> run() {
    if (!find_outer() || !pick_sizes()) return std::nullopt;
    const Range& inner = scopes_[result_.inner].range;
    for (Value* term : extremes_of(inner.begin, OpKind::Max)) {
      if (!add_bound(Affine(term), true)) return std::nullopt;
    }
    for (Value* term : extremes_of(inner.end, OpKind::Min)) {
      if (!add_bound(Affine(term), false)) return std::nullopt;
    }
    if (!close_hull()) return std::nullopt;
    aligned_.insert(aligned_.end(), result_.hull_begins.begin(), result_.hull_begins.end());
    const auto is_aligned = [&](const Affine& bound) {
      return is_multiple(bound.plus(result_.hull_begins[0], -1));
    };
    return std::ranges::all_of(aligned_, is_aligned) ? std::optional(result_) : std::nullopt;
  }

 private:
  bool find_outer() {
    for (size_t i = result_.inner; i-- > 0;) {
      const Scope& scope = scopes_[i];
      if (scope.is_root() && parts_[i] != Part::Summed) continue;
      if (scope.is_branch() || parts_[i] != Part::Summed) return false;
      result_.outer = i;
      if (scope.is_tiled()) return scope.range.axis != scopes_[result_.inner].range.axis;
      if (scope.is_root()) return false;
      result_.is_affine = false;
    }
    return false;
  }

  bool pick_sizes() {
    const auto size_of = [](const Axis* axis, int64_t most) -> int64_t {
      if (axis == nullptr || !axis->factors.empty()) return 0;
      if (!is_free(axis)) return axis->block;
      if (axis->max_block > 0) most = std::min(most, axis->max_block);
      return is_power_of_two(most) && axis->min_block <= most ? most : 0;
    };
    result_.granule = size_of(scopes_[result_.outer].range.axis, kGranule);
    result_.unit = size_of(scopes_[result_.inner].range.axis, std::min(kGranule, result_.granule));
    return result_.granule > 0 && result_.unit > 0 && result_.granule % result_.unit == 0;
  }

  bool is_fixed(const Affine& bound) const {
    std::vector<Value*> atoms;
    for (const auto& term : bound.terms) atoms.push_back(term.first);
    const Cone cone(atoms);
    for (size_t i = 0; i < result_.inner; ++i) {
      if (parts_[i] == Part::Summed && cone.follows(scopes_[i])) return false;
    }
    return !cone.has(OpKind::BlockSize);
  }

  bool is_multiple(const Affine& bound) const {
    const int64_t unit = result_.unit;
    return bound.constant % unit == 0 && std::ranges::all_of(bound.terms, [&](const auto& term) {
             return term.second % unit == 0 || is_multiple_of(term.first, unit);
           });
  }

  bool add_bound(const Affine& bound, bool is_begin) {
    std::vector<Affine>& hull = is_begin ? result_.hull_begins : result_.hull_ends;
    if (is_fixed(bound)) {
      hull.push_back(bound);
      return true;
    }
    const Range& outer = scopes_[result_.outer].range;
    const Affine first(outer.begin);
    const bool has_stop = bound.factor_of(outer.stop) == 1 && !is_begin;
    Affine offset = bound.without(has_stop ? outer.stop : outer.position);
    if ((!has_stop && bound.factor_of(outer.position) != 1) || !is_fixed(offset) ||
        !is_fixed(first) || !is_fixed(Affine(outer.end))) {
      result_.is_affine = false;
      aligned_.push_back(bound);
      return true;
    }
    if (is_begin) hull.push_back(first.plus(offset));
    if (has_stop) {
      hull.push_back(Affine(outer.end).plus(offset));
      offset = offset.plus(result_.granule);
    }
    (is_begin ? result_.begin_offsets : result_.end_offsets).push_back(offset);
    aligned_.push_back(first.plus(offset));
    return true;
  }

  /// An access without a mask keeps its index within the tensor.
  bool close_hull() {
    if (!result_.hull_begins.empty() && !result_.hull_ends.empty()) return true;
    const std::vector<Index> indices = reach_.access.indices();
    const auto index =
        std::ranges::find(indices, scopes_[result_.inner].range.position, &Index::base);
    if (index == indices.end() || index->dim < 0 || index->step != 1 || reach_.access.has_mask() ||
        result_.inner + 1 != scopes_.size()) {
      return false;
    }
    if (result_.hull_begins.empty()) result_.hull_begins.emplace_back(0);
    if (result_.hull_ends.empty())
      result_.hull_ends.emplace_back(reach_.access.tensor()->sizes[index - indices.begin()]);
    return true;
  }

  const Reach& reach_;
  const std::vector<Scope>& scopes_;
  const std::vector<Part>& parts_;
  Inversion result_;
  std::vector<Affine> aligned_;  // What must lie on the border of a unit.
};

Value* extreme(Builder& builder, OpKind kind, const std::vector<Affine>& terms,
               const StandIn& stand_in) {
  Value* result = terms[0].emit(builder, stand_in);
  for (size_t i = 1; i < terms.size(); ++i)
    result = builder.pointwise(kind, {result, terms[i].emit(builder, stand_in)});
  return result;
}

/// How often the loops from `level` on visit the inner tile at `position`, added to `count`.
Value* count_visits(Builder& builder, const std::vector<Scope>& scopes, size_t level, size_t inner,
                    Value* position, Value* count, ValueMap& map) {
  using enum OpKind;
  Range range = scopes[level].range;
  range.begin = recompute(builder, range.begin, map);
  range.end = recompute(builder, range.end, map);
  if (level == inner) {
    Value* visits = builder.pointwise(And, {builder.pointwise(Le, {range.begin, position}),
                                            builder.pointwise(Lt, {position, range.end})});
    return builder.pointwise(Add, {count, builder.cast(visits, count->dtype())});
  }
  const Loop loop = builder.loop(range, {count});
  map.set({range.position, range.stop}, {loop.range().position, loop.range().stop});
  Builder inside = builder.inside(loop.body());
  loop.next(0) = count_visits(inside, scopes, level + 1, inner, position, loop.carried(0), map);
  return loop.op->result();
}

void write_runs(Builder& builder, const std::vector<Scope>& scopes, const Inversion& inversion,
                Value* position, ValueMap& map) {
  using enum OpKind;
  const Kernel& kernel = builder.kernel();
  const std::vector<Index> row = table_row(builder, inversion, scopes, position, map);
  const auto write = [&](Builder& at, Value* column, Value* value, Value* mask) {
    std::vector<Index> indices = row;
    indices.push_back({column});
    at.store(inversion.table, indices, value, mask);
  };
  const Range& outer = scopes[inversion.outer].range;
  Value* zero = kernel.index(0);
  const Loop loop =
      builder.loop({outer.begin, outer.end, nullptr, inversion.granule}, {zero, zero});
  const Range granule = loop.range();
  map.set({outer.position, outer.stop}, {granule.position, granule.stop});
  Builder inside = builder.inside(loop.body());
  size_t level = inversion.outer + 1;
  while (scopes[level].is_root()) ++level;
  Value* count = count_visits(inside, scopes, level, inversion.inner, position, zero, map);
  Value* visits = inside.pointwise(Lt, {zero, count});
  Value* starts = inside.pointwise(And, {visits, inside.pointwise(Ne, {count, loop.carried(1)})});
  Value* runs = inside.pointwise(Add, {loop.carried(0), inside.cast(starts, kernel.index_dtype)});
  Value* last = inside.pointwise(Mul, {runs, kernel.index(3)});
  write(inside, inside.pointwise(Sub, {last, kernel.index(2)}), granule.position, starts);
  write(inside, inside.pointwise(Sub, {last, kernel.index(1)}), granule.stop, visits);
  write(inside, last, count, starts);
  loop.next(0) = runs;
  loop.next(1) = count;
  write(builder, zero, loop.op->results[0], nullptr);
}

}  // namespace

std::optional<Inversion> invert_bounds(const Reach& reach, const std::vector<Part>& parts,
                                       size_t inner) {
  return Inverter(reach, parts, inner).run();
}

std::optional<BoundKernel> tabulate_visits(BoundKernel& bound, std::vector<Scratch>& scratch,
                                           const std::vector<Scope>& scopes, Inversion& inversion) {
  const auto are_given = [](const std::vector<Affine>& terms) {
    return std::ranges::all_of(terms, &Affine::is_given);
  };
  const Range& outer = scopes[inversion.outer].range;
  if (!has_given_bounds(outer) || !are_given(inversion.hull_begins) ||
      !are_given(inversion.hull_ends)) {
    return std::nullopt;
  }
  std::vector<Value*> bounds;
  for (size_t i = inversion.outer + 1; i <= inversion.inner; ++i)
    bounds.insert(bounds.end(), {scopes[i].range.begin, scopes[i].range.end});
  const Cone cone(bounds);
  if (cone.has_carries() || cone.has(OpKind::BlockSize) || cone.has_axis(outer.axis))
    return std::nullopt;

  Scratch table{"visits", bound.kernel.index_dtype};
  std::vector<Range> all;
  const auto steps = [&](const plan::Expr& begin, const plan::Expr& end, int64_t step) {
    return plan::trip_count(begin, end, plan::integer(step));
  };
  for (size_t i = 0; i < inversion.inner; ++i) {
    const Range& range = scopes[i].range;
    if (i == inversion.outer || (i > inversion.outer && !scopes[i].is_root())) continue;
    if (!scopes[i].is_root()) return std::nullopt;
    if (!cone.follows(scopes[i])) continue;
    if (range.stride() != 1) return std::nullopt;
    inversion.table_scopes.push_back(i);
    all.push_back(range);
    table.sizes.push_back(steps(bound.expr_of(range.begin), bound.expr_of(range.end), 1));
  }
  const plan::Expr begin = extreme_expr(bound, OpKind::Max, inversion.hull_begins);
  const plan::Expr end = extreme_expr(bound, OpKind::Min, inversion.hull_ends);
  all.push_back({bound.value_of(begin), bound.value_of(end), nullptr, inversion.unit});
  table.sizes.push_back(steps(begin, end, inversion.unit));
  table.sizes.push_back(
      steps(bound.expr_of(outer.begin), bound.expr_of(outer.end), inversion.granule) *
          plan::integer(3) +
      plan::integer(1));
  inversion.table = add_scratch(bound, scratch, table);
  return side_kernel(bound, "visits", [&] {
    ValueMap map;
    Builder builder = open_root(bound.kernel, all, map);
    write_runs(builder, scopes, inversion, ranges(bound.kernel.root).back().position, map);
  });
}

plan::Expr extreme_expr(const BoundKernel& bound, OpKind kind, const std::vector<Affine>& terms) {
  std::optional<plan::Expr> result;
  for (const Affine& term : terms) {
    plan::Expr sum = plan::integer(term.constant);
    for (const auto& part : term.terms)
      sum = sum + bound.expr_of(part.first) * plan::integer(part.second);
    result = result ? plan::apply(kind, {*result, sum}) : sum;
  }
  return result.value();
}

Range hull_of(Builder& builder, const Inversion& inversion, const StandIn& stand_in) {
  return {extreme(builder, OpKind::Max, inversion.hull_begins, stand_in),
          extreme(builder, OpKind::Min, inversion.hull_ends, stand_in)};
}

Range visitors_of(Builder& builder, const Inversion& inversion, Range outer, Value* position,
                  const StandIn& stand_in) {
  using enum OpKind;
  Value* first = outer.begin;
  Value* granule = builder.kernel().index(inversion.granule);
  // The first granule whose position, plus the offset, lies beyond the tile's.
  const auto first_beyond = [&](const Affine& offset) {
    Value* start =
        builder.pointwise(Add, {first, offset.plus(inversion.granule, -1).emit(builder, stand_in)});
    Value* count =
        builder.pointwise(FloorDiv, {builder.pointwise(Sub, {position, start}), granule});
    return builder.pointwise(Add, {first, builder.pointwise(Mul, {count, granule})});
  };
  for (const Affine& offset : inversion.end_offsets)
    outer.begin = builder.pointwise(Max, {outer.begin, first_beyond(offset)});
  for (const Affine& offset : inversion.begin_offsets)
    outer.end = builder.pointwise(Min, {outer.end, first_beyond(offset)});
  return outer;
}

std::vector<Index> table_row(Builder& builder, const Inversion& inversion,
                             const std::vector<Scope>& scopes, Value* position,
                             const StandIn& stand_in) {
  std::vector<Index> indices;
  for (const size_t i : inversion.table_scopes) {
    const Range& range = scopes[i].range;
    indices.push_back({builder.pointwise(OpKind::Sub, {stand_in(range.position), range.begin})});
  }
  Value* begin = extreme(builder, OpKind::Max, inversion.hull_begins, stand_in);
  indices.push_back(
      {builder.pointwise(OpKind::FloorDiv, {builder.pointwise(OpKind::Sub, {position, begin}),
                                            builder.kernel().index(inversion.unit)})});
  return indices;
}

}  // namespace deuteron::autodiff
