#include "autodiff/rules.h"

#include <algorithm>

#include "autodiff/rule_groups.h"

namespace deuteron::autodiff {
namespace {

using ir::DType;
using ir::OpKind;

/// Whether the op is constant but for jumps.
bool is_step_function(const ir::Op* op) {
  const OpKind kind = op->kind;
  if (kind == OpKind::Cast) {
    return ir::is_float(op->operands[0]->dtype()) && !ir::is_float(op->result()->dtype());
  }
  if (kind == OpKind::FloorDiv) return ir::is_float(op->result()->dtype());
  return ir::is_comparison(kind) || (kind >= OpKind::Floor && kind <= OpKind::Trunc);
}

bool only_moves(OpKind kind) {
  return kind == OpKind::Cast || kind == OpKind::Select || kind == OpKind::StraightThrough ||
         kind == OpKind::Broadcast || kind == OpKind::Reshape || kind == OpKind::Extract ||
         kind == OpKind::Sort;
}

void require_rule(const ir::Op* op, const Sweep& sweep) {
  if (op->has("refusal")) {
    throw Error(Code::Gradient, op->loc,
                fmt("{}, so its gradient is ambiguous", op->get<std::string>("refusal")))
        .help("detach the tiles that are loaded from it instead, or write under torch.no_grad()");
  }
  if (op->kind == OpKind::Assembly) {
    throw Error(Code::Gradient, op->loc, "inline assembly cannot be differentiated")
        .help(
            "give its result the gradient of a formula with dl.straight_through(result, formula), "
            "or none with detach()");
  }
  if (op->kind == OpKind::Bitcast) {
    throw Error(Code::Gradient, op->loc,
                fmt("reading the bits of {} as {} cannot be differentiated",
                    op->operands[0]->dtype(), op->result()->dtype()))
        .help(
            "give the final value the gradient of a formula with dl.straight_through(value, "
            "formula), or none with detach()");
  }
  const auto is_active_integer = [&](const ir::Value* x) {
    return !ir::is_float(x->dtype()) && sweep.is_active(x);
  };
  if (!only_moves(op->kind) && std::ranges::any_of(op->operands, is_active_integer)) {
    throw Error(Code::Gradient, op->loc,
                fmt("'{}' of integers whose gradient is wanted cannot be differentiated", op->kind))
        .help("convert them to floats before computing with them");
  }
}

}  // namespace

bool passes_gradient(const ir::Op* op, size_t index) {
  if (op->operands[index]->dtype() == DType::Bool || op->results.empty()) return false;
  if (op->kind == OpKind::StraightThrough) return index == 1 || op->has("refusal");
  if (op->kind == OpKind::Extract) return index + 1 == op->operands.size();
  return !ir::is_pointwise(op->kind) || takes_gradient(op, 0);
}

bool takes_gradient(const ir::Op* op, size_t index) {
  const DType dtype = op->results[index]->dtype();
  if (dtype == DType::Bool) return false;
  if (op->kind == OpKind::Sort) return index == 0;
  if (ir::is_combination(op->kind) && !ir::is_float(dtype)) {
    // Beside floats, integers are positions and flags.
    return std::ranges::none_of(op->results,
                                [](const ir::Value* x) { return ir::is_float(x->dtype()); });
  }
  return !is_step_function(op);
}

void pull_back(const ir::Op* op, Sweep& sweep) {
  require_rule(op, sweep);
  if (ir::is_pointwise(op->kind)) return pull_back_pointwise(op, sweep);
  if (ir::is_combination(op->kind)) return pull_back_combination(op, sweep);
  if (sweep.gradient(op->result()) == nullptr && op->kind != OpKind::LogSumExp) return;
  if (!sweep.is_active(op->operands.back())) return;
  // clang-format off
  switch (op->kind) {
    case OpKind::Broadcast: return pull_back_broadcast(op, sweep);
    case OpKind::Reshape: return pull_back_reshape(op, sweep);
    case OpKind::Extract: return pull_back_extract(op, sweep);
    case OpKind::Sort: return pull_back_sort(op, sweep);
    case OpKind::Reduce: return pull_back_reduce(op, sweep);
    case OpKind::LogSumExp: return pull_back_log_sum_exp(op, sweep);
    default: internal_error(fmt("{} is for the sweep to differentiate", op->kind));
  }
  // clang-format on
}

}  // namespace deuteron::autodiff
