// The oracle, against results that were worked out from the IR's definitions.
#include "interpreter/interpreter.h"

#include <gtest/gtest.h>

#include <cmath>
#include <map>

#include "interpreter/host_tensors.h"
#include "ir/parser.h"

namespace deuteron {
namespace {

using Reals = std::vector<double>;

/// Gives the tensor "out".
Reals run(std::string_view text, const std::map<std::string, Reals>& inputs,
          std::vector<ir::Number> scalars = {}) {
  const ir::Kernel kernel = ir::parse_kernel(text);
  testing::HostTensors tensors(kernel, std::move(scalars));
  for (const auto& [name, values] : inputs) tensors.set(name, values);
  interpret(kernel, tensors.arguments);
  return tensors.reals("out");
}

TEST(Interpreter, MaskedLanesStayOutOfReductionsButNotOutOfCarries) {
  EXPECT_EQ(run(R"(kernel k
    axis t block=4
    tensor x: f32[6]
    tensor out: f32[2]
    parallel %p = 0 to 1 by 1 {
      %zeros: f32[t] = broadcast 0.0 dims=[]
      %total, %lanes = for %i = 0 to 6 by t carry %s = 0.0, %acc = %zeros {
        %x = load x[%i + t]
        %y = add %x, 10.0
        %part = reduce %y dim=0 combiner=add
        %s2 = add %s, %part
        %acc2 = add %acc, %y
        yield %s2, %acc2
      }
      %all = reduce %lanes dim=0 combiner=add
      store out[0] = %total
      store out[1] = %all
    })",
                {{"x", {1, 2, 3, 4, 5, 6}}}),
            (Reals{81, 101}));
}

TEST(Interpreter, BroadcastTransposesAndReshapeIsRowMajor) {
  EXPECT_EQ(run(R"(kernel k
    axis a block=2
    axis b block=3
    axis c block=6
    tensor x: i32[2, 3]
    tensor out: i32[6]
    parallel %p = 0 to 1 by 1 {
      %x = load x[a, b]
      %t: i32[b, a] = broadcast %x dims=[1, 0]
      %flat: i32[c] = reshape %t
      store out[c] = %flat
    })",
                {{"x", {1, 2, 3, 4, 5, 6}}}),
            (Reals{1, 4, 2, 5, 3, 6}));
}

TEST(Interpreter, DotSkipsMaskedDepth) {
  EXPECT_EQ(run(R"(kernel k
    axis m block=2
    axis n block=2
    axis k block=2
    tensor a: f32[2, 3]
    tensor b: f32[3, 2]
    tensor out: f32[2, 2]
    parallel %p = 0 to 1 by 1 {
      %ones: f32[m, n] = broadcast 1.0 dims=[]
      %c = for %k = 0 to 3 by k carry %acc = %ones {
        %a = load a[m, %k + k]
        %b = load b[%k + k, n]
        %a1 = add %a, 1.0
        %b1 = add %b, 1.0
        %next = dot %a1, %b1, %acc precision=ieee
        yield %next
      }
      store out[m, n] = %c
    })",
                {{"a", {0, 1, 2, 3, 4, 5}}, {"b", {0, 1, 2, 3, 4, 5}}}),
            (Reals{23, 29, 50, 65}));
}

TEST(Interpreter, RunningLogSumExpSurvivesALeadingTileOfMinusInfinity) {
  const Reals out = run(R"(kernel k
    axis t block=2
    tensor x: f32[5]
    tensor out: f32[2]
    parallel %p = 0 to 1 by 1 {
      %top, %total = for %i = 0 to 5 by t carry %m = -inf, %s = 0.0 {
        %x = load x[%i + t]
        %m2, %s2, %w, %r = log_sum_exp %x, %m, %s dim=0 scale=2.0 gain=0.5
        yield %m2, %s2
      }
      store out[0] = %top
      store out[1] = %total
    })",
                        {{"x", {-HUGE_VAL, -HUGE_VAL, -3, -2, -1}}});
  EXPECT_EQ(out[0], -2);
  EXPECT_NEAR(out[1], 1 + std::exp(-1) + std::exp(-2), 1e-6);
}

TEST(Interpreter, BranchesOnScalarsAndRunsNothingForAnEmptyRange) {
  constexpr std::string_view kText = R"(kernel k
    scalar %n: i32
    tensor out: i32[4]
    parallel %i = 1 to %n by 1 {
      %small = lt %i, 2
      %y = if %small {
        yield 7
      } else {
        yield %i
      }
      store out[%i] = %y
    })";
  EXPECT_EQ(run(kText, {}, {int64_t{4}}), (Reals{0, 7, 2, 3}));
  EXPECT_EQ(run(kText, {}, {int64_t{-4}}), (Reals{0, 0, 0, 0}));
}

constexpr std::string_view kGather = R"(kernel k
axis t block=4
tensor rows: i64[3]
tensor x: f32[2, 3]
tensor out: f32[3]
parallel %i = 0 to 3 by t {
  %rows = load rows[%i + t]
  %wanted = ne %rows, -1:i64
  %x = load x[%rows, %i + t] if %wanted
  store out[%i + t] = %x
})";

TEST(Interpreter, AMaskExcusesAnIndex) {
  EXPECT_EQ(run(kGather, {{"rows", {1, -1, 0}}, {"x", {1, 2, 3, 4, 5, 6}}}), (Reals{4, 0, 3}));
}

TEST(Interpreter, ReportsTheLineTheTensorAndTheIndicesOutOfBounds) {
  try {
    run(kGather, {{"rows", {1, 2, 0}}});
    FAIL() << "no error";
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), Code::OutOfBounds);
    EXPECT_EQ(error.loc().line, 9);
    EXPECT_NE(std::string(error.what()).find("reads x[2, 1], but x has shape [2, 3]"),
              std::string::npos);
  }
}

TEST(Interpreter, PicksSmallBlocksWhereTheConfigDoesNot) {
  constexpr std::string_view kText = R"(kernel k
    axis a tunable=0 size_hint=100
    axis b tunable=1 size_hint=100
    axis c tunable=3 size_hint=5 min_block=16
    parallel %i = 0 to 100 by a, %j = 0 to 100 by b, %k = 0 to 5 by c {
    })";
  ir::Kernel kernel = ir::parse_kernel(kText);
  EXPECT_EQ(bind_for_interpreter(kernel, {{0, 64}}), (ir::Ints{32, 64, 0, 16}));
  kernel = ir::parse_kernel(kText);
  EXPECT_THROW(bind_for_interpreter(kernel, {{-1}}), Error);
}

}  // namespace
}  // namespace deuteron
