// The limits that keep the front end from hanging or overflowing its stack. docs/language.md states
// them.
#pragma once

#include <cstdint>

#include "frontend/context.h"

namespace deuteron::frontend {

/// The iterations of one unrolled loop.
inline constexpr int64_t kMaxUnrolled = 4096;

/// Copying an item costs less than evaluating an expression does.
inline constexpr int64_t kItemsPerStep = 4;

class Budget {
 public:
  explicit Budget(const Context& context) : context_(context) {}

  /// A step is one expression or statement, or one item that a function takes or gives.
  void spend(int64_t steps);
  int64_t spent() const { return steps_; }

  /// Of expressions and statements, counted through calls.
  void check_depth(int depth) const;
  void check_call_depth(int depth) const;
  void check_loop_depth(size_t depth) const;
  void check_size(const ir::Kernel& kernel) const;

 private:
  const Context& context_;
  int64_t steps_ = 0;
};

/// The nodes of a host scalar's expression.
int64_t node_count(const Expr& expr);

/// `value`, computed here and now if it is a host scalar whose expression has grown long. Such
/// expressions are trees, which `n = n + n` doubles.
Value shortened(Context& context, Value value);

}  // namespace deuteron::frontend
