// Writes the backward: each region of the draft once more, and then its ops' derivatives in
// reverse.
#pragma once

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "autodiff/adjoints.h"
#include "autodiff/memory.h"
#include "autodiff/saving.h"

namespace deuteron::autodiff {

/// It computes all that it could need, and leaves the rest to the removal of dead code.
class Sweeper {
 public:
  Sweeper(Draft& draft, const Activity& is_active, const Memory& memory, Saver& saver)
      : draft_(draft), is_active_(is_active), memory_(memory), saver_(saver) {}

  /// Makes the backward the kernel's root.
  void run();

  /// The results of its loops that are sums of gradients, from 0.
  const std::unordered_set<const ir::Value*>& sums() const { return sums_; }

 private:
  using Values = std::vector<ir::Value*>;

  /// A loop of the backward, which joins its region only once it is complete.
  struct OpenLoop {
    ir::Loop loop;
    ir::Builder inside;
  };

  /// Some steps of a loop that are reversed together.
  struct Stretch {
    ir::Value* first = nullptr;  // Counted in steps.
    ir::Value* count = nullptr;
    Values states;  // What the loop carries into the first.
  };

  // sweep.cpp
  /// `seeds` are the gradients of the yields. Gives those of the arguments and of outer values.
  Gradients sweep(ir::Builder builder, const ir::Region& region,
                  const std::vector<Gradient>& seeds);
  void replay(ir::Builder& builder, ir::Op* op);
  void reverse(ir::Builder& builder, ir::Op* op, Gradients& gradients);
  void reverse_by_rule(ir::Builder& builder, const ir::Op* op, Gradients& gradients);
  void add(ir::Builder& builder, Gradients& gradients, ir::Value* value,
           const Gradient& term) const;
  ir::Value* valid_lanes(ir::Builder& builder, const ir::Axis* axis) const;

  // sweep_dots.cpp
  void reverse_dot(ir::Builder& builder, const ir::Op* dot, Gradients& gradients);
  ir::Value* operand_as(ir::Builder& builder, ir::Value* operand, ir::DType dtype) const;

  // sweep_control.cpp
  void reverse_branch(ir::Builder& builder, const ir::Op* op, Gradients& gradients);
  void reverse_sums(ir::Builder& builder, ir::Loop loop, Gradients& gradients);
  static OpenLoop open_loop(const ir::Builder& builder, const ir::Range& range,
                            const Values& inits);
  /// Sums over the iterations what they add to the gradients of outer values.
  void close_loop(ir::Builder& builder, OpenLoop& open, const Gradients& terms, Gradients& sums);
  Gradients sweep_body(const ir::Builder& builder, ir::Loop loop, const ir::Range& range,
                       const Values& states, const std::vector<Gradient>& seeds);

  // sweep_masks.cpp
  /// Sweeps the body of a loop, over the last of `ranges_`.
  Gradients sweep_tile(ir::Builder builder, ir::Loop loop, const std::vector<Gradient>& seeds);
  /// What `op` gives an operand, less the masked lanes that it skips. Null stays null.
  ir::Value* without_skipped(ir::Builder& builder, const ir::Op* op, const ir::Value* operand,
                             ir::Value* gradient) const;
  /// A gradient whose sum along `dim` takes in the masked lanes, if they count.
  ir::Value* with_masked_lanes(ir::Builder& builder, ir::Value* gradient, int dim) const;

  // sweep_steps.cpp
  void reverse_recurrence(ir::Builder& builder, ir::Loop loop, Gradients& gradients);
  ir::Value* count_steps(ir::Builder& builder, ir::Loop loop);
  ir::Value* position_of(ir::Builder& builder, ir::Loop loop, ir::Value* step) const;
  Values advance(ir::Builder& builder, ir::Loop loop, const Stretch& stretch);
  /// These take the gradients of the active carries after the steps, and give those before them.
  Values reverse_stretch(ir::Builder& builder, ir::Loop loop, const Stretch& stretch,
                         Values lengths, const Values& later, Gradients& outer);
  Values reverse_step(ir::Builder& builder, ir::Loop loop, const Stretch& step, const Values& later,
                      Gradients& outer);
  std::vector<size_t> active_carries(ir::Loop loop) const;

  Draft& draft_;
  const Activity& is_active_;
  const Memory& memory_;
  Saver& saver_;
  ir::ValueMap primals_;           // The latest copy of each value of the draft.
  std::vector<ir::Range> ranges_;  // Those of the backward that stand for the draft's, around here.
  std::unordered_set<const ir::Value*> sums_;
  /// The valid lanes of those axes around here whose masked lanes count, by way of a carry.
  std::unordered_map<const ir::Axis*, ir::Value*> carried_masks_;
};

/// The type of the gradient of `value`.
inline ir::Type gradient_type(const ir::Value* value) {
  return value->type.with(sum_dtype(value->dtype()));
}

}  // namespace deuteron::autodiff
