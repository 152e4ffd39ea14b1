#include "passes/version_loops.h"

#include "ir/rewrite.h"
#include "passes/harness.h"

namespace deuteron::testing {
namespace {

using ir::OpKind;

/// A softmax over the first `length` rows, with `between` between its loops.
std::string two_loops(int length, std::string_view between = "") {
  return fmt(R"(kernel two_loops
axis r block=4
axis n block=3
scalar %length: i32 hint={}
tensor x: f32[11, 3]
tensor out: f32[11, 3]
tensor totals: f32[3]
tensor extra: f32[4]
parallel %i = 0 to 1 by 1 {
  %lowest: f32[n] = broadcast -inf
  %zeros: f32[n] = broadcast 0.0
  %top, %total = for %j = 0 to %length by r carry %m = %lowest, %l = %zeros {
    %x = load x[%j + r, n]
    %m_new, %l_new, %p, %alpha = log_sum_exp %x, %m, %l dim=0 scale=1.0 gain=1.0
    yield %m_new, %l_new
  }
  %one = add %total, 1.0
  {}
  for %j = 0 to %length by r {
    %x = load x[%j + r, n]
    %tops: f32[r, n] = broadcast %top
    %shifted = sub %x, %tops
    %p = exp %shifted
    store out[%j + r, n] = %p
  }
  store totals[n] = %one
}
)",
             length, between);
}

int count_in(const ir::Region& region, OpKind kind) {
  size_t count = 0;
  for (ir::Op* op : region.ops) count += ir::ops_of_kind(op, kind).size();
  return static_cast<int>(count);
}

void expect_untouched(const std::string& text) {
  EXPECT_EQ(axis_read_again(ir::parse_kernel(text)), nullptr);
  EXPECT_EQ(count_ops(checked(version_loops, text), OpKind::If), 0);
}

TEST(VersionLoops, OneTileIsLoadedAndExponentiatedOnce) {
  for (const int length : {-2, 0, 1, 4, 5, 11}) {
    const ir::Kernel kernel = checked(version_loops, two_loops(length));
    const std::vector<ir::Op*> branches = ir::ops_of_kind(kernel.root, OpKind::If);
    ASSERT_EQ(branches.size(), 1);
    EXPECT_EQ(count_in(branches[0]->regions[0], OpKind::Load), 1);
    EXPECT_EQ(count_in(branches[0]->regions[0], OpKind::Exp), 0);
    EXPECT_EQ(count_in(branches[0]->regions[1], OpKind::Load), 2);
  }
}

TEST(VersionLoops, OtherExponentialsAreKept) {
  for (const char* other : {"scale=0.5 gain=1.0", "scale=1.0 gain=2.0"}) {
    const ir::Kernel kernel =
        checked(version_loops, replaced(two_loops(3), "scale=1.0 gain=1.0", other));
    EXPECT_EQ(count_ops(kernel, OpKind::Exp), 2);
  }
}

TEST(VersionLoops, LeavesLoopsOfOtherRangesOrOfKnownLength) {
  expect_untouched(replaced(two_loops(3), "0 to %length", "1 to %length"));
  expect_untouched(replaced(replaced(two_loops(3), "to %length", "to 9"), "to %length", "to 9"));
}

TEST(VersionLoops, LeavesATensorThatIsWritten) {
  expect_untouched(two_loops(3, "store x[0, n] = %top"));
}

TEST(VersionLoops, LeavesAnOpThatTheMaskWouldChange) {
  expect_untouched(two_loops(3, "%ones: f32[r] = broadcast 1.0\n  store extra[r] = %ones"));
}

}  // namespace
}  // namespace deuteron::testing
