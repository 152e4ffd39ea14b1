#include "passes/solve_inductions.h"

#include "passes/harness.h"
#include "passes/simplify.h"

namespace deuteron::testing {
namespace {

/// `step` makes %next from the carried tile %at.
std::string solved(std::string_view step, int rounds) {
  const auto pass = [](ir::Kernel& kernel) {
    solve_inductions(kernel);
    simplify(kernel);
  };
  return anonymous_text(checked(pass, fmt(R"(kernel test
axis k block=4
scalar %rounds: i32 hint={}
tensor ints: i32[8]
tensor seen: i32[8, 4]
parallel %i = 0 to 1 by 1 {
  %first = load ints[k]
  %last = for %j = 2 to %rounds by 1 carry %at = %first {
    store seen[%j, k] = %at
    {}
    yield %next
  }
  store seen[0, k] = %last
}
)",
                                          rounds, step)));
}

TEST(SolveInductions, AnInvariantStepLeavesNoCarry) {
  for (const int rounds : {0, 2, 7}) {
    const std::string text = solved("%more = add %at, %first\n%next = sub %more, 3", rounds);
    EXPECT_EQ(text.find("carry"), std::string::npos) << text;
  }
}

TEST(SolveInductions, AChangingStepKeepsItsValues) {
  EXPECT_CONTAINS(solved("%step = mul %j, 8\n%next = add %at, %step", 7), "carry");
  EXPECT_CONTAINS(solved("%next = sub 5, %at", 7), "carry");
  EXPECT_CONTAINS(solved("%next = add %at, %at", 7), "carry");
}

}  // namespace
}  // namespace deuteron::testing
