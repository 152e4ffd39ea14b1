#include "passes/tile_slice.h"

#include "ir/printer.h"
#include "passes/bind_block_sizes.h"
#include "passes/harness.h"

namespace deuteron::testing {
namespace {

std::string rows(std::string_view body) {
  return fmt(R"(kernel rows
axis m block=2
axis n block=11
axis k block=3
axis flat block=22
scalar %flag: bool hint=1
tensor x: f32[5, 11]
tensor w: f32[11, 11]
tensor out: f32[5, 11]
tensor stats: f32[5, 3]
tensor order: u8[11]
tensor alias: f32[5, 11] storage=0
parallel %i = 0 to 5 by m {
  %x = load x[%i + m, n]
  {}
}
)",
             body);
}

ir::Kernel tiled(std::string_view body) {
  ir::Kernel kernel = checked(
      [](ir::Kernel& k) {
        const ir::Axis* tile = tile_slice(k, axis_named(k, "n"));
        ASSERT_NE(tile, nullptr);
        EXPECT_EQ(tile->block, 0);
        EXPECT_EQ(tile->tunable, -1);
        EXPECT_EQ(tile->size_hint, 11);
      },
      rows(body));
  const std::string text = anonymous_text(kernel);
  for (const char* trace : {"n]", "[n,"}) EXPECT_EQ(text.find(trace), std::string::npos) << text;
  for (const int64_t block : {1, 16}) {
    ir::Kernel bound = kernel.clone();
    axis_named(bound, "n_tile")->block = block;
    bind_block_sizes(bound);
    EXPECT_TRUE(agree(results_of(kernel), results_of(bound), 1e-5)) << ir::print(bound);
  }
  return kernel;
}

int loops_after_tiling(std::string_view body) { return count_ops(tiled(body), ir::OpKind::For); }

void expect_refused(std::string_view body) {
  ir::Kernel kernel = ir::parse_kernel(rows(body));
  const std::string before = ir::print(kernel);
  EXPECT_EQ(tile_slice(kernel, axis_named(kernel, "n")), nullptr) << body;
  EXPECT_EQ(ir::print(kernel), before);
}

TEST(TileSlice, SoftmaxInPlaceBecomesAnOnlineLoopAndAStoreLoop) {
  const ir::Kernel kernel = tiled(R"(
  %top, %total, %p = log_sum_exp %x dim=1 scale=0.5 gain=1.0
  %totals: f32[m, n] = broadcast %total
  %y = div %p, %totals
  store x[%i + m, n] = %y)");
  EXPECT_EQ(anonymous_text(kernel), anonymous_text(ir::parse_kernel(R"(kernel rows
axis m
axis n_tile
tensor x: f32[5, 11]
parallel %i = 0 to 5 by m {
  %lowest: f32[m] = broadcast -inf
  %zeros: f32[m] = broadcast 0.0
  %top, %sum = for %j = 0 to 11 by n_tile carry %m = %lowest, %l = %zeros {
    %x = load x[%i + m, %j + n_tile]
    %m_new, %l_new, %p, %alpha = log_sum_exp %x, %m, %l dim=1 scale=0.5 gain=1.0
    yield %m_new, %l_new
  }
  %is_empty = eq %top, -inf
  %total = select %is_empty, nan, %sum
  for %j = 0 to 11 by n_tile {
    %x = load x[%i + m, %j + n_tile]
    %s = mul %x, 0.5
    %tops: f32[m, n_tile] = broadcast %top
    %shifted = sub %s, %tops
    %p = exp %shifted
    %totals: f32[m, n_tile] = broadcast %total
    %y = div %p, %totals
    store x[%i + m, %j + n_tile] = %y
  }
}
)")));
}

TEST(TileSlice, DependentReductionsTakeALoopEach) {
  EXPECT_EQ(loops_after_tiling(R"(
  %sum = reduce %x combiner=add dim=1
  %count: i32 = block_size axis=(n)
  %length: f32 = cast %count
  %mean = div %sum, %length
  store stats[%i + m, 0] = %mean
  %means: f32[m, n] = broadcast %mean
  %centred = sub %x, %means
  %square = mul %centred, %centred
  %spread = reduce %square combiner=add dim=1
  %spreads: f32[m, n] = broadcast %spread
  %y = div %centred, %spreads
  store out[%i + m, n] = %y)"),
            3);
}

TEST(TileSlice, IndependentSinksShareALoop) {
  EXPECT_EQ(loops_after_tiling(R"(
  %low = reduce %x combiner=min dim=1
  store stats[%i + m, 0] = %low
  store out[%i + m, 10 + -1*n] = %x
  %high = reduce %x combiner=mul dim=1
  store stats[%i + m, 1] = %high)"),
            1);
}

TEST(TileSlice, DotsAlongAndAcrossTheSlice) {
  EXPECT_EQ(loops_after_tiling(R"(
  %w = load w[n, k]
  %ones: f32[m, k] = broadcast 1.0
  %h = dot %x, %w, %ones precision=ieee
  %back: f32[k, n] = broadcast %w
  %y = dot %h, %back, %x precision=ieee
  store out[%i + m, n] = %y)"),
            2);
}

TEST(TileSlice, IotasAndGathersFollowThePosition) {
  EXPECT_EQ(loops_after_tiling(R"(
  %lane: i64[n] = iota
  %order = load order[n]
  %early = lt %lane, 9:i64
  %g = load w[%order, %lane] if %early
  store out[%i, n] = %g)"),
            1);
}

TEST(TileSlice, ResumesARunningLogSumExpInsideLoopsAndBranches) {
  EXPECT_EQ(loops_after_tiling(R"(
  %zeros: f32[m] = broadcast 0.0
  %a, %b = for %r = 0 to 3 by 1 carry %m = %zeros, %l = %zeros {
    %w = load w[%r, n]
    %ws: f32[m, n] = broadcast %w
    %s = mul %x, %ws
    %top, %total, %p, %alpha = log_sum_exp %s, %m, %l dim=1 scale=1.0 gain=0.5
    store stats[%i + m, %r] = %alpha
    if %flag {
      store out[%i + m, n] = %p
    }
    yield %top, %total
  }
  store stats[%i + m, 0] = %b)"),
            3);
}

TEST(TileSlice, AStoreOverItsInputWaitsForTheLastLoop) {
  EXPECT_EQ(loops_after_tiling(R"(
  %h = add %x, 1.0
  store x[%i + m, n] = %h
  %sum = reduce %h combiner=add dim=1
  %sums: f32[m, n] = broadcast %sum
  %y = mul %h, %sums
  store out[%i + m, n] = %y)"),
            2);
}

TEST(TileSlice, LoadsSeeEarlierStores) {
  EXPECT_EQ(loops_after_tiling(R"(
  store out[%i + m, n] = %x
  %last = load out[%i + m, 10]
  store out[%i + m, 0] = %last
  %again = load out[%i + m, 10 + -1*n]
  %sum = reduce %again combiner=add dim=1
  store out[%i + m, 1] = %sum)"),
            2);
}

TEST(TileSlice, RefusesStoresThatALaterPieceWouldLoad) {
  expect_refused("store x[%i + m, 10 + -1*n] = %x");
  expect_refused("store alias[%i + m, n] = %x");
  expect_refused("store x[%i, 3] = 0.0\n store out[%i + m, n] = %x");
  expect_refused("store out[%i + m, n] = %x\n store out[%i + m, 10 + -1*n] = %x");
  expect_refused("for %r = 0 to 2 by 1 {\n %y = add %x, 1.0\n store x[%i + m, n] = %y\n }");
}

TEST(TileSlice, RefusesWhatCannotBeComputedInPieces) {
  expect_refused("%y = for %r = 0 to 2 by 1 carry %c = %x {\n yield %c\n }");
  expect_refused("%y: f32[flat] = reshape %x");
  expect_refused("%y: f32[n, n] = load w[#0, #1]");
  expect_refused("for %j = 0 to 11 by n {\n }");
  expect_refused("for %j = 0 to 2 by m {\n store out[%j + m, n] = %x\n }");
}

}  // namespace
}  // namespace deuteron::testing
