// What the CPU back end chooses, and what its text looks like.
#include <algorithm>
#include "cpu/agreement.h"

namespace deuteron::testing {
namespace {

constexpr cpu::Target kServer{cpu::Isa::Avx512, 8};

cpu::Program generate(std::string_view text, const Config& config = {}) {
  return cpu::generate(ir::parse_kernel(text), kServer, config);
}

std::string batched_matmul(std::string_view k_options = "") {
  return fmt(R"(kernel k
    axis g tunable=0 size_hint=4
    axis m tunable=1 size_hint=2048
    axis n tunable=2 size_hint=2048
    axis k tunable=3 size_hint=2048 {}
    tensor a: f32[4, 2048, 2048]
    tensor c: f32[4, 2048, 2048]
    parallel %g = 0 to 4 by g, %i = 0 to 2048 by m, %j = 0 to 2048 by n {
      %zeros: f32[g, m, n] = broadcast 0.0 dims=[]
      %c = for %k = 0 to 2048 by k carry %acc = %zeros {
        %a = load a[%g + g, %i + m, %k + k]
        %b = load a[%g + g, %k + k, %j + n]
        %next = dot %a, %b, %acc precision=ieee
        yield %next
      }
      store c[%g + g, %i + m, %j + n] = %c
    })",
             k_options);
}

constexpr std::string_view kChain = R"(kernel chain
axis t tunable=0 size_hint=1000000
tensor pixels: f32[1000000]
tensor out: f32[1000000]
parallel %i = 0 to 1000000 by t {
  %x = load pixels[%i + t]
  %brighter = exp %x
  %y = mul %brighter, %x
  store out[%i + t] = %y
})";

TEST(CpuSchedule, ADotGetsOneBatchAndLargeTilesThatFitTheCache) {
  const ir::Ints blocks = generate(batched_matmul()).block_sizes;
  EXPECT_EQ(blocks[0], 1);
  EXPECT_GE(std::min({blocks[1], blocks[2], blocks[3]}), 64);
  EXPECT_LE(4 * (blocks[1] * blocks[2] + (blocks[1] + blocks[2]) * blocks[3]), kServer.l2_bytes);
}

TEST(CpuSchedule, HonoursTheConfigAndMinBlock) {
  const ir::Ints blocks = generate(batched_matmul("min_block=1024"), {{2, 0, 48}}).block_sizes;
  EXPECT_EQ(blocks[0], 2);
  EXPECT_EQ(blocks[2], 48);
  EXPECT_GE(blocks[3], 1024);
}

TEST(CpuSchedule, RefusesATileBeyondAnyMemory) {
  try {
    generate(batched_matmul(), {{1, 1 << 30, 1 << 30, 16}});
    FAIL() << "no error";
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), Code::Config);
  }
}

TEST(CpuSchedule, PicksBlocksByTheHintOfARunTimeSize) {
  const auto block = [](int64_t hint) {
    return generate(fmt(R"(kernel k
      scalar %n: i32 hint={}
      axis m tunable=0 size_hint=4096
      axis row block=32768 length=%n
      tensor x: f32[4096, %n] strides=[%n, 1]
      parallel %i = 0 to 4096 by m {
        %x = load x[%i + m, row]
        %y = exp %x
        store x[%i + m, row] = %y
      })",
                        hint))
        .block_sizes[0];
  };
  EXPECT_GT(block(64), block(32768));
}

TEST(CpuProgram, KeepsADotShallowUnderALargeCache) {
  constexpr cpu::Target kLarge{cpu::Isa::Avx512, 16, 49152, 8 << 20};
  EXPECT_LE(cpu::generate(ir::parse_kernel(batched_matmul()), kLarge, {}).block_sizes[3], 256);
}

TEST(CpuProgram, FusesAChainAndKeepsNamesAndLines) {
  const std::string source = generate(kChain).source;
  EXPECT_EQ(source.find("(scratch +"), std::string::npos);
  EXPECT_NE(source.find("const Vec<f32, 16> brighter_0 = exp("), std::string::npos);
  EXPECT_NE(source.find("// 7: %brighter = exp %x"), std::string::npos);
  EXPECT_EQ(source, generate(kChain).source);
}

TEST(CpuProgram, CutsAVeryLongChainAtBuffers) {
  constexpr int kLength = 600;
  std::string chain;
  for (int i = 0; i < kLength; ++i) chain += fmt("%x{} = add %x{}, 0.5\n", i + 1, i);
  const std::string text = fmt(R"(kernel k
    axis t block=32
    tensor x: f32[45]
    tensor out: f32[45]
    parallel %i = 0 to 45 by t {
      %x0 = load x[%i + t]
      {}store out[%i + t] = %x{}
    })",
                               chain, kLength);
  EXPECT_NE(generate(text).source.find("(scratch +"), std::string::npos);
  expect_agreement(text);
}

TEST(CpuProgram, FlagsTellInstructionSetsApart) {
  const ir::Kernel kernel = ir::parse_kernel(kChain);
  const auto flags = [&](cpu::Isa isa) { return cpu::generate(kernel, {isa}, {}).flags; };
  EXPECT_NE(flags(cpu::Isa::Avx512), flags(cpu::Isa::Avx2));
  EXPECT_NE(flags(cpu::Isa::Avx2), flags(cpu::Isa::Portable));
}

}  // namespace
}  // namespace deuteron::testing
