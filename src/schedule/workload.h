// What a kernel does under given block sizes, as the cost models see it.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "ir/ir.h"
#include "ir/views.h"
#include "schedule/config.h"

namespace deuteron {

/// The loops whose length follows from the position in a range of the root, as under a causal mask,
/// or is looked up by it.
std::vector<const ir::Op*> loops_that_follow(const ir::Kernel& kernel, const ir::Range& range);

/// Reads `Axis::block` afresh at each question, so one object serves a whole search.
class Workload {
 public:
  struct Step {
    ir::Op* op;
    std::vector<ir::Op*> loops;  // Around it, outermost first.
  };

  /// Sets the blocks that `config` binds, and every other open one to its least. With `flatten`,
  /// the iterations of the `independent_loops` count as items.
  Workload(ir::Kernel& kernel, const Config& config, bool flatten);

  ir::Kernel& kernel() const { return *kernel_; }
  const std::vector<Step>& steps() const { return steps_; }

  /// The axes whose block the schedule picks.
  const std::vector<ir::Axis*>& open_axes() const { return open_axes_; }

  bool is_parallel(const ir::Axis* axis) const;

  bool is_flattened() const { return !flat_loops_.empty(); }

  /// The iterations of the root, and of the loops that are flattened into it.
  double items() const;

  /// Whether that is no guess.
  bool has_known_items() const;

  /// Whether items differ in length.
  bool is_uneven() const { return !leaders_.empty(); }

  /// How often a step runs in an average item.
  double runs(const Step& step) const;

  /// The elements of the largest tile.
  int64_t largest_tile() const;

  /// `Axis::block` of each axis; 0 for products.
  std::vector<int64_t> blocks() const;

  static int64_t block(const ir::Axis* axis);
  static int64_t elements(const ir::Type& type);

  /// The arithmetic of an op for each element, in plain instructions.
  static double cost(const ir::Op* op);

  /// The block beyond which an axis gains nothing.
  static int64_t most_block(const ir::Axis* axis);

 private:
  ir::Kernel* kernel_;
  std::vector<ir::Op*> flat_loops_;
  std::vector<ir::Range> item_ranges_;
  std::vector<Step> steps_;
  std::vector<ir::Axis*> open_axes_;
  std::map<const ir::Op*, ir::Range> leaders_;  // For a loop, the range that it follows.
};

}  // namespace deuteron
