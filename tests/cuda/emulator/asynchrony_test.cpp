// TMA and wgmma: a pipelined product in every operand form, and each way to get its waits wrong.
#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "cuda/emulator/emulator.h"
#include "runtime/sandbox.h"

namespace deuteron::cuda {
namespace {

using ir::DType;

// Each block computes 64 rows and COLUMNS columns. Warps 0 to 3 multiply, and warp 4 fills a ring
// of two slots. `mistake` leaves something out.
constexpr std::string_view kProduct = R"(
constexpr u32 PANEL = 8192, SLOT = 3 * PANEL;

DEVICE u64 describe(u32 address) {
  return (address & 0x3FFFF) >> 4 | u64{PANEL >> 4} << 16 | u64{1024 >> 4} << 32 | u64{1} << 62;
}
DEVICE u32 element(u32 panel, u32 row, u32 column) {
  return panel + 128 * row + 16 * (column / 8 ^ row % 8) + 2 * (column % 8);
}

extern "C" __global__ void __launch_bounds__(160, 1)
product(u16*, u16*, u16*, i32 steps, i32 mistake, const __grid_constant__ TensorMap a,
        const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap c) {
  const u32 ring = shared_base(), staging = ring + 2 * SLOT, full = staging + PANEL, empty = full + 16;
  const i32 t = thread_index(), lane = t % 32, m = 64 * block_index();
  if (t < 2) barrier_init(full + 8 * t, 1), barrier_init(empty + 8 * t, 1);
  named_sync(0, 160);

  for (i32 step = 0; t == 128 && step < steps; ++step) {
    const u32 slot = ring + step % 2 * SLOT, barrier = full + step % 2 * 8;
    const i32 k = 64 * step;
    barrier_wait(empty + step % 2 * 8, ~step >> 1 & 1);
    barrier_expect(barrier, mistake == 1 ? SLOT - PANEL : SLOT);
    tma_load(slot, a, barrier, {TRANSPOSE_A ? m : k, TRANSPOSE_A ? k : m});
    for (i32 p = 0; p < 2; ++p) {
      const i32 at[] = {TRANSPOSE_B ? 64 * p : k, TRANSPOSE_B ? k : 64 * p};
      tma_load(slot + (1 + p) * PANEL, b, barrier, at);
    }
  }

  if (t < 128) {
    const auto release = [&](i32 step) { if (t == 0) barrier_arrive(empty + step % 2 * 8); };
    f32 d[64] = {};
    u32 fragments[2][16];
    for (i32 step = 0; step < steps; ++step) {
      const u32 slot = ring + step % 2 * SLOT;
      u32* words = fragments[mistake == 2 ? 0 : step % 2];
      if (mistake != 3) barrier_wait(full + step % 2 * 8, step >> 1 & 1);
      for (i32 i = 0; A_IN_REGISTERS && i < 16; ++i) {
        shared_load<1>(words + i, element(slot, t / 32 * 16 + lane / 4 + i % 2 * 8, i / 2 * 8 + lane % 4 * 2));
        if (mistake != 13) fence_async_proxy();
      }
      if (mistake != 4) wgmma_fence();
      for (i32 i = 0; i < 4; ++i) {
        const u64 right = describe(slot + PANEL + i * (TRANSPOSE_B ? 2048 : 32));
        const u64 left = describe(slot + i * (TRANSPOSE_A ? 2048 : 32));
        if (A_IN_REGISTERS) wgmma_registers<TYPE, COLUMNS, TRANSPOSE_B>(d, words + 4 * i, right, step + i);
        else wgmma_shared<TYPE, COLUMNS, TRANSPOSE_A, TRANSPOSE_B>(d, left, right, step + i);
      }
      wgmma_commit();
      if (mistake == 5) d[3] *= 2;
      if (mistake == 6) release(step);
      wgmma_wait<1>();
      if (mistake != 6 && step > 0) release(step - 1);
    }
    if (mistake != 7 && mistake != 8) wgmma_wait<0>();
    for (i32 p = 0; p < 2; ++p) {
      if (mistake != 9) tma_store_wait<0>();
      named_sync(1, 128);
      for (i32 i = 0; i < 4; ++i) {
        u32 words[4];
        for (i32 j = 0; j < 4; ++j) {
          const f32* pair = d + 32 * p + 8 * i + 2 * j;
          words[j] = (TYPE == Operands::f16 ? pack_f16 : pack_bf16)(pair[0], pair[1]);
        }
        store_matrices(element(staging, t / 32 * 16 + lane % 16, 16 * i + lane / 16 * 8), words);
      }
      if (mistake != 10) fence_async_proxy();
      if (mistake != 11) named_sync(1, 128);
      if (t == 0) tma_store(c, staging, {64 * p, m}), tma_store_commit();
    }
    if (mistake == 7) wgmma_wait<0>();
    if (mistake != 12) tma_store_wait<0>();
  }
  named_sync(0, 160);
}
)";

struct Form {
  DType dtype = DType::BF16;
  int columns = 128;
  bool transpose_a = false;
  bool transpose_b = false;
  bool a_in_registers = false;
};

/// Small integers, so that sums are exact in any order. Rows are padded, to show stray writes.
struct Matrix {
  Matrix(DType dtype, int rows, int columns, bool transposed)
      : dtype(dtype),
        transposed(transposed),
        inner(transposed ? rows : columns),
        outer(transposed ? columns : rows),
        stride(inner / 8 * 8 + 16),
        bits(static_cast<size_t>(outer) * stride) {
    std::mt19937 random(rows * 1000 + columns);
    for (uint16_t& element : bits)
      element = ir::narrow_bits(dtype, static_cast<int>(random() % 5) - 2);
  }

  uint16_t& at(int row, int column) {
    return bits[transposed ? column * stride + row : row * stride + column];
  }
  float value(int row, int column) { return ir::narrow_value(dtype, at(row, column)); }
  TensorShape shape(const char* name) const {
    return {name, dtype, {{inner}, {outer}}, {{1}, {stride}}};
  }
  TensorMapSpec map(int tensor) const {
    return {tensor, dtype, {{inner}, {outer}}, {{1}, {stride}}, {64, 64}};
  }

  DType dtype;
  bool transposed;
  int inner;
  int outer;
  int stride;
  std::vector<uint16_t> bits;
};

class Product {
 public:
  static constexpr int kM = 360;
  static constexpr int kK = 300;

  explicit Product(const Form& form)
      : a_(form.dtype, kM, kK, form.transpose_a),
        b_(form.dtype, kK, form.columns - 3, !form.transpose_b),
        c_(form.dtype, kM, form.columns - 3, false),
        kernel_(program(form), {a_.shape("a"), b_.shape("b"), c_.shape("c")}) {}

  std::vector<uint16_t> run(int64_t mistake = 0) {
    std::vector<uint16_t> out = c_.bits;
    kernel_.launch(
        {{a_.bits.data(), b_.bits.data(), out.data()}, {int64_t{(kK + 63) / 64}, mistake}});
    return out;
  }

  std::vector<uint16_t> expected() {
    std::vector<float> b;
    for (int i = 0; i < kK * c_.inner; ++i) b.push_back(b_.value(i / c_.inner, i % c_.inner));
    Matrix c = c_;
    for (int i = 0; i < kM; ++i) {
      std::vector<float> sums(c.inner);
      for (int k = 0; k < kK; ++k) {
        const float factor = a_.value(i, k), *row = &b[static_cast<size_t>(k) * c.inner];
        for (float& sum : sums) sum += factor * *row++;
      }
      for (int j = 0; j < c.inner; ++j) c.at(i, j) = ir::narrow_bits(c.dtype, sums[j]);
    }
    return c.bits;
  }

  testing::AssertionResult fails(int64_t mistake, const std::string& fragment) {
    return fails_with(Code::Launch, fragment, [&] { run(mistake); });
  }

 private:
  Program program(const Form& form) const {
    return {.entry = "product",
            .source = fmt("constexpr Operands TYPE = Operands::{};\n"
                          "constexpr int COLUMNS = {}, TRANSPOSE_A = {}, TRANSPOSE_B = {}, "
                          "A_IN_REGISTERS = {};{}",
                          form.dtype, form.columns, form.transpose_a, form.transpose_b,
                          form.a_in_registers, kProduct),
            .scalar_dtypes = {DType::I32, DType::I32},
            .tensor_maps = {a_.map(0), b_.map(1), c_.map(2)},
            .grid = {{{0}, {kM}, 64}},

            .threads = 160,
            .smem_bytes = 7 * 8192 + 32};
  }

  Matrix a_;
  Matrix b_;
  Matrix c_;
  EmulatedKernel kernel_;
};

using EmulatedAsynchrony = Sandbox;

TEST_F(EmulatedAsynchrony, MultipliesInEveryForm) {
  const Form forms[] = {{},
                        {.dtype = DType::F16, .transpose_b = true},
                        {.columns = 88, .transpose_a = true},
                        {.columns = 72, .transpose_a = true, .transpose_b = true},
                        {.columns = 8, .a_in_registers = true},
                        {.dtype = DType::F16, .transpose_b = true, .a_in_registers = true}};
  for (const Form& form : forms) {
    Product product(form);
    EXPECT_TRUE(product.run() == product.expected()) << "form " << &form - forms;
  }
}

TEST_F(EmulatedAsynchrony, FindsEachMissingWait) {
  Product product({});
  EXPECT_TRUE(product.fails(1, "yet to land"));
  EXPECT_TRUE(product.fails(3, "in a race with"));
  EXPECT_TRUE(product.fails(4, "no wgmma_fence"));
  EXPECT_TRUE(product.fails(5, "changed the accumulator"));
  EXPECT_TRUE(product.fails(6, "in a race with a read by a wgmma"));
  EXPECT_TRUE(std::isnan(ir::narrow_value(DType::BF16, product.run(7)[0])));
  EXPECT_TRUE(product.fails(8, "exits with a wgmma"));
  EXPECT_TRUE(product.fails(9, "in a race with a read by a TMA store"));
  EXPECT_TRUE(product.fails(10, "no fence_async_proxy"));
  EXPECT_TRUE(product.fails(11, "in a race with"));
  EXPECT_TRUE(product.fails(12, "exits with a TMA store"));
  EXPECT_TRUE(Product({.a_in_registers = true}).fails(2, "changed a register operand"));
  EXPECT_TRUE(Product({.a_in_registers = true}).fails(13, "read with no fence_async_proxy"));
}

/// Loads a box of 32 x 2 x 4 words from a tensor of 40 x 3 x 3, and copies out its raw image.
class BoxCopy {
 public:
  BoxCopy()
      : kernel_(program(),
                {{"x", DType::I32, {{400}}, {{1}}}, {"out", DType::I32, {{256}}, {{1}}}}) {}

  std::vector<int> run(std::array<int64_t, 3> at, int64_t stride = 40, int skip = 0,
                       int64_t target = 0) const {
    std::vector<int> x(400), out(256);
    for (int i = 0; i < 400; ++i) x[i] = i + 1;
    kernel_.launch({{&x[skip], out.data()}, {at[0], at[1], at[2], stride, target}});
    return out;
  }

 private:
  static Program program() {
    return {.entry = "copy",
            .source = R"(
              extern "C" __global__ void __launch_bounds__(32, 1)
              copy(i32*, i32* out, i32 x, i32 y, i32 z, i32, u32 target, const __grid_constant__ TensorMap map) {
                const u32 s = shared_base(), barrier = s + 2048;
                if (thread_index() == 0) barrier_init(barrier, 1), barrier_expect(barrier, 1024);
                if (thread_index() == 0) tma_load(s + target, map, barrier, {x, y, z});
                if (target == 1024) return;
                sync_warp();
                barrier_wait(barrier, 0);
                for (i32 i = thread_index(), word; i < 256; i += 32) {
                  shared_load<1>(&word, s + target + 4 * i);
                  global_store<1>(out + i, &word);
                }
              })",
            .scalar_dtypes = std::vector(5, DType::I32),
            .tensor_maps = {{0, DType::I32, {{40}, {3}, {3}}, {{1}, {0, 3}, {120}}, {32, 2, 4}}},
            .threads = 32,
            .smem_bytes = 2056};
  }

  EmulatedKernel kernel_;
};

TEST_F(EmulatedAsynchrony, SwizzlesByAddressAndFillsWithZeros) {
  const BoxCopy copy;
  for (const std::array<int64_t, 3> at :
       {std::array<int64_t, 3>{0, 0, 0}, {20, 2, -1}, {-8, -1, 1}}) {
    for (const int first_row : {0, 3}) {
      const std::vector<int> image = copy.run(at, 40, 0, int64_t{128} * first_row);
      for (int i = 0; i < 256; ++i) {
        const int row = i / 32, column = i % 32 ^ (first_row + row) % 8 * 4;
        const int64_t x = at[0] + column, y = at[1] + row % 2, z = at[2] + row / 2;
        const bool inside = std::min({x, y, z}) >= 0 && x < 40 && y < 3 && z < 3;
        ASSERT_EQ(image[i], inside ? 1 + x + 40 * y + 120 * z : 0) << i;
      }
    }
  }
}

TEST_F(EmulatedAsynchrony, RefusesBadCopies) {
  const BoxCopy copy;
  EXPECT_TRUE(fails_with(Code::Launch, "a stride must be", [&] { copy.run({}, 41); }));
  EXPECT_TRUE(fails_with(Code::Launch, "a stride must be", [&] { copy.run({}, -40); }));
  EXPECT_TRUE(fails_with(Code::Launch, "the address must be", [&] { copy.run({}, 40, 1); }));
  EXPECT_TRUE(fails_with(Code::Launch, "from a column", [&] { copy.run({1, 0, 0}); }));
  EXPECT_TRUE(fails_with(Code::Launch, "multiple of 128", [&] { copy.run({}, 40, 0, 64); }));
  EXPECT_TRUE(fails_with(Code::Launch, "is the last to exit", [&] { copy.run({}, 40, 0, 1024); }));
  EXPECT_TRUE(fails_with(Code::OutOfBounds, "which has 2056", [&] { copy.run({}, 40, 0, 1152); }));
  EXPECT_TRUE(
      fails_with(Code::OutOfBounds, "reads by TMA", [&] { copy.run({}, int64_t{1} << 28); }));
}

}  // namespace
}  // namespace deuteron::cuda
