#include "passes/remove_straight_through.h"

#include "ir/rewrite.h"
#include "passes/simplify.h"

namespace deuteron {

void remove_straight_through(ir::Kernel& kernel) {
  ir::walk(kernel.root, [](ir::Op* op) { op->attrs.erase("first"); });
  if (ir::ops_of_kind(kernel.root, ir::OpKind::StraightThrough).empty()) return;
  ir::rewrite(kernel, [](const ir::Op* op, ir::Builder& builder, ir::ValueMap& map) {
    if (op->kind != ir::OpKind::StraightThrough) return false;
    ir::Value* value = builder.broadcast(op->operands[0], op->result()->type.axes,
                                         ir::dims_without(op->operands[0]->type.rank(), -1));
    if (value->def != nullptr && value->name.empty()) value->name = op->result()->name;
    map.set(op->result(), value);
    return true;
  });
  remove_dead_code(kernel);
}

}  // namespace deuteron
