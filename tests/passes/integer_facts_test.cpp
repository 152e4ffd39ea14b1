#include "passes/integer_facts.h"

#include "ir/rewrite.h"
#include "passes/harness.h"

namespace deuteron::testing {
namespace {

ir::Kernel kernel_with(std::string_view body) {
  return ir::parse_kernel(fmt(R"(kernel test
axis big block=192
axis small block=64
axis open
scalar %any: i32
scalar %even: i32 multiple_of=64
parallel (%i, %i_stop) = 0 to 768 by big, (%j, %j_stop) = 0 to %even by small, (%k, %k_stop) = 0 to 100 by 64, (%l, %l_stop) = 0 to %any by 64 {
  {}
}
)",
                              body));
}

/// The bounds and the multiple of the last result of `ops`.
std::string facts_of(std::string_view ops) {
  const ir::Kernel kernel = kernel_with(ops);
  const ir::Value* value = kernel.body().ops.back()->result();
  const auto [low, high] = known_bounds(value);
  const bool is_open = low == INT32_MIN || high > INT32_MAX - 64;
  return fmt("{} by {}", is_open ? "open" : fmt("{} to {}", low, high), known_multiple(value));
}

TEST(IntegerFacts, FollowArithmetic) {
  EXPECT_EQ(facts_of("%x: i64 = cast %i"), "0 to 576 by 192");
  EXPECT_EQ(facts_of("%x = add %i_stop, 6"), "198 to 774 by 6");
  EXPECT_EQ(facts_of("%x = mul %i, -2"), "-1152 to 0 by 384");
  EXPECT_EQ(facts_of("%x = floor_div %i, 64"), "0 to 9 by 3");
  EXPECT_EQ(facts_of("%x = mod %any, 7"), "0 to 6 by 1");
  EXPECT_EQ(facts_of("%x = and %any, 12"), "0 to 12 by 4");
  EXPECT_EQ(facts_of("%x = min %j_stop, %i"), "0 to 576 by 64");
  EXPECT_EQ(facts_of("%x = sub %k_stop, %k"), "36 to 64 by 4");
  EXPECT_EQ(facts_of("%x: i32[small] = iota"), "0 to 63 by 1");
  EXPECT_EQ(facts_of("%x = mul %any, 0"), fmt("0 to 0 by {}", kMultipleOfZero));
}

TEST(IntegerFacts, OnlyPowersOfTwoSurviveWrapping) {
  EXPECT_EQ(facts_of("%x = mul %any, 12"), "open by 4");
  EXPECT_EQ(facts_of("%x: i8 = cast %i"), "-128 to 64 by 64");
}

TEST(IntegerFacts, ZeroIsAMultipleOfEverything) {
  ir::Kernel kernel;
  EXPECT_TRUE(is_multiple_of(kernel.index(0), 176));
  EXPECT_FALSE(is_multiple_of(kernel.index(64), 176));
}

bool is_full(std::string_view range, std::string_view before = "") {
  const ir::Kernel kernel = kernel_with(fmt("{}\n for %n = {} {\n }", before, range));
  return is_always_full(ir::Loop{kernel.body().ops.back()}.range());
}

TEST(IntegerFacts, FullRanges) {
  EXPECT_TRUE(is_full("3 to 131 by small"));
  EXPECT_TRUE(is_full("0 to %i_stop by small"));
  EXPECT_TRUE(is_full("0 to %i_stop by big"));
  EXPECT_TRUE(is_full("%i to %j_stop by small"));
  EXPECT_TRUE(is_full("0 to %l by small"));
  EXPECT_TRUE(is_full("0 to %any by 1"));
  EXPECT_TRUE(is_full("%any to %end by small", "%end = add %any, 128"));
  EXPECT_TRUE(is_full("0 to %end by small", "%end = min %i_stop, %even"));

  EXPECT_FALSE(is_full("0 to 100 by small"));
  EXPECT_FALSE(is_full("0 to %k_stop by small"));
  EXPECT_FALSE(is_full("%l to %l_stop by small"));
  EXPECT_FALSE(is_full("0 to %j_stop by big"));
  EXPECT_FALSE(is_full("0 to 128 by open"));
}

TEST(IntegerFacts, LengthOfAnOuterTile) {
  const ir::Kernel kernel = kernel_with("for %n = %l to %l_stop by open {\n }");
  EXPECT_EQ(known_length(ir::Loop{kernel.body().ops[0]}.range()), (Bounds{1, 64}));
}

}  // namespace
}  // namespace deuteron::testing
