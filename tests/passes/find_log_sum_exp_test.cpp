#include "passes/find_log_sum_exp.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "ir/printer.h"
#include "ir/rewrite.h"
#include "passes/harness.h"
#include "passes/optimize.h"

namespace deuteron::testing {
namespace {

using ir::OpKind;

/// Attention, given the ops that turn %qk, %m and %l into %m_new, %p, %alpha and %l_new.
std::string attention(std::string_view step, std::string_view first_total = "0.0") {
  return fmt(R"(kernel attention
axis m
axis n
axis d block=3
tensor q: f32[6, 3]
tensor k: f32[10, 3]
tensor v: f32[10, 3]
tensor keep: bool[6, 10]
tensor out: f32[6, 3]
tensor stats: f32[2, 6]
parallel %i = 0 to 6 by m {
  %q = load q[%i + m, d]
  %m0: f32[m] = broadcast -inf
  %l0: f32[m] = broadcast {}
  %acc0: f32[m, d] = broadcast 0.0
  %top, %total, %sum = for %j = 0 to 10 by n carry %m = %m0, %l = %l0, %acc = %acc0 {
    %k: f32[d, n] = load k[%j + n, d]
    %zeros: f32[m, n] = broadcast 0.0
    %qk = dot %q, %k, %zeros precision=ieee
    %row: i32[m] = iota
    %column: i32[n] = iota
    %rows: i32[m, n] = broadcast %row
    %columns: i32[m, n] = broadcast %column
    %keep = le %columns, %rows
    {}
    %v = load v[%j + n, d]
    %alphas: f32[m, d] = broadcast %alpha
    %kept = mul %acc, %alphas
    %acc_new = dot %p, %v, %kept precision=ieee
    yield %m_new, %l_new, %acc_new
  }
  store out[%i + m, d] = %sum
  store stats[0, %i + m] = %top
  store stats[1, %i + m] = %total
}
)",
             first_total, step);
}

const std::string kPlainStep = R"(
    %s = mul %qk, 0.25
    %peak = reduce %s combiner=max dim=1
    %m_new = max %m, %peak
    %tops: f32[m, n] = broadcast %m_new
    %shifted = sub %s, %tops
    %p = exp %shifted
    %drop = sub %m, %m_new
    %alpha = exp %drop
    %part = reduce %p combiner=add dim=1
    %l_kept = mul %l, %alpha
    %l_new = add %l_kept, %part)";

/// The only log-sum-exp of a kernel that has no reduction or exponential beside it.
ir::LogSumExp expect_found(const ir::Kernel& kernel, double scale, double gain) {
  SCOPED_TRACE(ir::print(kernel));
  EXPECT_EQ(count_ops(kernel, OpKind::LogSumExp), 1);
  for (const OpKind kind : {OpKind::Reduce, OpKind::Exp, OpKind::Exp2}) {
    EXPECT_EQ(count_ops(kernel, kind), 0);
  }
  const ir::LogSumExp op{ir::ops_of_kind(kernel.root, OpKind::LogSumExp).at(0)};
  EXPECT_NEAR(op.scale(), scale, 1e-6);
  EXPECT_NEAR(op.gain(), gain, 1e-6);
  return op;
}

TEST(FindLogSumExp, NaturalExponentialOfScaledScores) {
  const ir::Kernel kernel = checked(optimize, attention(kPlainStep));
  const ir::LogSumExp op = expect_found(kernel, 0.25, 1);
  EXPECT_TRUE(op.is_running());
  EXPECT_TRUE(op.scores()->is(OpKind::Dot));
}

TEST(FindLogSumExp, BaseTwoWithTheScaleSpeltApart) {
  const ir::Kernel kernel = checked(optimize, attention(R"(
    %peak = reduce %qk combiner=max dim=1
    %scaled_peak = mul 0.36, %peak
    %m_new = max %scaled_peak, %m
    %s = mul %qk, 0.36
    %tops: f32[m, n] = broadcast %m_new
    %shifted = sub %s, %tops
    %p = exp2 %shifted
    %part = reduce %p combiner=add dim=1
    %drop = sub %m, %m_new
    %alpha = exp2 %drop
    %l_kept = mul %alpha, %l
    %l_new = add %part, %l_kept)",
                                                        "1.0"));
  EXPECT_TRUE(expect_found(kernel, 0.36, std::numbers::ln2).scores()->is(OpKind::Dot));
}

TEST(FindLogSumExp, ScaleInsideTheExponentAndAlphaSpeltTwice) {
  const ir::Kernel kernel = checked(optimize, attention(R"(
    %peak = reduce %qk combiner=max dim=1
    %m_new = max %m, %peak
    %tops: f32[m, n] = broadcast %m_new
    %shifted = sub %qk, %tops
    %exponent = div %shifted, 3.0
    %p = exp %exponent
    %rise = sub %m_new, %m
    %drop = mul %rise, -0.48089835
    %alpha = exp2 %drop
    %old = div %m, 3.0
    %new = div %m_new, 3.0
    %drop_again = sub %old, %new
    %alpha_again = exp %drop_again
    %part = reduce %p combiner=add dim=1
    %l_new = fma %l, %alpha_again, %part)"));
  expect_found(kernel, 1, 1 / 3.0);
}

TEST(FindLogSumExp, TakesTheScaleOutOfEitherArmOfAMask) {
  for (const char* scores :
       {"%t = mul %qk, 0.25\n %s = select %keep, %t, -inf",
        "%t = mul %qk, 0.25\n %hide = lt %rows, %columns\n %s = select %hide, -inf, %t",
        "%t = mul %qk, 0.5\n %u = select %keep, %t, -inf\n %s = mul %u, 0.5"}) {
    const ir::Kernel kernel =
        checked(optimize, attention(replaced(kPlainStep, "%s = mul %qk, 0.25", scores)));
    EXPECT_TRUE(expect_found(kernel, 0.25, 1).scores()->is(OpKind::Select));
    const auto is_float = [](const ir::Op* op) { return ir::is_float(op->result()->dtype()); };
    EXPECT_EQ(std::ranges::count_if(ir::ops_of_kind(kernel.root, OpKind::Mul), is_float), 1);
  }
}

TEST(FindLogSumExp, LeavesFactorsThatDoNotScaleEveryScoreUpward) {
  for (const char* scores :
       {"%s = mul %qk, -0.25", "%t = mul %qk, 0.25\n %s = select %keep, %t, -1.0",
        "%t = mul %qk, 0.25\n %u: f32 = cast %keep\n %s = add %t, %u"}) {
    expect_found(checked(optimize, attention(replaced(kPlainStep, "%s = mul %qk, 0.25", scores))),
                 1, 1);
  }
}

TEST(FindLogSumExp, SeesThroughAGuardAgainstEmptyRows) {
  std::string step = replaced(kPlainStep, "%tops: f32[m, n] = broadcast %m_new", R"(
    %empty = eq %m_new, -inf
    %safe = select %empty, 0.0, %m_new
    %tops: f32[m, n] = broadcast %safe)");
  step = replaced(step, "sub %m, %m_new", "sub %m, %safe");
  step = replaced(step, "%s = mul %qk, 0.25",
                  "%some = load keep[%i + m, %j + n]\n %s = select %some, %qk, -inf");
  expect_found(checked(optimize, attention(step)), 1, 1);
}

TEST(FindLogSumExp, ScoresThatAreScaledAndRoundedApartFromTheirTop) {
  const std::string step = R"(
    %narrow: bf16 = cast %qk
    %x: f32 = cast %narrow
    %a = reduce %x combiner=max dim=1
    %b: bf16 = cast %a
    %c: f32 = cast %b
    %d = mul %c, 0.36
    %e: bf16 = cast %d
    %peak: f32 = cast %e
    %m_new = max %m, %peak
    %scaled = mul %x, 0.36
    %rounded: bf16 = cast %scaled
    %s: f32 = cast %rounded)" +
                           kPlainStep.substr(kPlainStep.find("\n    %tops"));
  expect_found(checked(optimize, attention(step)), 1, 1);
  for (const auto& [from, to] :
       {std::pair{"%rounded: bf16", "%rounded: f16"}, {"%x, 0.36", "%x, 0.37"}}) {
    const ir::Kernel kernel = checked(optimize, attention(replaced(step, from, to)), 0);
    EXPECT_EQ(count_ops(kernel, OpKind::LogSumExp), 0) << to;
  }
}

TEST(FindLogSumExp, LeavesNearMissesAlone) {
  const std::pair<const char*, const char*> changes[] = {
      {"%m_new = max", "%m_new = min"},
      {"combiner=max", "combiner=min"},
      {"combiner=add", "combiner=mul"},
      {"%alpha = exp", "%alpha = exp2"},
      {"sub %m, %m_new", "sub %m, %peak"},
      {"sub %s, %tops", "add %s, %tops"},
      {"sub %s, %tops", "sub %qk, %tops"},
      {"broadcast %m_new", "broadcast %l"},
      {"%l_kept = mul", "%l_kept = add"},
      {"%l_new = add", "%l_new = sub"},
      {"%p = exp %shifted", "%off = add %shifted, 0.001\n %p = exp %off"},
      {"%m_new = max %m, %peak", "%low = mul %peak, -1.0\n %m_new = max %m, %low"},
      {"%l_kept = mul %l,", "%late = add %l, %part\n %l_kept = mul %late,"},
  };
  for (const auto& [from, to] : changes) {
    const ir::Kernel kernel = checked(optimize, attention(replaced(kPlainStep, from, to)), 0);
    EXPECT_EQ(count_ops(kernel, OpKind::LogSumExp), 0) << to;
  }
}

TEST(FindLogSumExp, ScalarTopAndTotalAlone) {
  const ir::Kernel kernel = checked(optimize, R"(kernel loss
axis n
tensor x: f64[3, 10]
tensor out: f64[3]
parallel %i = 0 to 3 by 1 {
  %top, %total = for %j = 0 to 10 by n carry %m = -inf:f64, %l = 0.0:f64 {
    %s = load x[%i, %j + n]
    %peak = reduce %s combiner=max dim=0
    %m_new = max %m, %peak
    %drop = sub %m, %m_new
    %alpha = exp %drop
    %l_kept = mul %l, %alpha
    %shifted = sub %s, %m_new
    %p = exp %shifted
    %part = reduce %p combiner=add dim=0
    %l_new = add %l_kept, %part
    yield %m_new, %l_new
  }
  %log = log %total
  %loss = add %top, %log
  store out[%i] = %loss
}
)",
                                    1e-13);
  EXPECT_TRUE(expect_found(kernel, 1, 1).is_running());
}

/// `rest` makes %y from the scores %x, %shifted, its exponential %p, and their sums %totals.
std::string rows(std::string_view rest) {
  return fmt(R"(kernel rows
axis n block=5
tensor x: f32[5, 5]
tensor out: f32[5, 5]
parallel %i = 0 to 1 by 1 {
  %raw: f32[n, n] = load x[#0, #1]
  %x = div %raw, 0.7
  %top = reduce %x combiner=max dim=1
  %tops: f32[n, n] = broadcast %top dims=[0]
  %shifted = sub %x, %tops
  %p = exp %shifted
  %total = reduce %p combiner=add dim=1
  %totals: f32[n, n] = broadcast %total dims=[0]
  {}
  store out[#0, #1] = %y
}
)",
             rest);
}

TEST(FindLogSumExp, WholeForm) {
  for (const char* rest :
       {"%y = div %p, %totals", "%logs = log %totals\n %y = sub %shifted, %logs"}) {
    const ir::Kernel kernel = checked(optimize, rows(rest));
    EXPECT_FALSE(expect_found(kernel, 1 / 0.7, 1).is_running());
  }
}

TEST(FindLogSumExp, KeepsTheTopExactForScoresThatAreComparedWithIt) {
  expect_found(
      checked(optimize, rows("%is_top = eq %x, %tops\n %y = select %is_top, %totals, 0.0")), 1, 1);
}

TEST(FindLogSumExp, TellsDimensionsOfOneAxisApart) {
  for (const auto& [from, to] :
       {std::pair{"%top dims=[0]", "%top dims=[1]"}, {"add dim=1", "add dim=0"}}) {
    const ir::Kernel kernel =
        checked(optimize, replaced(rows("%y = div %p, %totals"), from, to), 0);
    EXPECT_EQ(count_ops(kernel, OpKind::LogSumExp), 0) << to;
  }
}

}  // namespace
}  // namespace deuteron::testing
