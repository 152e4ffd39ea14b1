#include "passes/harness.h"
#include "passes/simplify.h"

namespace deuteron::testing {
namespace {

std::string kernel_with(std::string_view body) {
  return fmt(R"(kernel test
axis m
axis n block=8
axis k block=4
axis row block=8 length=%length
scalar %length: i32 hint=6
scalar %at: i32 hint=2
tensor x: f32[6, 8]
tensor out: f32[6, 8]
tensor ints: i32[8]
parallel %i = 0 to 6 by m {
  {}
}
)",
             body);
}

/// `ops` make %y, which is stored along `k`.
std::string stored(std::string_view ops) {
  return kernel_with(fmt("{}\nstore out[%i + m, k] = %y", ops));
}

void expect_folded(std::string_view before, std::string_view after) {
  expect_rewrite(simplify, stored(before), stored(after));
}

/// The kernel is not run, as the interpreter reports lanes that do not exist.
void expect_kept(std::string_view ops) {
  ir::Kernel kernel = ir::parse_kernel(stored(ops));
  const std::string before = anonymous_text(kernel);
  simplify(kernel);
  EXPECT_EQ(anonymous_text(kernel), before);
}

const std::string kLoad = "%x = load x[%i + m, n]\n";

TEST(FoldExtracts, NarrowsALoad) {
  expect_folded(kLoad + "%y = extract %x[m, 4 + k]", "%y = load x[%i + m, 4 + k]");
  expect_folded(kLoad + "%y = extract %x[m, 7 + -2*k]", "%y = load x[%i + m, 7 + -2*k]");
  expect_folded(kLoad + "%y: f32[m, k] = extract %x[m, 3]",
                "%c = load x[%i + m, 3]\n %y: f32[m, k] = broadcast %c");
  expect_folded(kLoad + R"(
  %lanes: i32[k] = iota
  %even = mul %lanes, 2
  %at2: i32[m, k] = broadcast %even
  %y = extract %x[m, %at2])",
                "%y = load x[%i + m, 2*k]");
}

TEST(FoldExtracts, LoadsNothingThatTheKernelDidNot) {
  expect_kept(kLoad + "%y = extract %x[m, 5 + k]");
  expect_kept(kLoad + "%y = extract %x[m, 2 + -1*k]");
  expect_kept(kLoad + "%y = extract %x[m, %at + k]");
  expect_kept(kLoad + "%y: f32[m, k] = extract %x[1 + m, k]");
  expect_kept("%x = load x[%i + m, row]\n %y = extract %x[m, k]");
}

TEST(FoldExtracts, LoadsNothingAgainAfterAWrite) {
  expect_kept(kLoad + "store x[%i, 0] = 1.0\n %y = extract %x[m, k]");
  expect_kept(kLoad + "%old = atomic ints[0] = 1 update=add order=acquire\n %y = extract %x[m, k]");
}

TEST(FoldExtracts, MovesThroughPointwiseOps) {
  expect_folded(kLoad + R"(
  %w = load x[0, n]
  %ws: f32[m, n] = broadcast %w
  %p = mul %x, %ws
  %y = extract %p[m, 4 + k])",
                R"(
  %x = load x[%i + m, 4 + k]
  %w = load x[0, 4 + k]
  %ws: f32[m, k] = broadcast %w
  %y = mul %x, %ws)");
  expect_kept(kLoad + "%p = exp %x\n store out[%i + m, n] = %p\n %y = extract %p[m, k]");
}

TEST(FoldExtracts, FoldsWhatOnlyMovesLanes) {
  expect_folded("%s: f32[m, n] = broadcast 2.0\n %y = extract %s[m, %at + k]",
                "%y: f32[m, k] = broadcast 2.0");
  expect_folded("%x = load x[%i + m, k]\n store x[0, 0] = 1.0\n %y = extract %x[m, k]",
                "%y = load x[%i + m, k]\n store x[0, 0] = 1.0");
  const std::string sorted = kLoad + "%s, %order = sort %x dim=1 descending=0\n";
  expect_folded(sorted + "%flip = extract %s[m, 7 + -1*n]\n %y = extract %flip[m, 1 + 2*k]",
                sorted + "%y = extract %s[m, 6 + -2*k]");
  expect_rewrite(
      simplify, kernel_with("%l: i32[n] = iota\n %y = extract %l[1 + 2*k]\n store ints[k] = %y"),
      kernel_with("%l: i32[k] = iota\n %s = mul %l, 2\n %y = add %s, 1\n store ints[k] = %y"));
}

}  // namespace
}  // namespace deuteron::testing
