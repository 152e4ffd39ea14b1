// The C++ interface has no Python, so whatever runs here is native to the plan.
#include <gtest/gtest.h>

#include <vector>

#include "deuteron/deuteron.h"
#include "runtime/sandbox.h"

namespace deuteron {
namespace {

constexpr const char* kSource = R"(
def summarise(x):
    squares = torch.empty_like(x)
    for t in dl.tile(x.size(0)):
        squares[t, :] = x[t, :] * x[t, :]
    columns = squares.sum(0) - x.T.contiguous().to(torch.float16).mean(1)
    if x.max().item() > 5:
        columns = columns + torch.arange(int(x.amin()) + 2)
    return torch.cat([columns, columns.cumsum(0)[-1:]])
)";

class NativeHostCode : public Sandbox {};

TEST_F(NativeHostCode, NeedsNoPython) {
  set("DEUTERON_INTERPRET", "1");
  const Kernel summarise(kSource, "summarise.py");
  const auto run = [&](std::vector<float> memory) {
    const Tensor x{memory.data(), 1, 0, 2, 32, 1, {2, 3}};
    const Tensor result = summarise({x}).at(0);
    const auto* first = static_cast<const float*>(result.data);
    return std::vector<float>(first, first + result.sizes.at(0));
  };
  EXPECT_EQ(run({1, 2, 3, 3, 4, 7}), (std::vector<float>{8, 18, 55, 81}));
  EXPECT_EQ(run({1, 2, 3, 3, 4, 5}), (std::vector<float>{8, 17, 30, 55}));
}

}  // namespace
}  // namespace deuteron
