// Small kernels for each family of instructions, right and wrong.
#include <array>
#include <cmath>
#include <thread>

#include "cuda/emulator/emulator.h"
#include "runtime/sandbox.h"

namespace deuteron::cuda {
namespace {

using ir::DType;

struct Shape {
  int threads = 64;
  int cluster = 1;
  int clusters = 3;  // Enough for every order of warps.
};

/// A kernel over `out`, 1024 words. `mode` picks one of its variants, which saves compilations.
class Probe {
 public:
  explicit Probe(const std::string& body, Shape shape = {})
      : kernel_(program(body, shape), {{"out", DType::I32, {{1024}}, {{1}}}}) {}

  std::vector<int> operator()(int64_t mode = 0) const {
    std::vector<int> out(1024, -7);
    kernel_.launch({{out.data()}, {mode}});
    return out;
  }

  testing::AssertionResult fails(int64_t mode, Code code, const std::string& fragment) const {
    return fails_with(code, fragment, [&] { (*this)(mode); });
  }

 private:
  static Program program(const std::string& body, Shape shape) {
    return {.entry = "probe",
            .source = fmt(R"(
              DEVICE i32 get(u32 address) { i32 x; shared_load<1>(&x, address); return x; }
              DEVICE void put(u32 address, i32 x) { shared_store<1>(address, &x); }
              extern "C" __global__ void __cluster_dims__({}, 1, 1) __launch_bounds__({}, 1)
              probe(i32* __restrict__ out, i32 mode) {
                const i32 t = thread_index(), b = block_index();
                const u32 s = shared_base();
                const auto result = [&](i32 i, i32 x) { global_store<1>(out + i, &x); };
                {}
              })",
                          shape.cluster, shape.threads, body),
            .scalar_dtypes = {DType::I32},
            .grid = {{{0}, {shape.clusters}}},
            .cluster = shape.cluster,
            .threads = shape.threads,
            .smem_bytes = 2048};
  }

  EmulatedKernel kernel_;
};

using Emulator = Sandbox;

TEST_F(Emulator, PassesScalarsInTheirOwnTypes) {
  const EmulatedKernel kernel(
      {.entry = "scalars",
       .source = R"(extern "C" __global__ void __launch_bounds__(32, 1)
         scalars(f64* out, bool a, i8 b, u16 c, i64 d, f32 e, f64 f) {
           const f64 all[] = {f64(a), f64(b), f64(c), f64(d), e, f, f64(block_count())};
           if (thread_index() < 7) global_store<1>(out + thread_index(), all + thread_index());
         })",
       .scalar_dtypes = {DType::Bool, DType::I8, DType::U16, DType::I64, DType::F32, DType::F64},
       .grid = {{{0}, {0, 2}, 30000}},
       .threads = 32},
      {{"out", DType::F64, {{7}}, {{1}}}});
  std::vector<double> out(7);
  ir::Arguments arguments{{out.data()},
                          {int64_t{1}, int64_t{-3}, int64_t{0}, int64_t{1} << 40, 0.1, 0.1}};
  kernel.launch(arguments);
  EXPECT_EQ(out, std::vector<double>(7)) << "an empty grid runs nothing";
  arguments.scalars[2] = int64_t{65535};
  kernel.launch(arguments);
  EXPECT_EQ(out, (std::vector<double>{1, -3, 65535, 0x1p40, 0.1f, 0.1, 3}));
}

TEST_F(Emulator, RefusesWhatAGpuWouldNotLaunch) {
  const Program good{.entry = "k",
                     .source = R"(extern "C" __global__ void __launch_bounds__(64, 1) k() {})",
                     .threads = 64};
  const auto refuses = [&](const std::string& fragment, void (*spoil)(Program&)) {
    Program program = good;
    spoil(program);
    return fails_with(Code::Launch, fragment, [&] { EmulatedKernel(program, {}).launch({}); });
  };
  EXPECT_TRUE(refuses("96 threads", [](Program& p) { p.threads = 96; }));
  EXPECT_TRUE(refuses("source says 1", [](Program& p) { p.cluster = 2; }));
  EXPECT_TRUE(refuses("shared memory", [](Program& p) { p.smem_bytes = 1 << 18; }));
  EXPECT_TRUE(refuses("is passed (4)", [](Program& p) { p.scalar_dtypes = {DType::I32}; }));
  EXPECT_TRUE(refuses("a grid holds", [](Program& p) { p.grid = {{{0}, {int64_t{1} << 31}}}; }));
}

TEST_F(Emulator, ComputesNumbers) {
  const std::vector<int> out = Probe(R"(
    result(0, pack_f16(1.0f, -2.0f));
    result(1, pack_bf16(1.00390625f, 1.01171875f));
    result(2, 4 * widen_f16(0x3D00) + widen_bf16(0x4100));
    result(3, isnan(maximum(1.0f, logf(-1))) + isnan(minimum(logf(-1), 1.0f)));
    result(4, __float_as_uint(maximum(-0.0f, 0.0f)));
    result(5, __float_as_uint(minimum(0.0f, -0.0f)));
    result(6, approx_exp2(-130) == 0 && approx_exp2(3) == 8 && approx_log2(8) == 3);
    result(7, 1e6f * approx_tanh(0.5f));
    result(8, 100 * (approx_reciprocal(4) + rsqrtf(4) + powf(2, 3) + fmod(7.0, 4.0)));
  )",
                                     {32, 1, 1})();
  EXPECT_EQ(std::vector<unsigned>(out.begin(), out.begin() + 7),
            (std::vector<unsigned>{0xC0003C00, 0x3F823F80, 13, 2, 0, 0x80000000, 1}));
  EXPECT_NEAR(out[7], 1e6 * std::tanh(0.5), 1e6 * std::tanh(0.5) / 2048);
  EXPECT_EQ(out[8], 1175);
}

TEST_F(Emulator, ChecksGlobalAccesses) {
  const Probe probe(R"(
    i32 x[4] = {t, t, t, t};
    if (mode == 0) global_store<4>(out + 4 * (64 * b + t), x);
    if (mode == 1) global_load<1>(x, out + (t == 37 ? 1056 : 0));
    if (mode == 2) global_store<1>(out - 1, x);
    if (mode == 3) global_load<4>(x, out + 2);
  )");
  EXPECT_EQ(probe()[4 * 70 + 3], 6);
  EXPECT_TRUE(
      probe.fails(1, Code::OutOfBounds,
                  "in emulated kernel 'probe', thread 37 of block 2 reads 4 bytes of global memory "
                  "outside every tensor: at byte 4224 of 'out', which spans 4096"));
  EXPECT_TRUE(probe.fails(2, Code::OutOfBounds, "at byte -4 of 'out'"));
  EXPECT_TRUE(probe.fails(3, Code::OutOfBounds, "misaligned"));
}

TEST_F(Emulator, KnowsTheGapsOfAStridedTensor) {
  const EmulatedKernel kernel(
      {.entry = "k",
       .source =
           R"(extern "C" __global__ void k(u8* x, i32 at, i32 outer, i32 inner) { u8 y; global_load<1>(&y, x + at); })",
       .scalar_dtypes = {DType::I32, DType::I32, DType::I32},
       .threads = 32},
      {{"x", DType::U8, {{3}, {2}}, {{0, 1}, {0, 2}}}});
  std::vector<char> memory(64);
  for (const auto& strides : std::vector<std::array<int64_t, 2>>{
           {2, 1}, {5, 1}, {1, 4}, {7, 2}, {0, 3}, {-4, 1}, {3, 2}}) {
    for (int64_t at = -12; at < 20; ++at) {
      bool is_element = false;
      for (int i = 0; i < 6; ++i) is_element |= at == i / 2 * strides[0] + i % 2 * strides[1];
      const bool refused = fails_with(Code::OutOfBounds, "'x'", [&] {
        kernel.launch({{&memory[32]}, {at, strides[0], strides[1]}});
      });
      EXPECT_EQ(refused, !is_element) << at << " with strides " << strides[0] << ", " << strides[1];
    }
  }
}

TEST_F(Emulator, ShufflesWithinAWarp) {
  const Probe probe(R"(
    f64 sum = t;
    for (int lanes = 1; lanes < 32; lanes *= 2) sum += shuffle_xor(sum, lanes);
    result(t, sum + warp_uniform(t) + shuffle_xor(u16(t), 5));
    if (mode == 1 && t % 2) sync_warp();
    if (mode == 2) t % 2 ? sync_warp() : void(warp_uniform(t));
  )");
  const std::vector<int> out = probe();
  for (int t = 0; t < 64; ++t) EXPECT_EQ(out[t], (t < 32 ? 496 : 1520 + 32) + (t ^ 5));
  EXPECT_TRUE(probe.fails(1, Code::Deadlock, "waits for the rest of its warp at sync_warp"));
  EXPECT_TRUE(probe.fails(2, Code::Launch, "while other lanes of its warp are at"));
}

TEST_F(Emulator, ChecksSharedMemory) {
  const Probe probe(R"(
    if (mode == 1) get(s + 2048);
    if (mode == 2) get(s + 2);
    result(64, get(s + 1024));
    put(s + 4 * t, t);
    put(s + 512, mode == 3 ? t / 32 : 5);
    const u8 byte = t;
    shared_store<1>(s + 600 + t % 32 * 2 + t / 32, &byte);
    if (mode != 4) named_sync(0, 64);
    result(t, get(s + 4 * (63 - t)) + get(s + 512));
    put(s + 512, mode == 6 ? 6 : 5);
    if (mode != 5) named_sync(0, 64);
    put(s + 4 * t, -1);
  )");
  const std::vector<int> out = probe();
  for (int t = 0; t < 64; ++t) EXPECT_EQ(out[t], 68 - t);
  EXPECT_EQ(out[64], -1) << "it starts poisoned";
  EXPECT_TRUE(probe.fails(1, Code::OutOfBounds, "offset 2048 of shared memory, which has 2048"));
  EXPECT_TRUE(probe.fails(2, Code::OutOfBounds, "misaligned"));
  EXPECT_TRUE(probe.fails(3, Code::Launch, "in a race with a write by warp"));
  EXPECT_TRUE(probe.fails(4, Code::Launch, "in a race with a read by warp"));
  EXPECT_TRUE(probe.fails(5, Code::Launch, "in a race with"));
  EXPECT_TRUE(probe.fails(6, Code::Launch, "in a race with"));
}

TEST_F(Emulator, StoresMatrices) {
  const std::vector<int> out = Probe(R"(
    u32 words[4];
    for (int m = 0; m < 4; ++m) words[m] = 100 * m + t;
    store_matrices(s + 16 * (31 - t), words);
    for (int i = t; i < 128; i += 32) result(i, get(s + 4 * i));
  )",
                                     {32})();
  for (int i = 0; i < 128; ++i) {
    const int lane = 31 - i / 4;
    EXPECT_EQ(out[i], lane / 8 * 100 + lane % 8 * 4 + i % 4);
  }
}

TEST_F(Emulator, TakesTurnsAtNamedBarriers) {
  const Probe probe(R"(
    const i32 warp = t / 32;
    if (mode == 1) named_sync(3, 96);
    if (mode == 2) named_sync(3, 64 + 32 * warp);
    if (mode == 3) named_sync(16, 64);
    if (mode == 4) named_arrive(3, 64), named_arrive(3, 64);
    if (t == 32) put(s, 0);
    if (warp == 1) named_arrive(1, 64);
    for (int turn = 0; turn < 3; ++turn) {
      named_sync(1 + warp, 64);
      if (t % 32 == 0) put(s, 10 * get(s) + 1 + warp), result(b, get(s));
      named_arrive(2 - warp, 64);
    }
  )");
  const std::vector<int> out = probe();
  EXPECT_EQ(std::vector(out.begin(), out.begin() + 3), std::vector(3, 121212));
  EXPECT_TRUE(probe.fails(1, Code::Deadlock, "at named barrier 3, which has 64 of 96 threads"));
  EXPECT_TRUE(probe.fails(2, Code::Launch, "where others count"));
  EXPECT_TRUE(probe.fails(3, Code::Launch, "barriers are 0 to 15"));
  EXPECT_TRUE(probe.fails(4, Code::Launch, "arrives twice"));
}

TEST_F(Emulator, FollowsThePhasesOfMemoryBarriers) {
  const Probe probe(R"(
    const u32 full = s + 8, empty = s + 16;
    if (t == 0 && mode != 1) barrier_init(full, 1), barrier_init(empty, mode == 2 ? 33 : 32);
    if (mode != 3) named_sync(0, 64);
    if (mode == 5 && t == 0) barrier_expect(full, 4), barrier_arrive(full);
    for (int i = 0; i < 5; ++i) {
      if (t == 0) {
        if (mode != 4) barrier_wait(empty, ~i & 1);
        put(s, i * i);
        barrier_arrive(full);
      } else if (t >= 32) {
        barrier_wait(full, i & 1);
        result(i, get(s));
        barrier_arrive(empty);
      }
    }
  )",
                    {64, 1, 1});
  const std::vector<int> out = probe();
  EXPECT_EQ(std::vector(out.begin(), out.begin() + 5), (std::vector{0, 1, 4, 9, 16}));
  EXPECT_TRUE(probe.fails(1, Code::Launch, "no barrier is initialised"));
  EXPECT_TRUE(probe.fails(2, Code::Deadlock, "offset 16, whose phase 0 lacks 1 of 33 arrivals"));
  EXPECT_TRUE(probe.fails(3, Code::Launch, "barrier_wait at offset 8"));
  EXPECT_TRUE(probe.fails(4, Code::Deadlock, "for parity 1 of the barrier at offset 8"));
  EXPECT_TRUE(probe.fails(5, Code::Launch, "overflows the arrivals"));
}

TEST_F(Emulator, ExchangesWordsInACluster) {
  const Probe probe(R"(
    const u32 barrier = s + 1024;
    if (t == 0) barrier_init(barrier, 1), barrier_expect(barrier, mode == 1 ? 132 : 128), fence_barrier_init();
    if (mode != 2) cluster_arrive();
    if (mode == 3) cluster_arrive();
    cluster_wait();
    if (t % 32 < 16 + (mode == 4)) send_word(s + 4 * (b % 16 * 2 + t / 32), b + t / 32, barrier, t % 32);
    if (mode != 5) barrier_wait(barrier, 0);
    i32 sum = 0;
    for (int i = 0; i < 32; ++i) sum += get(s + 4 * i);
    result(b, sum);
    if (mode == 6) cluster_arrive(), cluster_wait();
    if (mode == 6 && t == 0) send_word(s, 0, barrier, 15 - b % 16);
  )",
                    {64, 16});
  const std::vector<int> out = probe();
  for (int b = 0; b < 48; ++b) EXPECT_EQ(out[b], 2 * (120 + b / 16 * 256) + 16);
  EXPECT_TRUE(probe.fails(1, Code::Deadlock, "and 4 bytes"));
  EXPECT_TRUE(probe.fails(2, Code::Launch, "no cluster_arrive before"));
  EXPECT_TRUE(probe.fails(3, Code::Launch, "repeats cluster_arrive"));
  EXPECT_TRUE(probe.fails(4, Code::OutOfBounds, "block rank 16 in a cluster of 16"));
  EXPECT_TRUE(probe.fails(5, Code::Launch, "yet to land"));
  EXPECT_TRUE(probe.fails(6, Code::Launch, "which has exited"));
}

TEST_F(Emulator, SharesOutRegisters) {
  const Probe probe(R"(
    if (t < 128) shrink_registers<40>();
    else if (mode == 0) grow_registers<232>();
    else if (mode == 1) grow_registers<240>();
    else grow_registers<100>();
    result(t, t);
  )",
                    {384});
  EXPECT_EQ(probe()[383], 383);
  EXPECT_TRUE(probe.fails(1, Code::Deadlock, "for 72 more registers"));
  EXPECT_TRUE(probe.fails(2, Code::Launch, "from 168 registers to 100"));
}

TEST_F(Emulator, LaunchesFromSeveralThreads) {
  const Probe probe(
      "put(s + 4 * t, mode + t); named_sync(0, 64); result(t, get(s + 4 * (t ^ 32)));",
      {64, 1, 200});
  std::vector<int> other;
  std::thread thread([&] { other = probe(1000); });
  EXPECT_EQ(probe(0)[1], 33);
  thread.join();
  EXPECT_EQ(other[1], 1033);
}

}  // namespace
}  // namespace deuteron::cuda
