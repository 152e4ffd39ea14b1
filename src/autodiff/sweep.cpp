#include "autodiff/sweep.h"

#include <algorithm>

#include "autodiff/rules.h"
#include "passes/access_facts.h"
#include "passes/effects.h"
#include "passes/fold.h"
#include "passes/spell_log_sum_exp.h"

namespace deuteron::autodiff {

using namespace ir;

void Sweeper::run() {
  const Op* source = draft_.root;
  Op* root = make_root(draft_.kernel(), ranges(source), source->loc);
  Region& body = root->regions[0];
  for (size_t i = 0; i < body.args.size(); ++i) {
    body.args[i]->name = source->regions[0].args[i]->name;
  }
  primals_.set(source->regions[0].args, body.args);
  ranges_ = ranges(root);
  sweep({draft_.kernel(), body.ops, root->loc}, source->regions[0], {});
}

Gradients Sweeper::sweep(Builder builder, const Region& region,
                         const std::vector<Gradient>& seeds) {
  for (Op* op : region.ops) {
    if (op->kind != OpKind::Break) replay(builder, op);
  }
  Gradients gradients;
  for (size_t i = 0; i < seeds.size(); ++i) add(builder, gradients, region.yields[i], seeds[i]);
  for (auto op = region.ops.rbegin(); op != region.ops.rend(); ++op) {
    builder.loc = (*op)->loc;
    reverse(builder, *op, gradients);
    for (const Value* result : (*op)->results) gradients.erase(result);
  }
  return gradients;
}

/// Computes the results of `op` again, without its effects.
void Sweeper::replay(Builder& builder, Op* op) {
  builder.loc = op->loc;
  Tensor* source = op->kind == OpKind::Load ? memory_.source_of({op}) : nullptr;
  if (acts_on_the_world(op) || (op->kind == OpKind::Load && source == nullptr)) {
    for (Value* result : op->results) primals_.set(result, saver_.load(builder, result, primals_));
    return;
  }
  if (op->kind == OpKind::StraightThrough) {
    Value* value = primals_(op->operands[0]);
    if (value->is_scalar()) value = builder.splat(value, op->result()->type.axes);
    return primals_.set(op->result(), value);
  }
  Op* copy = clone(builder, op, primals_, [&](Builder& inside, Op* x) { replay(inside, x); });
  if (source != nullptr) copy->attrs["tensor"] = source;
  for (Value* result : op->results) {
    if (Value* known = draft_.note(result).known) {
      primals_.set(result, primals_(known));
    } else if (Value* saved = saver_.load_if_worthwhile(builder, result, primals_)) {
      primals_.set(result, saved);
    }
  }
  if (op->kind == OpKind::LogSumExp && primals_(op->result()) != copy->result()) {
    const LogSumExp step{copy};
    primals_.set(LogSumExp{op}.weights(),
                 spell_weights(builder, step, step.scores(), primals_(op->result())));
  }
}

void Sweeper::add(Builder& builder, Gradients& gradients, Value* value,
                  const Gradient& term) const {
  if (term.value != nullptr && is_active_(value)) gradients.add(builder, value, term);
}

void Sweeper::reverse(Builder& builder, Op* op, Gradients& gradients) {
  const auto has_gradient = [&](const Value* x) { return gradients.of(x).value != nullptr; };
  const auto takes_gradient = [&](Access x) { return x.writes() && memory_.has_gradient(x); };
  if (std::ranges::none_of(op->results, has_gradient) &&
      std::ranges::none_of(accesses_under(op), takes_gradient)) {
    return;
  }
  if (op->kind == OpKind::Load) {
    memory_.give(builder, {op}, primals_, gradients.of(op->result()).whole(builder));
  } else if (is_access(op->kind)) {
    Value* value = Access{op}.value();
    Value* taken = memory_.take(builder, {op}, primals_);
    add(builder, gradients, value, {without_skipped(builder, op, value, taken)});
  } else if (op->kind == OpKind::Dot) {
    reverse_dot(builder, op, gradients);
  } else if (op->kind == OpKind::If) {
    reverse_branch(builder, op, gradients);
  } else if (op->kind == OpKind::For) {
    const Loop loop{op};
    if (loop.is_endless() || memory_.is_ordered(op) || !is_active_.only_sums(loop)) {
      reverse_recurrence(builder, loop, gradients);
    } else {
      reverse_sums(builder, loop, gradients);
    }
  } else if (draft_.note(op->result()).is_transparent) {
    for (const int arm : {1, 2}) {
      add(builder, gradients, op->operands[arm], gradients.of(op->result()));
    }
  } else {
    reverse_by_rule(builder, op, gradients);
  }
}

/// Rules are linear, so the gradients' factor passes them by.
void Sweeper::reverse_by_rule(Builder& builder, const Op* op, Gradients& gradients) {
  double factor = 1;
  for (const Value* result : op->results) {
    if (gradients.of(result).value != nullptr) factor = gradients.of(result).factor;
  }
  Sweep sweep{
      .builder = builder,
      .primal = [&](Value* value) { return primals_(value); },
      .is_active = [&](const Value* value) { return is_active_(value); },
      .gradient =
          [&](const Value* value) {
            const Gradient gradient = gradients.of(value);
            return gradient.value == nullptr ? nullptr : gradient.over(builder, factor);
          },
      .add =
          [&](Value* value, Value* term) {
            add(builder, gradients, value, {without_skipped(builder, op, value, term), factor});
          },
      .valid_lanes = [&](const Axis* axis) { return valid_lanes(builder, axis); },
      .counts_masked_lanes = [&](const Axis* axis) { return carried_masks_.contains(axis); },
      .with_masked_lanes = [&](Value* g, int dim) { return with_masked_lanes(builder, g, dim); }};
  pull_back(op, sweep);
}

Value* Sweeper::valid_lanes(Builder& builder, const Axis* axis) const {
  const auto range = std::find_if(ranges_.rbegin(), ranges_.rend(),
                                  [&](const Range& other) { return other.axis == axis; });
  if (range == ranges_.rend()) return axis->length;
  return builder.pointwise(OpKind::Sub, {range->stop, range->position});
}

}  // namespace deuteron::autodiff
