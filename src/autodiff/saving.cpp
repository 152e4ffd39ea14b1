#include "autodiff/saving.h"

#include <algorithm>
#include <utility>

#include "autodiff/term.h"
#include "ir/plan_arithmetic.h"
#include "passes/access_facts.h"
#include "passes/effects.h"
#include "passes/linear_form.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

bool is_known_on_host(const Value* value) {
  return value->def == nullptr && value->owner == nullptr;
}

bool is_smooth(OpKind kind) {
  using enum OpKind;
  const bool has_kink = kind == Abs || (kind >= Floor && kind <= Trunc) ||
                        (kind >= FloorDiv && kind <= Le) || kind == Bitcast;
  return is_pointwise(kind) && (!has_kink || kind == StraightThrough);
}

using Values = std::unordered_set<const Value*>;

bool is_only_stored(const Value* value, const Uses& uses) {
  return std::ranges::all_of(uses.of(value), [&](const Op* user) {
    return user->kind == OpKind::Store ||
           (user->kind == OpKind::Cast && is_only_stored(user->result(), uses));
  });
}

const Value* without_positive_factors(const Value* value) {
  while (value->def != nullptr && constant_factor(value->def) > 0) value = value->def->operands[0];
  return value;
}

bool is_square(const Value* value) {
  value = without_positive_factors(value);
  return value->is(OpKind::Mul) && without_positive_factors(value->def->operands[0]) ==
                                       without_positive_factors(value->def->operands[1]);
}

/// Whether a slope may change by much more than a product does when that is rounded. `derived` are
/// the product and what follows from it, as the op's result does.
bool magnifies_rounding(const Op* op, const Values& derived, const Uses& uses) {
  using enum OpKind;
  const OpKind kind = op->kind;
  if (is_library_function(kind)) return true;
  // The exponential of a sigmoid is harmless: where its error is large, it has no effect.
  if (kind == Exp || kind == Exp2 || kind == Expm1) {
    return !std::ranges::all_of(uses.of(op->result()), [](const Op* user) {
      return user->kind == Add && user->operands[1]->as_float() == 1.0;
    });
  }
  if ((kind != Add && kind != Sub && kind != Fma) || is_only_stored(op->result(), uses))
    return false;
  if (kind == Add && is_square(op->operands[0]) && op->operands[1]->as_float() > 0.0) return false;
  // A term from elsewhere may cancel the product, but for a constant beside an activation's curve.
  const auto is_curve = [](const Value* x) {
    return x->is(Exp) || x->is(Exp2) || x->is(Tanh) || x->is(Erf) ||
           (x->is(Div) && x->def->operands[0]->constant);
  };
  return std::ranges::any_of(op->operands, [&](const Value* x) {
    return !derived.contains(x) && !(x->constant && std::ranges::any_of(op->operands, is_curve));
  });
}

/// Whether a tensor has that size, which is then not negative.
bool is_a_size(const Kernel& kernel, const Value* value) {
  return std::ranges::any_of(kernel.tensors, [&](const Tensor* tensor) {
    return std::ranges::count(tensor->sizes, value) > 0;
  });
}

/// Whether the loop works on scalars alone, as one that finds a group's rows does.
bool is_cheap(Loop loop) {
  bool has_tile = false;
  for_each_use(loop.op, [&](Value*& use) { has_tile |= !use->is_scalar(); });
  return !has_tile && std::ranges::none_of(loop.op->results,
                                           [](const Value* x) { return is_float(x->dtype()); });
}

Error refusal(Op* op) {
  const std::string what = op->kind == OpKind::Load
                               ? fmt("what is loaded here from '{}', which the kernel also writes",
                                     Access{op}.tensor()->name)
                               : fmt("the result of this {}", op->kind);
  return Error(Code::Gradient, op->loc,
               fmt("the gradient needs {}. It cannot be computed again, nor saved, since the "
                   "number of such values is not known before the launch",
                   what))
      .help(
          "keep the value in a variable and write the tensor once, or give the loops around it "
          "bounds that host code knows");
}

template <typename Entry, typename Map>
std::vector<Index> place_of(Builder& builder, const Entry& entry, const Map& map) {
  std::vector<Index> indices;
  for (const auto& [dim, range] : entry.dimensions) {
    Term base{&builder, builder.kernel().index(0)};
    if (range) base = base.with(map(range->position)) - base.with(range->begin);
    if (range && dim < 0 && range->stride() > 1)
      base = base.apply(OpKind::FloorDiv, base.with(builder.kernel().index(range->stride())));
    indices.push_back({base.value, dim});
  }
  return indices;
}

}  // namespace

/// Gives the scratch a dimension for each loop whose iterations have values of their own.
bool Saver::add_ranges(Entry& entry) const {
  const Value* value = entry.value;
  const Uses& uses = iterations_.uses();
  for (const Range& range : iterations_.uses().ranges_around(value->def)) {
    const auto along = std::ranges::find(value->type.axes, range.axis);
    const bool has_lanes = along != value->type.axes.end() &&
                           uses.range_of(range.axis, value->def)->position == range.position;
    if (!has_lanes && !iterations_.varies_with(value, range)) continue;
    const Op* loop = range.position->owner;
    if (!is_known_on_host(range.begin) || !is_known_on_host(range.end) || loop->has("endless"))
      return false;
    if (has_lanes) {
      const auto dim = static_cast<int>(along - value->type.axes.begin());
      std::ranges::find(entry.dimensions, dim, &Dimension::dim)->range = range;
      continue;
    }
    const auto lanes = std::ranges::find(entry.dimensions, 0, &Dimension::dim);
    entry.dimensions.insert(lanes, {-1, range});
    if (range.stride() == 0) entry.pinned.push_back(range.axis);
  }
  return true;
}

Saver::Entry Saver::plan_for(Value* value) const {
  Entry entry{value};
  for (int dim = 0; dim < value->type.rank(); ++dim) entry.dimensions.push_back({dim});
  entry.has_place = add_ranges(entry);
  for (const Dimension& dimension : entry.dimensions) {
    if (!dimension.range && value->type.axes[dimension.dim]->block == 0) entry.has_place = false;
  }
  // With another block size, a branch on a tile's position would be taken for other elements.
  const Uses& uses = iterations_.uses();
  for (const Op* op = uses.parent(value->def); op != nullptr; op = uses.parent(op)) {
    if (op->kind != OpKind::If && op->kind != OpKind::For) continue;
    for (const Range& range : iterations_.uses().ranges_around(op)) {
      const auto varies = [&](const Value* x) { return iterations_.varies_with(x, range); };
      const bool decides =
          varies(op->operands[0]) || (op->kind == OpKind::For && varies(op->operands[1]));
      if (range.stride() == 0 && decides) entry.pinned.push_back(range.axis);
    }
  }
  entry.scratch = {"saved_" + (value->name.empty() ? "value" : value->name), value->dtype()};
  if (!entry.has_place) entry.dimensions.clear();
  for (const Dimension& dimension : entry.dimensions) {
    entry.scratch.sizes.push_back(size_of(entry, dimension));
  }
  return entry;
}

plan::Expr Saver::size_of(const Entry& entry, const Dimension& dimension) const {
  const BoundKernel& bound = draft_.bound;
  if (const std::optional<Range>& range = dimension.range) {
    const int64_t step = dimension.dim < 0 ? std::max<int64_t>(range->stride(), 1) : 1;
    if (step == 1 && range->begin->as_int() == 0 && is_a_size(draft_.kernel(), range->end))
      return bound.expr_of(range->end);
    return plan::trip_count(bound.expr_of(range->begin), bound.expr_of(range->end),
                            plan::integer(step));
  }
  const Axis* slice = entry.value->type.axes[dimension.dim];
  return slice->length != nullptr ? bound.expr_of(slice->length) : plan::integer(slice->block);
}

/// Nothing larger is saved by choice, so that the memory of attention stays linear.
bool Saver::is_as_small_as_an_output(const Value* value) const {
  const auto covers = [&](Access access) {
    return access.is_store() && std::ranges::all_of(value->type.axes, [&](const Axis* axis) {
             return has_axis(access.value(), axis);
           });
  };
  return value->type.rank() <= 1 ||
         std::ranges::any_of(accesses_under(iterations_.uses().parent(value->def)), covers);
}

/// A saved value may differ by a rounding from those that the backward computes, and so equal none.
bool Saver::is_compared(const Value* value) const {
  return std::ranges::any_of(iterations_.uses().of(value), [&](const Op* user) {
    if (user->kind == OpKind::Broadcast || user->kind == OpKind::Cast)
      return is_compared(user->result());
    return is_comparison(user->kind) && is_float(value->dtype()) &&
           std::ranges::none_of(user->operands, [](Value* x) { return x->constant.has_value(); });
  });
}

/// Of the result of a loop of dots, if only pointwise ops follow it. It is rounded like its
/// operands only if that costs the gradients no more than the rounding of the outputs does.
std::optional<DType> Saver::dtype_for_product(const Value* value) const {
  bool may_round = std::ranges::all_of(ops_of_kind(value->def, OpKind::Dot), [](const Op* dot) {
    return dot->operands[0]->dtype() == DType::BF16;
  });
  Values seen{value};
  for (std::vector<const Value*> pending{value}; !pending.empty();) {
    const Value* next = pending.back();
    pending.pop_back();
    for (Op* user : iterations_.uses().of(next)) {
      if (user->kind == OpKind::Store) {
        may_round &= size_bytes(Access{user}.tensor()->dtype) <= 2;
        continue;
      }
      if (!is_pointwise(user->kind)) return std::nullopt;
      // Rounding would move a kink, unless that lies at 0.
      const bool keeps_side =
          next == value && user->operands.size() == 2 && user->operands[1]->as_float() == 0.0;
      may_round &= is_smooth(user->kind) || keeps_side;
      if (seen.insert(user->result()).second) pending.push_back(user->result());
    }
  }
  may_round &= std::ranges::none_of(seen, [&](const Value* x) {
    return x != value && magnifies_rounding(x->def, seen, iterations_.uses());
  });
  return may_round ? DType::BF16 : value->dtype();
}

std::optional<DType> Saver::worthwhile_dtype(const Value* value) const {
  const Note& note = draft_.note(value);
  if (note.is_statistic) return value->dtype();
  Op* op = value->def;
  const bool is_row = op->kind == OpKind::LogSumExp && op->operands.size() == 1 &&
                      value != LogSumExp{op}.weights() &&
                      (draft_.note(op->result()).is_constant || !is_active_(op->result()));
  const bool is_summary = is_row || op->kind == OpKind::Reduce || op->kind == OpKind::Fold ||
                          (op->kind == OpKind::For && !is_cheap({op}));
  if (!is_summary || note.twin == nullptr || is_compared(value) || !is_as_small_as_an_output(value))
    return std::nullopt;
  for (const Range& range : iterations_.uses().ranges_around(op)) {
    const Op* loop = range.position->owner;
    const bool is_shared = !iterations_.varies_with(value, range) || has_axis(value, range.axis);
    if (loop->kind == OpKind::For &&
        (!loop->results.empty() || range.axis == nullptr || !is_shared))
      return std::nullopt;
    if (!is_shared && range.axis != nullptr && range.stride() != 1) return std::nullopt;
  }
  const bool is_product =
      op->kind == OpKind::For && value->type.rank() >= 2 && !ops_of_kind(op, OpKind::Dot).empty();
  return is_product ? dtype_for_product(value) : value->dtype();
}

Value* Saver::load_if_worthwhile(Builder& builder, Value* value, const ValueMap& primals) {
  const std::optional<DType> dtype = worthwhile_dtype(value);
  if (!dtype) return nullptr;
  Entry entry = plan_for(value);
  if (!entry.has_place || !entry.pinned.empty()) return nullptr;
  entry.scratch.dtype = *dtype;
  return load(builder, std::move(entry), primals);
}

Value* Saver::load(Builder& builder, Value* value, const ValueMap& primals) {
  return load(builder, plan_for(value), primals);
}

Value* Saver::load(Builder& builder, Entry entry, const ValueMap& primals) {
  const auto [place, is_new] = places_.try_emplace(entry.value, entries_.size());
  if (is_new) {
    entry.tensor = draft_.bound.tensor_for(static_cast<int>(entries_.size()), entry.scratch);
    entries_.push_back(std::move(entry));
  }
  const Entry& known = entries_[place->second];
  Value* loaded =
      builder.load(known.tensor, place_of(builder, known, primals), known.value->type.axes);
  loaded->name = known.value->name;
  return builder.cast(loaded, known.value->dtype());
}

Value* Saver::in_forward(Builder& builder, Value* value) {
  if (is_known_on_host(value)) return value;
  if (Value* twin = draft_.note(value).twin) return twin;
  expect(value->def != nullptr && value->def->regions.empty(), "a statistic has no source");
  ValueMap map;
  for (Value* operand : value->def->operands) map.set(operand, in_forward(builder, operand));
  clone(builder, value->def, map);
  return draft_.notes[value].twin = map(value);
}

void Saver::store(const Entry& entry) {
  const Op* op = entry.value->def;
  Op* parent = iterations_.uses().parent(op);
  const auto side = &region_holding(parent, op) - parent->regions.data();
  Builder builder(draft_.kernel(), draft_.twins.at(parent)->regions[side].ops, op->loc);
  Value* value = builder.cast(in_forward(builder, entry.value), entry.scratch.dtype);
  const auto twin = [&](const Value* position) { return draft_.note(position).twin; };
  builder.store(entry.tensor, place_of(builder, entry, twin), value);
}

std::vector<Scratch> Saver::finish(Op* backward, std::unordered_set<const Axis*>& pinned) {
  std::unordered_set<const Tensor*> needed;
  for (const Access access : accesses_under(backward)) needed.insert(access.tensor());
  std::vector<Scratch> saved;
  for (const Entry& entry : entries_) {
    if (!needed.contains(entry.tensor)) continue;
    if (!entry.has_place) throw refusal(entry.value->def);
    store(entry);
    pinned.insert(entry.pinned.begin(), entry.pinned.end());
    const std::vector<Tensor*>& tensors = draft_.kernel().tensors;
    const size_t place = std::ranges::find(tensors, entry.tensor) - tensors.begin();
    draft_.bound.tensors[place].index = static_cast<int>(saved.size());
    saved.push_back(entry.scratch);
  }
  return saved;
}

}  // namespace deuteron::autodiff
