#include "passes/effects.h"

#include <algorithm>

#include "ir/rewrite.h"

namespace deuteron {

using ir::OpKind;

bool has_effect(const ir::Op* op) {
  return ir::acts_on_the_world(op) || op->kind == OpKind::Break ||
         (ir::is_lowered(op->kind) && (op->results.empty() || op->has("effect")));
}

bool contains_effect(ir::Op* op) { return ir::contains(op, has_effect); }

bool has_fence(ir::Op* op) {
  return ir::contains(op, [](const ir::Op* inner) {
    return inner->kind == OpKind::Atomic ? inner->get<std::string>("order") != "relaxed"
                                         : inner->kind == OpKind::Assembly && has_effect(inner);
  });
}

std::set<int> storages_written(ir::Op* op) {
  std::set<int> storages;
  ir::walk(op, [&](const ir::Op* inner) {
    if (!has_effect(inner)) return;
    for (const auto& [name, attribute] : inner->attrs) {
      if (const auto* tensor = std::get_if<ir::Tensor*>(&attribute))
        storages.insert((*tensor)->storage);
    }
  });
  return storages;
}

bool reads_masks(const ir::Op* op) { return op->kind >= OpKind::Load && op->kind <= OpKind::Dot; }

bool works_along_dim(const ir::Op* op) {
  return op->kind == OpKind::Reduce || op->kind == OpKind::LogSumExp || op->kind == OpKind::Sort ||
         ir::is_combination(op->kind);
}

std::vector<ir::Axis*> axes_of(const ir::Op* op) {
  std::vector<ir::Axis*> axes;
  for (const auto* values : {&op->operands, &op->results}) {
    for (const ir::Value* value : *values) {
      for (ir::Axis* axis : value->type.axes) {
        if (std::find(axes.begin(), axes.end(), axis) == axes.end()) axes.push_back(axis);
      }
    }
  }
  return axes;
}

bool has_layout(const ir::Op* op) {
  const auto has = [](const ir::Value* value) { return value->type.layout.has_value(); };
  return std::ranges::any_of(op->operands, has) || std::ranges::any_of(op->results, has);
}

bool has_axis(const ir::Value* value, const ir::Axis* axis) {
  return std::find(value->type.axes.begin(), value->type.axes.end(), axis) !=
         value->type.axes.end();
}

bool has_axis(const ir::Op* op, const ir::Axis* axis) {
  const auto has = [&](const ir::Value* value) { return has_axis(value, axis); };
  return std::any_of(op->operands.begin(), op->operands.end(), has) ||
         std::any_of(op->results.begin(), op->results.end(), has);
}

}  // namespace deuteron
