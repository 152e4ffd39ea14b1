#include "autodiff/plan_steps.h"

#include <algorithm>
#include <set>
#include <utility>

#include "ir/rewrite.h"
#include "passes/pass_runner.h"
#include "passes/simplify.h"

namespace deuteron::autodiff {
namespace {

using ir::OpKind;
using ir::Value;
using Kind = Buffer::Kind;

/// Spells the writes to `Sum` buffers in their dtypes, and as stores where those will do.
void spell_writes(Step& step, const std::set<int>& fresh) {
  BoundKernel& bound = step.bound;
  ir::rewrite(bound.kernel, [&](ir::Op* op, ir::Builder& builder, ir::ValueMap&) {
    if (op->kind != OpKind::Atomic && op->kind != OpKind::Store) return false;
    const ir::Access access{op};
    ir::Tensor* tensor = access.tensor();
    const Buffer buffer = bound.buffer_of(tensor);
    if (buffer.kind != Kind::Sum) return false;
    Value* value = access.value();
    const Write write = step.writes.at(buffer.index);
    if (write == Write::Colliding || write == Write::Final) {
      op->operands.back() = builder.cast(value, tensor->dtype);
      if (access.is_atomic()) op->result()->type.dtype = tensor->dtype;
      return false;
    }
    if (!fresh.contains(buffer.index)) {
      Value* old = builder.load(tensor, access.indices(), value->type.axes, access.mask());
      value = builder.pointwise(OpKind::Add, {builder.cast(old, value->dtype()), value});
    }
    builder.store(tensor, access.indices(), builder.cast(value, tensor->dtype), access.mask());
    return true;
  });
}

/// An incoming gradient may have been widened since the kernel was derived.
void widen_loads(ir::Kernel& kernel) {
  ir::rewrite(kernel, [&](ir::Op* op, ir::Builder& builder, ir::ValueMap& map) {
    const ir::Access access{op};
    if (op->kind != OpKind::Load || access.tensor()->dtype == op->result()->dtype()) return false;
    Value* loaded =
        builder.load(access.tensor(), access.indices(), op->result()->type.axes, access.mask());
    map.set(op->result(), builder.cast(loaded, op->result()->dtype()));
    return true;
  });
}

class StepWriter {
 public:
  StepWriter(Surroundings& around, GradientBuffers& gradients, PlanWriter& writer)
      : around_(around),
        gradients_(gradients),
        writer_(writer),
        kept_(around.scratch_slots.size()) {
    around.scratch_slots.resize(around.scratch.size(), -1);
  }

  void write(Step& step) {
    BoundKernel& bound = step.bound;
    std::set<int> fresh;
    for (const Buffer buffer : bound.tensors) {
      if (buffer.kind != Kind::Sum && buffer.kind != Kind::Running) continue;
      const Operand& operand = around_.operands[buffer.index];
      if (buffer.kind == Kind::Running && step.is_rehearsal) gradients_.back_up(operand.base);
      if (buffer.kind == Kind::Sum && gradients_.prepare(operand, step.writes.at(buffer.index)))
        fresh.insert(buffer.index);
    }
    std::vector<TensorSlot> slots;
    for (ir::Tensor* tensor : bound.kernel.tensors) slots.push_back(bind(bound, tensor));
    widen_loads(bound.kernel);
    spell_writes(step, fresh);
    PassRunner(bound.kernel).check("place_sums");
    BoundKernel launched = std::exchange(bound, {});
    bound.tensors = launched.tensors;
    writer_.launch(std::move(launched), std::move(slots));
    gradients_.restore();
  }

  /// Frees the scratch that none of the steps from `next` on names.
  void release_scratch(const std::vector<Step>& steps, size_t next) {
    for (size_t i = kept_; i < around_.scratch_slots.size(); ++i) {
      const auto names_it = [&](const Step& step) {
        return std::ranges::count(step.bound.tensors, Buffer{Kind::Scratch, static_cast<int>(i)}) >
               0;
      };
      TensorSlot& slot = around_.scratch_slots[i];
      if (slot >= 0 &&
          std::none_of(steps.begin() + static_cast<ptrdiff_t>(next), steps.end(), names_it))
        writer_.emit(plan::Release{std::exchange(slot, -1)});
    }
  }

 private:
  TensorSlot bind(BoundKernel& bound, ir::Tensor* tensor) {
    const Buffer buffer = bound.buffer_of(tensor);
    if (buffer.kind == Kind::Before || buffer.kind == Kind::After)
      return around_.primal(bound, tensor);
    if (buffer.kind != Kind::Scratch) {
      return gradients_.bind(bound, tensor, around_.operands[buffer.index],
                             around_.alignments[buffer.index]);
    }
    TensorSlot& slot = around_.scratch_slots[buffer.index];
    const Scratch& scratch = around_.scratch[buffer.index];
    if (slot < 0) slot = writer_.allocate(scratch.dtype, scratch.sizes).slot;
    return slot;
  }

  Surroundings& around_;
  GradientBuffers& gradients_;
  PlanWriter& writer_;
  size_t kept_;
};

}  // namespace

void write_steps(BoundKernel backward, Surroundings& around, GradientBuffers& gradients,
                 PlanWriter& writer, const Request& request) {
  PassRunner(backward.kernel).check("reverse_kernel");
  for (const Buffer buffer : backward.tensors) {
    if (buffer.kind == Kind::Running) gradients.make_summable(around.operands[buffer.index].base);
  }
  std::vector<Target> targets;
  for (const Operand& operand : around.operands) targets.push_back(gradients.target_of(operand));
  std::vector<Step> steps = place_sums(std::move(backward), targets, around.scratch, request);
  for (Step& step : steps) {
    simplify(step.bound.kernel);
    step.bound.drop_unused();
  }
  std::erase_if(steps, [](const Step& step) { return step.bound.kernel.body().ops.empty(); });
  StepWriter step_writer(around, gradients, writer);
  for (size_t i = 0; i < steps.size(); ++i) {
    step_writer.write(steps[i]);
    step_writer.release_scratch(steps, i + 1);
  }
}

}  // namespace deuteron::autodiff
