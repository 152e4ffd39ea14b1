#include "passes/bind_block_sizes.h"

#include "ir/printer.h"
#include "passes/harness.h"

namespace deuteron::testing {
namespace {

using ir::OpKind;

std::string matmul(int batch, int m, int n, int k) {
  return fmt(R"(kernel matmul
axis b block={}
axis m block={}
axis n block={}
axis k block={}
tensor x: bf16[3, 5, 7]
tensor y: bf16[3, 7, 6]
tensor out: f32[3, 5, 6]
parallel %h = 0 to 3 by b, %i = 0 to 5 by m, %j = 0 to 6 by n {
  %zeros: f32[b, m, n] = broadcast 0.0
  %sum = for %l = 0 to 7 by k carry %acc = %zeros {
    %x = load x[%h + b, %i + m, %l + k]
    %y = load y[%h + b, %l + k, %j + n]
    %next = dot %x, %y, %acc precision=ieee
    yield %next
  }
  store out[%h + b, %i + m, %j + n] = %sum
}
)",
             batch, m, n, k);
}

std::string rows(int block, std::string_view body) {
  return fmt(R"(kernel rows
axis m block=2
axis n block={}
axis flat factors=(m, n)
tensor x: f32[4, 6]
tensor out: f32[4, 32]
parallel (%i, %stop) = 0 to 3 by m {
  {}
}
)",
             block, body);
}

TEST(BindBlockSizes, DropsAUnitBatch) {
  expect_rewrite(bind_block_sizes, matmul(1, 2, 4, 4), R"(kernel matmul
axis m
axis n
axis k
tensor x: bf16[3, 5, 7]
tensor y: bf16[3, 7, 6]
tensor out: f32[3, 5, 6]
parallel %h = 0 to 3 by 1, %i = 0 to 5 by m, %j = 0 to 6 by n {
  %zeros: f32[m, n] = broadcast 0.0
  %sum = for %l = 0 to 7 by k carry %acc = %zeros {
    %x = load x[%h, %i + m, %l + k]
    %y = load y[%h, %l + k, %j + n]
    %next = dot %x, %y, %acc precision=ieee
    yield %next
  }
  store out[%h, %i + m, %j + n] = %sum
}
)");
}

TEST(BindBlockSizes, ThinDotsBecomeProductsAndSums) {
  for (int units = 0; units < 16; ++units) {
    const auto block = [&](int bit) { return (units >> bit & 1) != 0 ? 1 : 2; };
    const ir::Kernel kernel =
        checked(bind_block_sizes, matmul(block(0), block(1), block(2), block(3)));
    EXPECT_EQ(count_ops(kernel, OpKind::Dot), units < 2 ? 1 : 0) << ir::print(kernel);
  }
}

TEST(BindBlockSizes, LogSumExpOverOneLaneIsPointwise) {
  const ir::Kernel kernel = checked(bind_block_sizes, rows(1, R"(
  %lowest: f32[m] = broadcast -inf
  %ones: f32[m] = broadcast 1.0
  %a, %b = for %j = 0 to 6 by n carry %m = %lowest, %l = %ones {
    %x = load x[%i + m, %j + n]
    %late = lt 1, %j
    %s = select %late, %x, -inf
    %top, %total, %p, %alpha = log_sum_exp %s, %m, %l dim=1 scale=0.5 gain=3.0
    store out[%i + m, %j + n] = %p
    %whole_top, %whole_total, %q = log_sum_exp %s dim=1 scale=0.5 gain=3.0
    %right = add %j, 8
    store out[%i + m, %right] = %whole_total
    yield %top, %total
  }
  store out[%i + m, 6] = %a
  store out[%i + m, 7] = %b)"));
  EXPECT_EQ(count_ops(kernel, OpKind::LogSumExp), 0);
}

TEST(BindBlockSizes, APartialLoopThatRunsOnceBecomesASlice) {
  const ir::Kernel kernel = checked(bind_block_sizes, rows(8, R"(
  for (%j, %end) = 1 to 6 by n {
    %x = load x[%i + m, %j + n]
    %block: i32 = block_size axis=(n)
    %at = add %block, %end
    store out[%i + m, %at + n] = %x
  })"));
  EXPECT_EQ(axis_named(kernel, "n")->block, 5);
  EXPECT_EQ(anonymous_text(kernel),
            anonymous_text(ir::parse_kernel(
                rows(5, "%x = load x[%i + m, 1 + n]\n store out[%i + m, 14 + n] = %x"))));
}

TEST(BindBlockSizes, KeepsAPartialLoopWhoseMaskedLanesAreSeen) {
  for (const char* body : {R"(
  %zeros: f32[n] = broadcast 0.0
  %all = for %j = 0 to 6 by n carry %acc = %zeros {
    %x = load x[0, %j + n]
    %next = exp %x
    yield %next
  }
  store out[0, n] = %all)",
                           R"(
  for %j = 0 to 6 by n {
    %x = load x[%i + m, %j + n]
    %flat: f32[flat] = reshape %x
    store out[%i, flat] = %flat
  })"}) {
    const ir::Kernel kernel = checked(bind_block_sizes, rows(8, body));
    EXPECT_EQ(count_ops(kernel, OpKind::For), 1);
    EXPECT_EQ(axis_named(kernel, "n")->block, 8);
    EXPECT_EQ(axis_named(kernel, "flat")->block, 16);
  }
}

TEST(BindBlockSizes, InlinesALoopOverTheEnclosingTileAndAxis) {
  expect_rewrite(
      bind_block_sizes,
      rows(8,
           "for %j = %i to %stop by m {\n %x = load x[%j + m, 0]\n store out[%j + m, 0] = %x\n }"),
      rows(8, "%x = load x[%i + m, 0]\n store out[%i + m, 0] = %x"));
}

TEST(BindBlockSizes, NeedsEveryBlock) {
  ir::Kernel kernel = ir::parse_kernel(rows(0, ""));
  EXPECT_CONTAINS(error_of([&] { bind_block_sizes(kernel); }), "the axis n has no block size");
  axis_named(kernel, "n")->block = int64_t{1} << 62;
  EXPECT_CONTAINS(error_of([&] { bind_block_sizes(kernel); }), "error[config]");
}

TEST(BindBlockSizes, OpsAlongOneLaneVanish) {
  const std::string body = R"(
  %x = load x[%i + m, n]
  %sums = scan %x dim=1 reverse=0 (%a: f32, %b: f32) {
    %c = add %a, %b
    yield %c
  }
  %keys, %order = sort %sums dim=1 descending=1
  %back = extract %keys[m, %order]
  %last = fold %back dim=1 (%a: f32, %b: f32) {
    yield %b
  }
  %old = atomic out[%i + m, 0] = %last update=add order=relaxed)";
  for (const int block : {1, 3}) {
    const ir::Kernel kernel = checked(bind_block_sizes, rows(block, body));
    for (const OpKind kind : {OpKind::Scan, OpKind::Sort, OpKind::Extract, OpKind::Fold}) {
      EXPECT_EQ(count_ops(kernel, kind), block == 1 ? 0 : 1) << ir::print(kernel);
    }
  }
  const ir::Kernel thin =
      checked(bind_block_sizes, replaced(rows(3, body), "m block=2", "m block=1"));
  EXPECT_CONTAINS(ir::print(thin), "%back: f32[n] = extract %keys[%order]");
}

TEST(BindBlockSizes, PrintsAndAssemblyLoseAxesOfOneLane) {
  ir::Kernel kernel = ir::parse_kernel(rows(1, R"(
  %x = load x[%i + m, n]
  %y: f32[m, n] = assembly %x text=t constraints=c pack=2 pure=1
  print %x, %y prefix=p)"));
  bind_block_sizes(kernel);
  EXPECT_CONTAINS(ir::print(kernel), "%y: f32[m] = assembly %x");
  EXPECT_CONTAINS(ir::print(kernel), "print %x, %y");
}

}  // namespace
}  // namespace deuteron::testing
