#include "autodiff/short_sums.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "autodiff/nests.h"
#include "ir/evaluate.h"
#include "ir/rewrite.h"
#include "passes/access_facts.h"
#include "passes/effects.h"
#include "passes/optimize.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

// Measured on attention with heads of 64 and 128 on an H100: the two ways tie at this many terms
// for each column of the sum, and at 256 terms a launch of its own is 1.25 times as fast.
constexpr int64_t kMostTermsOfColumn = 8;
constexpr double kLeastSums = 1 << 20;

/// The scalars of the middle item of a launch, with hints for its parameters.
class MiddleItem {
 public:
  MiddleItem(const Kernel& kernel, int64_t open_block) : open_block_(open_block) {
    for (const Value* scalar : kernel.scalars) {
      if (scalar->hint > 0) known_[scalar] = scalar->hint;
    }
    for (const Range& range : ranges(kernel.root)) {
      if (range.begin->as_int() != 0 || !range.end->constant) continue;
      const int64_t step = range.axis != nullptr ? block(range.axis) : range.step;
      const int64_t position = *range.end->as_int() / step / 2 * step;
      known_[range.position] = position;
      if (range.stop != nullptr)
        known_[range.stop] = std::min(position + step, *range.end->as_int());
    }
    walk(kernel.root, [&](const Op* op) { learn(op); });
  }

  std::optional<int64_t> of(const Value* value) const {
    const auto found = known_.find(value);
    return found != known_.end() ? found->second : value->as_int();
  }

 private:
  int64_t block(const Axis* axis) const { return axis->block > 0 ? axis->block : open_block_; }

  void learn(const Op* op) {
    if (op->kind == OpKind::BlockSize)
      known_[op->result()] = block(op->get<std::vector<Axis*>>("axis")[0]);
    if (!is_pointwise(op->kind) || op->kind == OpKind::Bitcast || !op->result()->is_scalar() ||
        is_float(op->result()->dtype())) {
      return;
    }
    std::array<int64_t, 3> numbers{};
    for (size_t i = 0; i < op->operands.size(); ++i) {
      const std::optional<int64_t> number = of(op->operands[i]);
      if (!number) return;
      numbers.at(i) = *number;
    }
    known_[op->result()] = op->kind == OpKind::Cast
                               ? numbers[0]
                               : std::get<int64_t>(evaluate(op->kind, op->operands.back()->dtype(),
                                                            numbers[0], numbers[1], numbers[2]));
  }

  int64_t open_block_;
  std::map<const Value*, int64_t> known_;
};

/// 0 if a size comes at run time, since another call may then have longer sums.
double element_count(const Tensor* tensor) {
  double count = 1;
  for (const Value* size : tensor->sizes) count *= static_cast<double>(size->as_int().value_or(0));
  return count;
}

}  // namespace

bool has_narrow_dots(const Kernel& kernel, int64_t widest) {
  return std::ranges::all_of(ops_of_kind(kernel.root, OpKind::Dot), [&](const Op* dot) {
    const auto is_narrow = [&](const Axis* axis) { return axis->block <= widest; };
    return is_half(dot->operands[0]->dtype()) && dot->result()->type.rank() == 2 &&
           std::ranges::all_of(axes_of(dot), is_narrow);
  });
}

bool has_short_sums(Kernel kernel, int64_t widest) {
  const std::vector<Op*> adds = ops_of_kind(kernel.root, OpKind::Atomic);
  if (widest == 0 || adds.size() != 1 || !has_narrow_dots(kernel, widest)) return false;
  const Access add{adds[0]};
  const int dim = contiguous_dim(add);
  if (dim < 0 || element_count(add.tensor()) < kLeastSums) return false;
  const int64_t most_terms = kMostTermsOfColumn * add.value()->type.axes[dim]->block;

  std::vector<Op*> loops = ops_of_kind(kernel.root, OpKind::For);
  // A sum of one tile needs no atomics.
  if (loops.size() != 1 || likely_length(ranges(loops[0])[0]) <= widest) {
    return false;
  }
  optimize(kernel);  // It skips what a mask rules out.
  loops = ops_of_kind(kernel.root, OpKind::For);
  if (loops.size() != 1) return false;
  const MiddleItem item(kernel, widest);
  const std::optional<int64_t> begin = item.of(ranges(loops[0])[0].begin);
  const std::optional<int64_t> end = item.of(ranges(loops[0])[0].end);
  return begin && end && *end - *begin <= most_terms;
}

}  // namespace deuteron::autodiff
