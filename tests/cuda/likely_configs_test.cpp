#include <gtest/gtest.h>

#include <set>
#include <utility>

#include "cuda/program.h"
#include "ir/parser.h"

namespace deuteron::cuda {
namespace {

constexpr std::string_view kProduct = R"(kernel product
axis m tunable=0 size_hint=512
axis n tunable=1 size_hint=512
axis k tunable=2 size_hint=256
tensor x: f16[512, 256] align=16
tensor y: f16[256, 512] align=16
tensor out: f32[512, 512] align=16
parallel %i = 0 to 512 by m, %j = 0 to 512 by n {
  %zeros: f32[m, n] = broadcast 0.0
  %sum = for %l = 0 to 256 by k carry %acc = %zeros {
    %x = load x[%i + m, %l + k]
    %y = load y[%l + k, %j + n]
    %next = dot %x, %y, %acc precision=ieee
    yield %next
  }
  store out[%i + m, %j + n] = %sum
}
)";

constexpr std::string_view kTwoLoops = R"(kernel two_loops
axis r tunable=0 size_hint=100
axis n block=32
scalar %length: i32 hint=100
tensor x: f32[512, 32] align=16
tensor out: f32[512, 32] align=16
parallel %i = 0 to 1 by 1 {
  %zeros: f32[n] = broadcast 0.0
  %total = for %j = 0 to %length by r carry %acc = %zeros {
    %x = load x[%j + r, n]
    %part = reduce %x combiner=add dim=0
    %next = add %acc, %part
    yield %next
  }
  for %j = 0 to %length by r {
    %x = load x[%j + r, n]
    %totals: f32[r, n] = broadcast %total
    %share = mul %x, %totals
    store out[%j + r, n] = %share
  }
}
)";

using Hint = std::pair<const char*, bool>;
constexpr Hint kAlone{"producers", false};
constexpr Hint kSingleTrip{"single_trip", true};

std::vector<Config> with_hint(Hint hint, const ir::Kernel& kernel, const Target& target = {},
                              const Config& config = {}) {
  std::vector<Config> configs = likely_configs(kernel, target, config);
  std::erase_if(
      configs, [&](const Config& it) { return it.is_on(hint.first, !hint.second) != hint.second; });
  return configs;
}

TEST(LikelyConfigs, OfferSmallBlocksOnHopper) {
  const ir::Kernel kernel = ir::parse_kernel(kProduct);
  EXPECT_TRUE(generate(kernel, {}, {}).schedule.producers);
  const std::vector<Config> configs = with_hint(kAlone, kernel);
  EXPECT_EQ(configs.size(), 4);
  for (const Config& config : configs) {
    const CudaSchedule schedule = generate(kernel, {}, config).schedule;
    EXPECT_FALSE(schedule.producers);
    EXPECT_GE(schedule.resident, 2);
  }
  EXPECT_TRUE(with_hint(kAlone, kernel, {.capability = 80}).empty());
  EXPECT_TRUE(with_hint(kAlone, kernel, {}, {.hints = {{"producers", 1}}}).empty());
  EXPECT_TRUE(with_hint(kSingleTrip, kernel).empty());
}

TEST(LikelyConfigs, OfferTilesThatHoldTheUsualLength) {
  const ir::Kernel kernel = ir::parse_kernel(kTwoLoops);
  EXPECT_FALSE(generate(kernel, {}, {}).schedule.single_trip);
  std::set<int64_t> blocks;
  for (const Config& config : with_hint(kSingleTrip, kernel)) {
    const Program program = generate(kernel, {}, config);
    EXPECT_TRUE(program.schedule.single_trip);
    blocks.insert(program.schedule.blocks[0]);
  }
  EXPECT_EQ(blocks, (std::set<int64_t>{128}));
  EXPECT_TRUE(with_hint(kSingleTrip, kernel, {}, {.hints = {{"single_trip", 0}}}).empty());
}

}  // namespace
}  // namespace deuteron::cuda
