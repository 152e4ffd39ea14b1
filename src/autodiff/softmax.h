// Prepares softmaxes, online or not, to be differentiated as wholes.
#pragma once

#include "autodiff/draft.h"

namespace deuteron::autodiff {

/// Where nothing depends on a log-sum-exp's top but by way of cancelling it, that top becomes a
/// constant. A running one is then known in advance, which leaves plain sums:
///
///   for: top, total, p, rescale = log_sum_exp(s, top, total); acc = acc * rescale + p . v
///     =>  lse = the same loop's top + log(total), a statistic
///         for: p = exp(s - lse); total += sum(p); acc += p . v
///
/// Other running log-sum-exps are spelt out, as recurrences like any other.
void prepare_softmaxes(Draft& draft);

}  // namespace deuteron::autodiff
