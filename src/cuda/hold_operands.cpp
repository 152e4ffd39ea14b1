#include "cuda/lowering.h"

namespace deuteron::cuda {

using namespace ir;

void hold_operands(Kernel& kernel, Lowering& lowering) {
  if (!lowering.schedule.holds_left) return;
  const Uses uses(kernel);
  const Mapping& mapping = lowering.mapping;
  rewrite(kernel, [&](Op* loop, Builder& builder, ValueMap&) {
    if (loop->kind != OpKind::For) return false;
    for (Op* dot : loop->regions[0].ops) {
      if (dot->kind != OpKind::Wgmma) continue;
      Value*& left = dot->operands[0];
      if (!is_shared(left) || !is_half(left->dtype()) || dot->get("a_k") == mapping.row_dim() ||
          uses.is_inside(left->def, loop)) {
        continue;
      }
      left = builder.value(OpKind::FromShared, {left},
                           {left->dtype(), left->type.axes, mapping.left_operand(left->type)});
    }
    return false;
  });
}

}  // namespace deuteron::cuda
