#include <gtest/gtest.h>

#include <thread>

#include "deuteron/deuteron.h"
#include "runtime/sandbox.h"

namespace deuteron {
namespace {

/// Has the members of dlpack.h's.
struct DLTensor {
  enum DeviceType : int32_t { kCpu = 1 };

  void* data;
  struct {
    DeviceType device_type;
    int32_t device_id;
  } device;
  int32_t ndim;
  struct {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
  } dtype;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

constexpr const char* kRowSums = R"(
def row_sums(x, scale, negate: dl.constexpr, bias):
    out = torch.zeros([x.size(0), 2], dtype=torch.float32, device=x.device)
    for rows in dl.tile(x.size(0)):
        total = F.relu(x[rows, :]).sum(1) * scale
        if negate:
            total = -total
        if bias is not None:
            total = total + bias[rows] * math.sqrt(4)
        out[rows, 1] = total
    return out[:, 1], x
)";

std::vector<float> values_of(const Tensor& vector) {
  std::vector<float> values;
  for (int64_t i = 0; i < vector.sizes.at(0); ++i) {
    values.push_back(static_cast<const float*>(vector.data)[i * vector.strides.at(0)]);
  }
  return values;
}

class PublicApi : public Sandbox {
 protected:
  PublicApi() { set("DEUTERON_INTERPRET", "1"); }

  std::vector<float> memory{9, 1, 2, 3, 4, -5, 6};
  std::vector<int64_t> shape{2, 3};
  Tensor matrix = Tensor::borrow(DLTensor{
      memory.data(), {DLTensor::kCpu, 0}, 2, {2, 32, 1}, shape.data(), nullptr, sizeof(float)});
  Kernel row_sums{kRowSums, "sums.py"};
};

TEST_F(PublicApi, CompilesAndRunsOnTheCpu) {
  set("DEUTERON_INTERPRET", "0");
  std::vector<Tensor> results = row_sums({matrix, 0.5, false, {}});
  ASSERT_EQ(results.size(), 2);
  EXPECT_EQ(values_of(results[0]), (std::vector<float>{3, 5}));
  const auto same = results[1].view<DLTensor>();
  EXPECT_EQ(same.data, &memory[1]);
  EXPECT_EQ(same.ndim, 2);
}

TEST_F(PublicApi, SpecializesForEachKindOfArguments) {
  const Tensor bias{.data = memory.data(), .sizes = {2}};
  EXPECT_EQ(values_of(row_sums({matrix, 2.0, true, {}})[0]), (std::vector<float>{-12, -20}));
  EXPECT_EQ(values_of(row_sums({matrix, 3.0, false, {}})[0]), (std::vector<float>{18, 30}));
  EXPECT_EQ(values_of(row_sums({matrix, 1, false, bias})[0]), (std::vector<float>{24, 12}));
}

TEST_F(PublicApi, ResultsOwnWhatTheCallersAllocatorGave) {
  std::weak_ptr<void> given;
  const auto allocate = [&](size_t bytes) {
    std::shared_ptr<void> block(std::aligned_alloc(16, bytes), &std::free);
    given = block;
    return block;
  };
  std::vector<Tensor> results = row_sums({matrix, 1.0, false, {}}, {.allocate = allocate});
  EXPECT_FALSE(given.expired());
  results.clear();
  EXPECT_TRUE(given.expired());
}

TEST_F(PublicApi, ServesManyThreads) {
  for (const char* interprets : {"1", "0"}) {
    set("DEUTERON_INTERPRET", interprets);
    std::vector<std::jthread> threads;
    threads.reserve(8);
    for (int i = 0; i < 8; ++i) {
      threads.emplace_back([&, i] {
        for (int call = 0; call < 50; ++call) {
          const bool negates = (i + call) % 2 != 0;
          EXPECT_EQ(values_of(row_sums({matrix, i, negates, {}})[0])[0],
                    static_cast<float>(negates ? -6 * i : 6 * i));
        }
      });
    }
  }
}

TEST_F(PublicApi, TakesSettingsAndAConfig) {
  constexpr const char* kBlock =
      "def f(x):\n  for t in dl.tile(x.size(0)):\n    x[t, :] = t.block_size";
  Kernel(kBlock, "f.py", {.static_shapes = false, .block_sizes = {64}})({matrix});
  EXPECT_EQ(memory, (std::vector<float>{9, 64, 64, 64, 64, 64, 64}));
  EXPECT_TRUE(fails_with(Code::Config, "tf32x3",
                         [&] { Kernel(kBlock, "f.py", {.dot_precision = "low"}); }));
}

TEST_F(PublicApi, ExplainsWhatItRefuses) {
  Tensor complex = matrix;
  complex.type_code = 5;
  const CallOptions failing{.allocate = [](size_t) { return nullptr; }};
  EXPECT_TRUE(fails_with(Code::Argument, "sums.py:2", [&] { row_sums({matrix}); }));
  EXPECT_TRUE(fails_with(Code::Argument, "x is not", [&] { row_sums({complex, 1, true, {}}); }));
  EXPECT_TRUE(fails_with(Code::Argument, "failed to give 16 bytes", [&] {
    row_sums({matrix, 1, true, {}}, failing);
  }));
  EXPECT_TRUE(fails_with(Code::Syntax, "one def", [] { Kernel("import torch"); }));
  EXPECT_TRUE(fails_with(Code::Name, "'np' is not defined",
                         [&] { Kernel("def f(x):\n  np.exp(x)")({matrix}); }));
}

}  // namespace
}  // namespace deuteron
