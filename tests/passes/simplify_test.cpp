#include "passes/simplify.h"

#include "passes/harness.h"

namespace deuteron::testing {
namespace {

using ir::OpKind;

std::string kernel_with(std::string_view body) {
  return fmt(R"(kernel test
axis m
axis n block=5
axis k
scalar %count: i32 hint=3
scalar %flag: bool hint=1
tensor x: f32[6, 5]
tensor half: f16[16, 16]
tensor out: f32[6, 5]
tensor ints: i32[16]
parallel (%i, %stop) = 0 to 6 by m {
  {}
}
)",
             body);
}

void expect_simplified(std::string_view before, std::string_view after) {
  expect_rewrite(simplify, kernel_with(before), kernel_with(after));
}

void expect_unchanged(std::string_view body) { expect_simplified(body, body); }

/// `ops` make %y from %x.
std::string map_tile(std::string_view ops, std::string_view stored = "%y") {
  return fmt("%x = load x[%i + m, n]\n{}\nstore out[%i + m, n] = {}", ops, stored);
}

TEST(Simplify, FoldsConstantsInTheirOwnDtype) {
  expect_simplified(R"(
  %a = add 100:i8, 100:i8
  %b: i32 = cast %a
  %c = floor_div %b, 5
  store ints[0] = %c
  %d = add 16777216.0, 1.0
  %e = sub %d, 16777216.0
  store out[0, 0] = %e)",
                    "store ints[0] = -12\n store out[0, 0] = 0.0");
}

TEST(Simplify, AppliesIdentities) {
  for (const char* ops :
       {"%y = mul 1.0, %x", "%y = div %x, 1.0", "%y = sub %x, 0.0", "%y = max %x, -inf",
        "%t = neg %x\n %y = neg %t", "%y = select %flag, %x, %x", "%y = select false, 2.0, %x",
        "%t: f64 = cast %x\n %y: f32 = cast %t"}) {
    expect_simplified(map_tile(ops), map_tile("", "%x"));
  }
  expect_simplified(map_tile("%y = div %x, 4.0"), map_tile("%y = mul %x, 0.25"));
  expect_simplified("%a = add 2, %count\n %b = add %a, 3\n store ints[0] = %b",
                    "%b = add %count, 5\n store ints[0] = %b");
}

TEST(Simplify, KeepsWhatIsNoIdentityOfFloats) {
  for (const char* ops :
       {"%y = mul %x, 0.0", "%y = add %x, 0.0", "%y = sub %x, %x", "%y = div %x, 3.0",
        "%t = add %x, 1.0\n %y = add %t, 2.0", "%t: bf16 = cast %x\n %y: f32 = cast %t"}) {
    expect_unchanged(map_tile(ops));
  }
}

TEST(Simplify, TheMaximumOfNarrowFloatsNeedsNoRounding) {
  const std::string reduce =
      "%h = load half[0, n]\n %w: f32 = cast %h\n %r = reduce %w dim=0 combiner=max\n";
  const std::string rounded =
      reduce + "%narrow: f16 = cast %r\n %y: f32 = cast %narrow\n store out[0, 0] = %y";
  expect_simplified(rounded, reduce + "store out[0, 0] = %r");
  expect_unchanged(replaced(rounded, "max", "add"));
  expect_unchanged(replaced(rounded, "narrow: f16", "narrow: bf16"));
}

TEST(Simplify, DecidesComparisonsByBounds) {
  expect_simplified(
      "%lane: i32[n] = iota\n %in = lt %lane, 5\n %x = load x[0, n] if %in\n store out[0, n] = %x",
      "%x = load x[0, n]\n store out[0, n] = %x");
  expect_unchanged(
      "%lane: i32[n] = iota\n %in = lt %lane, 4\n %x = load x[0, n] if %in\n store out[0, n] = %x");
  expect_simplified("%past = lt 5, %i\n store ints[0] = 1 if %past", "");
}

TEST(Simplify, ComputesBeforeBroadcasting) {
  expect_simplified(R"(
  %c = load x[0, n]
  %t: f32[n, m] = broadcast %c
  %wide: f32[m, n] = broadcast %t
  %twos: f32[m, n] = broadcast 2.0
  %y = mul %twos, %wide
  store out[%i + m, n] = %y)",
                    R"(
  %c = load x[0, n]
  %y = mul %c, 2.0
  %wide: f32[m, n] = broadcast %y
  store out[%i + m, n] = %wide)");
}

TEST(Simplify, TurnsRampsIntoStridedAccesses) {
  expect_simplified(R"(
  %lane: i32[n] = iota
  %twice = mul %lane, 2
  %at = add %count, %twice
  %v = load ints[%at]
  store ints[%lane] = %v)",
                    "%v = load ints[%count + 2*n]\n store ints[n] = %v");
}

TEST(Simplify, InlinesConstantBranchesAndDropsEmptyLoops) {
  expect_simplified(R"(
  %a = if false {
    yield 1
  } else {
    store ints[1] = 7
    yield 2
  }
  %b = for %j = 3 to 3 by k carry %c = %a {
    store ints[2] = 7
    yield 9
  }
  store ints[0] = %b)",
                    "store ints[1] = 7\n store ints[0] = 2");
}

TEST(Simplify, DropsDeadAndUnchangedCarries) {
  expect_simplified(R"(
  %a, %b, %c = for %j = 0 to %count by 1 carry %dead = 0, %same = 2, %sum = 0 {
    %more = add %dead, 1
    %next = add %sum, %same
    yield %more, %same, %next
  }
  store ints[%b] = %c)",
                    R"(
  %c = for %j = 0 to %count by 1 carry %sum = 0 {
    %next = add %sum, 2
    yield %next
  }
  store ints[2] = %c)");
}

TEST(Simplify, MergesEqualOpsButNoLoadsAcrossAStore) {
  expect_simplified("%a = add %i, %count\n %b = add %count, %i\n store ints[%a] = %b",
                    "%a = add %i, %count\n store ints[%a] = %a");
  expect_simplified(
      "%a = load ints[0]\n store out[0, 0] = 1.0\n %b = load ints[0]\n store ints[%a] = %b",
      "%a = load ints[0]\n store out[0, 0] = 1.0\n store ints[%a] = %a");
  expect_unchanged(
      "%a = load ints[0]\n store ints[0] = 9\n %b = load ints[0]\n store ints[%a] = %b");
}

TEST(Simplify, MindsThatMasksDependOnTheLoop) {
  expect_unchanged(R"(
  %ones: i32[k] = broadcast 1
  %all = reduce %ones combiner=add dim=0
  for %j = 0 to 6 by k {
    %valid = reduce %ones combiner=add dim=0
    store ints[%valid] = %all
  })");
}

TEST(Simplify, HoistsALoadOnlyFromALoopThatRunsAndLeavesItAlone) {
  expect_simplified(
      "for %j = 0 to 2 by 1 {\n %a = load x[0, 0]\n %b = exp %a\n store out[0, %j] = %b\n }",
      "%a = load x[0, 0]\n %b = exp %a\n for %j = 0 to 2 by 1 {\n store out[0, %j] = %b\n }");
  expect_unchanged("for %j = 0 to %count by 1 {\n %a = load x[0, 0]\n store out[0, %j] = %a\n }");
  expect_unchanged(
      "for %j = 0 to 2 by 1 {\n %a = load x[0, 0]\n %b = exp %a\n store x[0, 0] = %b\n }");
}

TEST(Simplify, AccumulatesInADotThatHasNoOtherUse) {
  const std::string operands = "%a = load half[m, k]\n %b = load half[k, n]\n";
  const std::string apart = operands + R"(%zeros: f32[m, n] = broadcast 0.0
  %product = dot %a, %b, %zeros precision=ieee
  %y = add %x, %product)";
  expect_simplified(map_tile(apart), map_tile(operands + "%y = dot %a, %b, %x precision=ieee"));
  expect_unchanged(map_tile(apart + "\n store x[%i + m, n] = %product"));
}

TEST(RemoveDeadCode, KeepsLoweredOpsWithEffects) {
  ir::Kernel kernel = ir::parse_kernel(kernel_with(R"(
  %x = load x[%i + m, n]
  %unused = exp %x
  %dead: f32[m, n] = to_shared %unused
  if %flag {
    %kept: f32[m, n] = to_shared %x effect=1
  }
  to_shared %i)"));
  remove_dead_code(kernel);
  EXPECT_EQ(count_ops(kernel, OpKind::Exp), 0);
  EXPECT_EQ(count_ops(kernel, OpKind::Load), 1);
  EXPECT_EQ(count_ops(kernel, OpKind::ToShared), 2);
}

TEST(Simplify, FoldsBitcastsThatAConstantCanHold) {
  expect_simplified("%a: i32 = bitcast 1.0\n store ints[0] = %a", "store ints[0] = 1065353216");
  expect_simplified(map_tile("%t: i32 = bitcast %x\n %y: f32 = bitcast %t"), map_tile("", "%x"));
  expect_unchanged("%a: f32 = bitcast -5\n store out[0, 0] = %a");
  expect_unchanged("%a: i32 = bitcast nan\n store ints[0] = %a");
  expect_unchanged("%a: e5m2 = bitcast 124:u8\n %b: f32 = cast %a\n store out[0, 0] = %b");
}

TEST(Simplify, KeepsCastsThatRoundToEightBits) {
  const char* through = R"(
  %lanes: i32[n] = iota
  %a = add %lanes, {}
  %b: {} = cast %a
  %c: f32 = cast %b
  store out[0, n] = %c)";
  const auto casts_left = [&](int first, const char* dtype) {
    return count_ops(checked(simplify, kernel_with(fmt(through, first, dtype))), OpKind::Cast);
  };
  EXPECT_EQ(casts_left(12, "e4m3"), 1);
  EXPECT_EQ(casts_left(13, "e4m3"), 2);
  EXPECT_EQ(casts_left(4, "e5m2"), 1);
  EXPECT_EQ(casts_left(5, "e5m2"), 2);
}

TEST(Simplify, LeavesEffectsWhereTheyAre) {
  const auto twice_in_a_loop = [](std::string_view op) {
    ir::Kernel kernel = ir::parse_kernel(kernel_with(fmt(
        "for %j = 0 to 3 by 1 {\n %a{}\n %b{}\n print %a, %b prefix=p\n print %a, %b prefix=p\n }",
        op, op)));
    simplify(kernel);
    return kernel.body().ops.back()->regions[0].ops.size();
  };
  EXPECT_EQ(twice_in_a_loop(" = atomic ints[0] = 1 update=add order=relaxed"), 4);
  EXPECT_EQ(twice_in_a_loop(": i32 = assembly text=t constraints=c pack=1 pure=0"), 4);
  EXPECT_EQ(twice_in_a_loop(": i32 = assembly text=t constraints=c pack=1 pure=1"), 2);
  expect_unchanged("%a = atomic ints[0] = 1 update=add order=relaxed");
  expect_simplified(
      "%a = atomic ints[0] = 1 if false update=add order=relaxed\n store ints[1] = %a",
      "store ints[1] = 0");
}

TEST(Simplify, MovesNoLoadAcrossAFence) {
  const std::string body = R"(
  %a = load x[0, 0]
  for %j = 0 to 3 by 1 {
    %old = atomic ints[0] = 1 update=add order=acquire
    %b = load x[0, 0]
    store out[0, %j] = %b
  }
  %c = load x[0, 0]
  store out[1, 0] = %a
  store out[1, 1] = %c)";
  expect_unchanged(body);
  EXPECT_EQ(
      count_ops(checked(simplify, kernel_with(replaced(body, "acquire", "relaxed"))), OpKind::Load),
      1);
}

TEST(Simplify, LoadsNothingThatABreakSkips) {
  expect_unchanged(R"(
  for %j = 0 to 1073741824 by 1 endless=1 {
    break %flag
    %outside = load x[100, 0]
    store out[0, 0] = %outside
  })");
}

TEST(Simplify, MakesAReductionOfAFoldWithANamedCombiner) {
  const auto folded = [](std::string_view step) {
    return fmt(R"(
  %x = load x[%i + m, n]
  %y = fold %x dim=1 (%a: f32, %b: f32) {
    %c = {}
    yield %c
  }
  store out[%i + m, 0] = %y)",
               step);
  };
  for (const char* name : {"add", "mul", "max", "min"}) {
    expect_simplified(
        folded(fmt("{} %b, %a", name)),
        fmt("%x = load x[%i + m, n]\n %y = reduce %x dim=1 combiner={}\n store out[%i + m, 0] = %y",
            name));
  }
  expect_unchanged(folded("select %flag, %a, %b"));
  expect_unchanged(folded("max %a, 1.0"));
}

}  // namespace
}  // namespace deuteron::testing
