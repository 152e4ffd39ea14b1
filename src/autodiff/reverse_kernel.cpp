#include "autodiff/reverse_kernel.h"

#include <utility>

#include "autodiff/block_dependence.h"
#include "autodiff/softmax.h"
#include "autodiff/sweep.h"
#include "autodiff/tidy_backward.h"
#include "passes/pass_runner.h"
#include "passes/simplify.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

using Axes = std::unordered_set<const Axis*>;

/// The axes whose block sizes may matter to the results.
Axes find_pinned_axes(Draft& draft, const Iterations& iterations,
                      const std::vector<int64_t>& configured) {
  Axes pinned;
  for (const Axis* axis : draft.kernel().axes) {
    if (axis->tunable < 0) continue;
    const bool is_configured =
        std::cmp_less(axis->tunable, configured.size()) && configured[axis->tunable] > 0;
    const BlockDependence dependence = dependence_on_block(draft, iterations, axis);
    if (dependence >= (is_configured ? BlockDependence::Harmless : BlockDependence::Possible))
      pinned.insert(axis);
  }
  return pinned;
}

BoundKernel take_kernel(Draft& draft, Op* root, const Axes& pinned, bool is_backward) {
  draft.kernel().root = root;
  BoundKernel taken = draft.bound.clone();
  for (size_t i = 0; i < taken.kernel.axes.size(); ++i) {
    Axis* axis = taken.kernel.axes[i];
    if (pinned.contains(draft.kernel().axes[i])) {
      axis->observable = true;
    } else if (is_backward && axis->tunable >= 0) {
      axis->tunable = kFreeAxis;
    }
  }
  PassRunner{taken.kernel}("simplify", simplify);
  taken.drop_unused();
  return taken;
}

Reversal reverse(const BoundKernel& forward, const std::vector<TensorRole>& roles,
                 const std::vector<int64_t>& configured, bool trusts_tiles) {
  Draft draft(forward);
  const PassRunner run{draft.kernel()};
  prepare_softmaxes(draft);
  run.check("prepare_softmaxes");
  Iterations iterations(draft.kernel());
  iterations.trusts_tiles = trusts_tiles;
  Axes pinned = find_pinned_axes(draft, iterations, configured);

  const Activity is_active(draft, roles);
  const Memory memory(draft, iterations, is_active, roles);
  Saver saver(draft, iterations, is_active);
  Sweeper sweeper(draft, is_active, memory, saver);
  sweeper.run();
  run.check("reverse_sweep");
  run("tidy_backward", tidy_backward, sweeper.sums());

  Op* backward = draft.kernel().root;
  std::vector<Scratch> saved = saver.finish(backward, pinned);
  return {take_kernel(draft, draft.forward, pinned, false),
          take_kernel(draft, backward, pinned, true), std::move(saved)};
}

}  // namespace

Reversal reverse_kernel(const BoundKernel& forward, const std::vector<TensorRole>& roles,
                        const std::vector<int64_t>& configured) {
  try {
    return reverse(forward, roles, configured, false);
  } catch (const Error& error) {
    if (error.code() != Code::Gradient) throw;
    // An update through loaded indices has a backward without saved values if they all differ.
    return reverse(forward, roles, configured, true);
  }
}

}  // namespace deuteron::autodiff
