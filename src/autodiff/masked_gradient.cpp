#include "autodiff/masked_gradient.h"

#include <algorithm>
#include <utility>

#include "passes/fold.h"

namespace deuteron::autodiff {
namespace {

using ir::Ints;
using ir::Op;
using ir::OpKind;
using ir::Value;

// The search looks at this many ops, so that a rule takes constant time.
constexpr int kMostSteps = 64;

Ints all_dims(const Value* value) { return ir::dims_without(value->type.rank(), -1); }

/// Where the dimensions of an operand of `op` lie, if those of its result lie at `dims`.
Ints operand_dims(const Op* op, const Value* operand, const Ints& dims) {
  if (operand->is_scalar()) return {};
  if (op->kind != OpKind::Broadcast) return dims;
  Ints inner = op->get<Ints>("dims");
  for (int64_t& dim : inner) dim = dims[dim];
  return inner;
}

class Search {
 public:
  /// Takes the outer selects off `gradient`, and gives what they select.
  Value* strip(Value* gradient, std::vector<Condition>& found) {
    const Ints dims = all_dims(gradient);
    while (steps_ > 0) {
      const int arm = live_arm(gradient);
      if (arm == 0 || gradient->def->operands[arm]->type != gradient->type) break;
      add_condition(gradient->def, gradient->def->operands[0], dims, arm == 1, found);
      gradient = gradient->def->operands[arm];
    }
    collect(gradient, dims, found);
    return gradient;
  }

 private:
  /// Of a select with a zero, the other arm; else 0.
  static int live_arm(const Value* value) {
    if (!value->is(OpKind::Select)) return 0;
    if (is_constant(value->def->operands[2], 0)) return 1;
    return is_constant(value->def->operands[1], 0) ? 2 : 0;
  }

  void add_condition(const Op* user, Value* value, const Ints& user_dims, bool holds,
                     std::vector<Condition>& found) {
    const Condition condition{value, operand_dims(user, value, user_dims), holds};
    const bool is_negation = value->is(OpKind::Not);
    if (--steps_ > 0 && (is_negation || value->is(OpKind::Broadcast) ||
                         value->is(holds ? OpKind::And : OpKind::Or))) {
      for (Value* part : value->def->operands) {
        add_condition(value->def, part, condition.dims, holds != is_negation, found);
      }
    } else if (!is_constant(value, holds ? 1 : 0) && std::ranges::count(found, condition) == 0) {
      found.push_back(condition);
    }
  }

  /// Adds conditions outside which `value` is 0.
  void collect(Value* value, const Ints& dims, std::vector<Condition>& found) {
    Op* op = value->def;
    if (op == nullptr || --steps_ <= 0) return;
    const auto follow = [&](int i, std::vector<Condition>& into) {
      collect(op->operands[i], operand_dims(op, op->operands[i], dims), into);
    };
    if (const int arm = live_arm(value)) {
      add_condition(op, op->operands[0], dims, arm == 1, found);
      follow(arm, found);
    } else if (op->kind == OpKind::Load) {
      add_condition(op, ir::Access{op}.mask(), dims, true, found);
    } else if (op->kind == OpKind::Broadcast || op->kind == OpKind::Cast) {
      follow(0, found);
    } else if (op->kind == OpKind::Add) {
      std::vector<Condition> left;
      std::vector<Condition> right;
      follow(1, right);
      if (!right.empty()) follow(0, left);
      for (const Condition& condition : left) {
        if (std::ranges::count(right, condition) > std::ranges::count(found, condition)) {
          found.push_back(condition);
        }
      }
    }
  }

  int steps_ = kMostSteps;
};

}  // namespace

Term Condition::met(ir::Builder& builder, const std::vector<ir::Axis*>& axes) const {
  const Term test = holds ? Term{&builder, value} : ~Term{&builder, value};
  return value->is_scalar() ? test : test.with(builder.broadcast(test.value, axes, dims));
}

MaskedGradient MaskedGradient::of(ir::Builder& builder, Value* gradient) {
  MaskedGradient masked;
  masked.inner = {&builder, Search().strip(gradient, masked.conditions)};
  return masked;
}

MaskedGradient MaskedGradient::summed_to(const Ints& dims, const Sweep* sweep) const {
  const ir::Type& type = inner.value->type;
  Ints places(type.rank(), -1);
  std::vector<ir::Axis*> axes;
  for (const int64_t dim : dims) {
    places[dim] = static_cast<int64_t>(axes.size());
    axes.push_back(type.axes[dim]);
  }
  return moved(places, [&](Term sum) {
    for (int dim = type.rank() - 1; dim >= 0; --dim) {
      if (places[dim] >= 0) continue;
      if (sweep != nullptr) sum.value = sweep->with_masked_lanes(sum.value, dim);
      sum = sum.reduce(OpKind::Add, dim);
    }
    Ints order = places;
    std::erase(order, -1);
    return sum.with(sum.builder->broadcast(sum.value, axes, order));
  });
}

Term MaskedGradient::whole() const {
  Term result = inner;
  for (auto condition = conditions.rbegin(); condition != conditions.rend(); ++condition) {
    result = condition->met(*inner.builder, inner.value->type.axes).select(result, inner.number(0));
  }
  return result;
}

void MaskedGradient::split(const Ints& dims, std::vector<Condition>& mixed,
                           std::vector<Condition>& kept) const {
  for (const Condition& condition : conditions) {
    Condition placed = condition;
    for (int64_t& dim : placed.dims) dim = dims[dim];
    if (std::ranges::count(placed.dims, -1) > 0) {
      mixed.push_back(condition);
    } else {
      kept.push_back(std::move(placed));
    }
  }
}

}  // namespace deuteron::autodiff
