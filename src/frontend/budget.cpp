#include "frontend/budget.h"

#include "ir/rewrite.h"

namespace deuteron::frontend {
namespace {

constexpr int64_t kMaxSteps = 500'000;
constexpr int64_t kMaxOps = 100'000;
constexpr int kMaxDepth = 500;
constexpr int kMaxCallDepth = 64;
constexpr size_t kMaxLoopDepth = 32;
constexpr int64_t kLongExpression = 256;

constexpr std::string_view kUnrollLess =
    "unroll less: nested dl.static_range loops, comprehensions and inlined calls multiply; loop "
    "with dl.tile or dl.grid";

}  // namespace

void Budget::spend(int64_t steps) {
  steps_ += steps;
  if (steps_ <= kMaxSteps) return;
  throw context_
      .error(Code::Limit, fmt("this kernel takes more than {} steps to unroll", kMaxSteps))
      .help(kUnrollLess);
}

void Budget::check_depth(int depth) const {
  if (depth <= kMaxDepth) return;
  throw context_
      .error(Code::Limit,
             fmt("expressions, statements and calls are nested more than {} deep", kMaxDepth))
      .help(
          "split this into several statements; each run-time continue, break or return nests "
          "all that follows it");
}

void Budget::check_call_depth(int depth) const {
  if (depth <= kMaxCallDepth) return;
  throw context_.error(Code::Limit, fmt("calls are nested too deeply: more than {}", kMaxCallDepth))
      .help("every call is inlined, so a recursion must end at compile time");
}

void Budget::check_loop_depth(size_t depth) const {
  if (depth <= kMaxLoopDepth) return;
  throw context_.error(Code::Limit, fmt("loops are nested more than {} deep", kMaxLoopDepth))
      .help("flatten several dimensions into one loop");
}

void Budget::check_size(const ir::Kernel& kernel) const {
  int64_t count = 0;
  ir::walk(kernel.root, [&](const ir::Op*) { ++count; });
  if (count <= kMaxOps) return;
  throw context_.error(Code::Limit, fmt("this loop has more than {} operations", kMaxOps))
      .help(kUnrollLess);
}

int64_t node_count(const Expr& expr) {
  int64_t count = 1;
  for (const Expr& operand : expr.operands) count += node_count(operand);
  return count;
}

Value shortened(Context& context, Value value) {
  const auto* expr = value.as<Expr>();
  if (expr == nullptr || node_count(*expr) < kLongExpression) return value;
  Host& host = context.host;
  const Expr simplest = host.resolve(*expr);
  if (node_count(simplest) < kLongExpression) return simplest;
  if (context.device != nullptr) return context.tensor(simplest);
  const Expr slot = host.variable(simplest, "part", host.multiple_of(simplest));
  host.emit(plan::Assign{slot.slot, simplest});
  return slot;
}

}  // namespace deuteron::frontend
