#include "autodiff/move_sums.h"

#include <algorithm>

#include "autodiff/contributions.h"

#include "passes/access_facts.h"
#include "passes/effects.h"
#include "passes/fold.h"
#include "passes/integer_facts.h"
#include "passes/simplify.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

Value* zeros_like(Builder& builder, const Value* value) {
  return builder.splat(builder.kernel().constant(value->dtype(), 0.0), value->type.axes);
}

bool is_outside(const Uses& uses, const Value* value, const Op* op) {
  const Op* source = value->def != nullptr ? value->def : value->owner;
  return source == nullptr || (source != op && !uses.is_inside(source, op));
}

Region& region_of(const Uses& uses, const Op* op) { return scopes_of(uses, op).back().region(); }

void insert_at(Region& region, const Op* op, int offset, const std::vector<Op*>& ops) {
  region.ops.insert(std::ranges::find(region.ops, op) + offset, ops.begin(), ops.end());
}

/// Whether `value` is `start` plus terms that do not depend on it, and nothing else uses the steps.
bool is_sum_from(const Uses& uses, const Value* value, const Value* start) {
  while (start != value) {
    if (uses.of(start).size() != 1) return false;
    Op* user = uses.of(start)[0];
    if (user->kind == OpKind::For) {
      const Loop loop{user};
      const auto found = std::find(user->operands.begin() + 2, user->operands.end(), start);
      if (found == user->operands.end()) return false;
      const size_t carry = found - user->operands.begin() - 2;
      if (loop.is_endless() || !is_sum_from(uses, loop.next(carry), loop.carried(carry)))
        return false;
      start = user->results[carry];
    } else if (user->kind == OpKind::Add ||
               (user->kind == OpKind::Dot && user->operands[2] == start)) {
      start = user->result();
    } else {
      return false;
    }
  }
  return uses.of(value).size() == 1;
}

/// The place among its loop's carries of a sum from 0 that has just one use.
std::optional<size_t> carry_of_sum(const Uses& uses, const Value* sum) {
  const Loop loop{sum->def};
  if (!sum->is(OpKind::For) || loop.is_endless() || uses.of(sum).size() != 1) return std::nullopt;
  const size_t carry = std::ranges::find(loop.op->results, sum) - loop.op->results.begin();
  const bool is_sum =
      is_constant(loop.init(carry), 0) && is_sum_from(uses, loop.next(carry), loop.carried(carry));
  return is_sum ? std::optional(carry) : std::nullopt;
}

/// `sum + term`, where the dots of the term accumulate.
Value* add_to(Builder& builder, Value* sum, Value* term) {
  if (is_constant(term, 0)) return sum;
  if (!term->is(OpKind::Dot)) return builder.pointwise(OpKind::Add, {sum, term});
  const Op* dot = term->def;
  return builder.value(OpKind::Dot,
                       {dot->operands[0], dot->operands[1], add_to(builder, sum, dot->operands[2])},
                       term->type, dot->attrs);
}

/// The operand that `op` scales or transposes, if `is_fixed` holds of the other.
Value* scaled_operand(const Op* op, const std::function<bool(Value*)>& is_fixed) {
  if (op == nullptr || op->operands.empty()) return nullptr;
  Value* first = op->operands[0];
  const auto has_all_axes = [&](const Value* x) {
    return x->type.rank() == op->result()->type.rank();
  };
  if (op->kind == OpKind::Neg || (op->kind == OpKind::Broadcast && has_all_axes(first)))
    return first;
  if (op->kind != OpKind::Mul && op->kind != OpKind::Div) return nullptr;
  Value* second = op->operands[1];
  if (is_fixed(second) && has_all_axes(first)) return first;
  return op->kind == OpKind::Mul && is_fixed(first) && has_all_axes(second) ? second : nullptr;
}

/// A value as `core`, and the ops that scale it, outermost first.
struct Scaled {
  Value* core;
  std::vector<Op*> ops;

  explicit Scaled(Value* value) : core(value) {}
  Scaled(Value* value, const std::function<bool(Value*)>& is_fixed) : core(value) {
    while (Value* inner = scaled_operand(core->def, is_fixed)) {
      ops.push_back(core->def);
      core = inner;
    }
  }

  /// The same multiple of `other`.
  Value* of(Builder& builder, Value* other) const {
    ValueMap map;
    map.set(core, other);
    for (auto op = ops.rbegin(); op != ops.rend(); ++op) other = clone(builder, *op, map)->result();
    return other;
  }
};

class Gatherer {
 public:
  Gatherer(BoundKernel& bound, const std::unordered_set<const Op*>& running)
      : kernel_(bound.kernel),
        uses_(bound.kernel),
        all_(contributions_of(bound)),
        running_(running) {}

  /// Makes one kind of change, wherever those cannot disturb each other.
  bool step() {
    bool changed = false;
    for (size_t i = 0; i < all_.size(); ++i) changed |= join_with_next(i);
    if (changed) return true;
    for (Op* op : all_) changed |= hoist({op});
    for (size_t i = 0; !changed && i < all_.size(); ++i) changed = defer(i);
    return changed;
  }

 private:
  bool join_with_next(size_t first) {
    const Access a{all_[first]};
    for (size_t i = first + 1; i < all_.size(); ++i) {
      const Access b{all_[i]};
      if (uses_.parent(a.op) != uses_.parent(b.op) || !have_same_address(a, b)) continue;
      Region& region = region_of(uses_, a.op);
      if (&region != &region_of(uses_, b.op)) continue;
      std::vector<Op*> ops;
      Builder builder(kernel_, ops, b.op->loc);
      b.op->operands.back() = builder.pointwise(OpKind::Add, {a.value(), b.value()});
      insert_at(region, b.op, 0, ops);
      std::erase(region.ops, a.op);
      return true;
    }
    return false;
  }

  /// Out of the innermost loop, and of the branches within that.
  bool hoist(Access access) {
    const Reach reach = reach_of(uses_, access);
    size_t level = reach.scopes.size() - 1;
    while (reach.scopes[level].is_branch()) --level;
    const Scope& scope = reach.scopes[level];
    const auto is_outer = [&](const Value* value) { return is_outside(uses_, value, scope.op); };
    std::vector<Value*> bases = address_of(access);
    bases.pop_back();
    if (scope.is_root() || reach.parts[level] != Part::Summed ||
        !std::ranges::all_of(bases, is_outer)) {
      return false;
    }
    const bool keeps_mask = is_outer(access.mask());
    const bool always_runs = level + 1 == reach.scopes.size() && keeps_mask &&
                             (running_.contains(scope.op) || known_length(scope.range).low > 0);
    if (!always_runs && !reach.stays_inside()) return false;

    // A sum of nothing is 0, however large a factor would have been.
    Scaled scaled(access.value(), [&](Value* factor) {
      return always_runs ? is_outer(factor) : factor->constant.has_value();
    });
    // A mask that stays in the loop selects from the whole value, which has its axes.
    if (!keeps_mask) scaled = Scaled(access.value());
    std::vector<Op*> before;
    Builder builder(kernel_, before, access.op->loc);
    const Loop loop{scope.op};
    Value* zeros = zeros_like(builder, scaled.core);
    zeros->name = access.tensor()->name;
    const size_t carry = add_carry(kernel_, loop, zeros);
    Builder inside = builder.inside(reach.scopes.back().region());
    Value* term = scaled.core;
    if (!keeps_mask) {
      term = inside.pointwise(OpKind::Select, {access.mask(), term, zeros});
      access.op->operands[access.tensor()->rank()] = kernel_.constant(DType::Bool, int64_t{1});
    }
    const auto is_alone = [&](const Op* op) { return uses_.of(op->result()).size() == 1; };
    const std::optional<size_t> inner = carry_of_sum(uses_, term);
    Value* next = term;
    if (inner && uses_.parent(term->def) == uses_.parent(access.op) &&
        std::ranges::all_of(scaled.ops, is_alone)) {
      Loop{term->def}.init(*inner) = loop.carried(carry);
    } else {
      next = add_to(inside, loop.carried(carry), term);
    }
    for (size_t i = reach.scopes.size(); --i > level;) {
      const Scope& branch = reach.scopes[i];
      branch.op->regions[branch.side].yields.push_back(next);
      branch.op->regions[1 - branch.side].yields.push_back(loop.carried(carry));
      next = kernel_.add_result(branch.op, next->type);
    }
    loop.next(carry) = next;
    std::erase(reach.scopes.back().region().ops, access.op);

    std::vector<Op*> after;
    Builder behind(kernel_, after, access.op->loc);
    access.op->operands.back() = scaled.of(behind, loop.op->results[carry]);
    behind.append(access.op);
    insert_at(region_of(uses_, loop.op), loop.op, 0, before);
    insert_at(region_of(uses_, loop.op), loop.op, 1, after);
    return true;
  }

  bool are_twins(Op* first, Op* second) const {
    if (first == second || first->kind != OpKind::For || second->kind != OpKind::For ||
        Loop{first}.is_endless() || &region_of(uses_, first) != &region_of(uses_, second)) {
      return false;
    }
    const Range a = Loop{first}.range();
    const Range b = Loop{second}.range();

    return a.begin == b.begin && a.end == b.end && a.step == b.step &&
           (a.axis == b.axis || (is_free(a.axis) && is_free(b.axis) && !a.axis->observable));
  }

  /// Computes a contribution again in a later loop that has one to the same tensor.
  bool defer(size_t first) {
    Op* op = all_[first];
    Op* loop = uses_.parent(op);
    const auto later =
        std::find_if(all_.begin() + static_cast<ptrdiff_t>(first), all_.end(), [&](Op* it) {
          return Access{it}.tensor() == Access{op}.tensor() && are_twins(loop, uses_.parent(it));
        });
    if (later == all_.end()) return false;
    const Cone cone(op->operands);
    std::vector<Op*> needed;
    for (Op* source : cone.ops()) {
      if (uses_.parent(source) == loop) needed.push_back(source);
    }
    const std::set<int> written = storages_written(kernel_.root);
    const auto is_cheap = [&](Op* it) {
      if (it->kind == OpKind::Load) return !written.contains(Access{it}.tensor()->storage);
      return is_pointwise(it->kind) || it->kind == OpKind::Broadcast || it->kind == OpKind::Iota;
    };
    if (cone.has_carries() || !std::ranges::all_of(needed, is_cheap)) return false;

    const Loop twin{uses_.parent(*later)};
    const Range from = Loop{loop}.range();
    const Range to = twin.range();
    ValueMap map;
    map.set({from.position, from.stop}, {to.position, to.stop});
    needed.push_back(op);
    for (const Op* source : needed) {
      for (const Value* operand : source->operands) {
        if (is_outside(uses_, operand, loop) && has_axis(operand, from.axis)) return false;
      }
    }
    Builder builder(kernel_, twin.body().ops);
    for (const Op* source : needed)
      std::ranges::replace(clone(builder, source, map)->result()->type.axes, from.axis, to.axis);
    std::erase(loop->regions[0].ops, op);
    return true;
  }

  Kernel& kernel_;
  const Uses uses_;
  const std::vector<Op*> all_;
  const std::unordered_set<const Op*>& running_;
};

/// Into the loop whose sum it is a multiple of.
bool scatter_once(Kernel& kernel, Access access) {
  const Uses uses(kernel);
  const auto precedes_loop = [](Value* value) { return !Cone({value}).has(OpKind::For); };
  const Scaled scaled(access.value(), precedes_loop);
  const Loop loop{scaled.core->def};
  const std::optional<size_t> place = carry_of_sum(uses, scaled.core);
  if (!place || uses.parent(loop.op) != uses.parent(access.op) ||
      has_axis(access.op, loop.range().axis) ||
      !std::ranges::all_of(address_of(access), precedes_loop)) {
    return false;
  }
  const size_t carry = *place;
  Builder builder(kernel, loop.body().ops, access.op->loc);
  ValueMap map;
  map.set(scaled.core, loop.next(carry));
  for (Value*& operand : access.op->operands) operand = recompute(builder, operand, map);
  std::erase(region_of(uses, access.op).ops, access.op);
  builder.append(access.op);
  ValueMap restart;
  restart.set(loop.carried(carry), loop.init(carry));
  replace_uses(loop.op, restart);
  simplify(kernel);
  return true;
}

}  // namespace

void fold_repeated_dimensions(BoundKernel& bound) {
  Kernel& kernel = bound.kernel;
  const auto repeats = [&](const Tensor* tensor, int dim) {
    return bound.buffer_of(tensor).kind == Buffer::Kind::Sum && tensor->strides[dim]->as_int() == 0;
  };
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap&) {
    if (op->kind != OpKind::Atomic) return false;
    const Access access{op};
    std::vector<Index> indices = access.indices();
    std::set<int, std::greater<>> freed;
    for (int i = 0; i < access.tensor()->rank(); ++i) {
      if (repeats(access.tensor(), i))
        freed.insert(std::exchange(indices[i], {kernel.index(0)}).dim);
    }
    if (freed.empty()) return false;
    Value* value = access.value();
    const bool is_plain =
        access.mask()->is_scalar() && std::ranges::all_of(indices, &Value::is_scalar, &Index::base);
    for (const int dim : freed) {
      if (dim < 0 || !is_plain || std::ranges::count(indices, dim, &Index::dim) > 0) continue;
      value = builder.reduce(OpKind::Add, value, dim);
      for (Index& index : indices) index.dim -= index.dim > dim ? 1 : 0;
    }
    builder.atomic(access.tensor(), indices, {value}, "add", "relaxed", access.mask());
    return true;
  });
  for (Tensor* tensor : kernel.tensors) {
    for (int i = 0; i < tensor->rank(); ++i) {
      if (repeats(tensor, i) && tensor->sizes[i]->as_int() != 0) tensor->sizes[i] = kernel.index(1);
    }
  }
}

void gather_sums(BoundKernel& bound, const std::unordered_set<const Op*>& running) {
  do {
    simplify(bound.kernel);
  } while (Gatherer(bound, running).step());
}

bool scatter_sum(Kernel& kernel, Op* contribution, const Op* loop) {
  while (Uses(kernel).parent(contribution) != loop) {
    if (!scatter_once(kernel, {contribution})) return false;
  }
  return true;
}

void separate_products(Kernel& kernel) {
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap&) {
    const Loop loop{op};
    if (op->kind != OpKind::For || loop.carry_count() != 1 || contains_effect(op)) return false;
    const std::vector<Op*> dots = ops_of_kind(op, OpKind::Dot);
    if (dots.size() != 2 || dots[0]->operands[2] != loop.carried(0) ||
        dots[1]->operands[2] != dots[0]->result() || loop.next(0) != dots[1]->result()) {
      return false;
    }
    const Cone first({dots[0]->operands[0], dots[0]->operands[1]});
    const Cone second({dots[1]->operands[0], dots[1]->operands[1]});
    const auto is_shared = [&](const Op* it) { return second.has(it) && it->kind == OpKind::Load; };
    if (first.has_carries() || second.has_carries() || std::ranges::any_of(first.ops(), is_shared))
      return false;
    ValueMap map;
    const Loop copy{clone(builder, op, map)};
    copy.next(0) = map(dots[0]->result());
    loop.init(0) = copy.op->result();
    dots[1]->operands[2] = loop.carried(0);
    return false;
  });
  remove_dead_code(kernel);
}

}  // namespace deuteron::autodiff
