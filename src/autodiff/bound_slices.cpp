#include "autodiff/bound_slices.h"

#include <algorithm>
#include <functional>

#include "ir/plan_arithmetic.h"
#include "passes/tile_slice.h"
#include "support/math.h"

namespace deuteron::autodiff {
namespace {

using plan::Expr;

// So that short rows share one backward.
constexpr int64_t kLeastBound = 64;

void for_each_launch(const plan::Block& block,
                     const std::function<void(const plan::Launch&)>& visit) {
  for (const plan::Statement& statement : block) {
    if (const auto* launch = std::get_if<plan::Launch>(&statement.action)) {
      visit(*launch);
    } else if (const auto* counted = std::get_if<plan::For>(&statement.action)) {
      for_each_launch(counted->body, visit);
    } else if (const auto* loop = std::get_if<plan::While>(&statement.action)) {
      for_each_launch(loop->body, visit);
    } else if (const auto* branch = std::get_if<plan::If>(&statement.action)) {
      for_each_launch(branch->then_body, visit);
      for_each_launch(branch->else_body, visit);
    }
  }
}

bool follows_from(const Expr& expr, const std::vector<plan::Input>& inputs) {
  if (expr.kind == plan::ExprKind::Slot)
    return std::ranges::count(inputs, expr.slot, &plan::Input::slot) > 0;
  return std::ranges::all_of(expr.operands,
                             [&](const Expr& operand) { return follows_from(operand, inputs); });
}

}  // namespace

std::vector<Expr> bound_slices(plan::Plan& plan, const std::vector<plan::Input>& inputs,
                               const std::vector<ir::Number>& scalars) {
  std::vector<Expr> conditions;
  for_each_launch(plan.body, [&](const plan::Launch& launch) {
    ir::Kernel& kernel = plan.kernels[launch.kernel];
    for (ir::Axis* axis : kernel.axes) {
      if (axis->block != ir::Axis::kUnbounded || can_tile_slice(kernel, axis)) continue;
      const Expr& length =
          launch.scalars[std::ranges::find(kernel.scalars, axis->length) - kernel.scalars.begin()];
      if (!follows_from(length, inputs)) {
        throw Error(Code::Gradient, kernel.loc,
                    "the gradient must hold a whole slice, whose length the arguments do not tell")
            .help("cover that dimension with a dl.tile loop");
      }
      axis->block = next_power_of_two(std::max(evaluate_int(length, scalars), kLeastBound));
      axis->length->hint = axis->block;
      conditions.push_back(at_most(length, plan::integer(axis->block)));
      if (axis->block > kLeastBound)
        conditions.push_back(less(plan::integer(axis->block / 2), length));
    }
  });
  return conditions;
}

}  // namespace deuteron::autodiff
