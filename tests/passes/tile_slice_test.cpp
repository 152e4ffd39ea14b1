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
scalar %length: i32 hint=9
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

std::string unbounded(const std::string& text, std::string_view declaration = "n block=11") {
  return replaced(
      text, declaration,
      fmt("{} block={} length=%length", declaration.substr(0, 1), ir::Axis::kUnbounded));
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
  %size: f32 = cast %count
  %mean = div %sum, %size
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

TEST(TileSlice, LoopsRunToARunTimeLength) {
  const std::string text = unbounded(rows(R"(
  %top, %total, %p = log_sum_exp %x dim=1 scale=1.0 gain=1.0
  store out[%i + m, n] = %p)"));
  const ir::Kernel kernel = checked([](ir::Kernel& k) { tile_slice(k, axis_named(k, "n")); }, text);
  EXPECT_EQ(axis_named(kernel, "n_tile")->size_hint, 9);
  EXPECT_CONTAINS(ir::print(kernel), "= 0 to %length by n_tile");
}

/// A recurrence `v = a * v + b`, whose combiner does not commute.
std::string recurrence(std::string_view name, std::string_view op) {
  return fmt(R"(
  %{}_gain, %{} = {} (%a: f32, %b: f32, %c: f32, %d: f32) {
    %gain = mul %a, %c
    %value = fma %b, %c, %d
    yield %gain, %value
  }
)",
             name, name, op);
}

TEST(TileSlice, ScansAndFoldsCarryTheirState) {
  for (const char* reverse : {"0", "1"}) {
    EXPECT_EQ(loops_after_tiling(recurrence("y", fmt("scan %x, %x dim=1 reverse={}", reverse)) +
                                 recurrence("z", "fold %x, %y dim=1") + R"(
  store out[%i + m, n] = %y
  store stats[%i + m, 0] = %z)"),
              1);
  }
  expect_refused(recurrence("y", "scan %x, %x dim=1 reverse=0") +
                 recurrence("z", "scan %y, %y dim=1 reverse=1") + "store out[%i + m, n] = %z");
}

TEST(TileSlice, OpsAcrossTheSliceWorkOnPieces) {
  EXPECT_EQ(loops_after_tiling(recurrence("y", "scan %x, %x dim=0 reverse=1") + R"(
  %keys, %order = sort %y dim=0 descending=0
  %least = extract %keys[0, n]
  store out[%i, n] = %least)"),
            1);
}

TEST(TileSlice, PicksLanesFromThePieceThatHasThem) {
  EXPECT_EQ(loops_after_tiling(R"(
  %at = load order[%i + m]
  %y: f32[m] = extract %x[m, %at]
  store stats[%i + m, 0] = %y)"),
            1);
}

TEST(TileSlice, AtomicsAreStoresThatMayCommute) {
  const std::string body = R"(
  %a = atomic out[%i + m, n] = %x update=add order=relaxed
  %b = atomic out[%i + m, 10 + -1*n] = %x update=add order=relaxed
)";
  EXPECT_EQ(loops_after_tiling(body), 1);
  expect_refused(replaced(body, "add", "max"));
  expect_refused(replaced(body, "relaxed", "release"));
  expect_refused(body + "store w[%i + m, n] = %b");
}

TEST(TileSlice, NothingCrossesAFence) {
  const std::string fence = "\n%old = atomic order[0] = 1:u8 update=add order=acq_rel\n";
  const std::string store = "store out[%i + m, n] = %x";
  EXPECT_EQ(tiled(store + fence).body().ops.back()->kind, ir::OpKind::Atomic);
  expect_refused(fence + store);
}

TEST(TileSlice, ABoundedSliceYieldsToAnUnboundedOne) {
  const std::string text = unbounded(rows(R"(
  %w = load w[k, n]
  %sums = reduce %w combiner=add dim=0
  store out[%i, n] = %sums)"));
  ir::Kernel kernel = ir::parse_kernel(text);
  EXPECT_TRUE(can_tile_slice(kernel, axis_named(kernel, "n")));
  EXPECT_EQ(tile_slice(kernel, axis_named(kernel, "k")), nullptr);
  EXPECT_NE(tile_slice(kernel, axis_named(kernel, "n")), nullptr);
  EXPECT_NE(tile_slice(kernel, axis_named(kernel, "k")), nullptr);
}

TEST(TileSlice, ForeseesThatOneUnboundedSliceBlocksAnother) {
  const ir::Kernel kernel = ir::parse_kernel(unbounded(unbounded(rows(R"(
  %w = load w[k, n]
  %sums = reduce %w combiner=add dim=1
  store out[%i, k] = %sums)")),
                                                       "k block=3"));
  EXPECT_TRUE(can_tile_slice(kernel, axis_named(kernel, "n")));
  EXPECT_FALSE(can_tile_slice(kernel, axis_named(kernel, "k")));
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
  expect_refused("%y, %order = sort %x dim=1 descending=0");
  expect_refused("%y = extract %x[m, 10 + -1*n]");
  expect_refused("print %x prefix=p");
  expect_refused("%y: f32[flat] = reshape %x");
  expect_refused("%y: f32[n, n] = load w[#0, #1]");
  expect_refused("for %j = 0 to 11 by n {\n }");
  expect_refused("for %j = 0 to 2 by m {\n store out[%j + m, n] = %x\n }");
}

}  // namespace
}  // namespace deuteron::testing
