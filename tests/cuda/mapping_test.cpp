#include "cuda/mapping.h"

#include <gtest/gtest.h>

#include <map>

#include "cuda/ops.h"
#include "ir/builder.h"
#include "passes/access_facts.h"

namespace deuteron::cuda {
namespace {

using namespace ir;

/// Copies a `rows` x `columns` corner of a matrix whose rows are `pitch` apart.
Kernel copy_kernel(int64_t rows, int64_t columns, int64_t pitch, int64_t first_column = 0) {
  Kernel kernel;
  Tensor* x = kernel.add_tensor({.name = "x",
                                 .dtype = DType::F16,
                                 .sizes = {kernel.index(rows), kernel.index(pitch)},
                                 .strides = {kernel.index(pitch), kernel.index(1)},
                                 .alignment_bytes = 16});
  make_root(kernel, {{kernel.index(0), kernel.index(1)}});
  Builder builder(kernel, kernel.body().ops);
  const std::vector<Index> indices{{kernel.index(0), 0}, {kernel.index(first_column), 1}};
  const std::vector<Axis*> axes{kernel.add_axis({"m", rows}), kernel.add_axis({"n", columns})};
  builder.store(x, indices, builder.load(x, indices, axes));
  return kernel;
}

int64_t width_of(const Kernel& kernel) {
  return vector_width(accesses_under(kernel.root)[0], Uses(kernel));
}

/// How many (slot, thread, block) hold each element of a matrix.
std::map<std::pair<int64_t, int64_t>, int64_t> holders(const Layout& layout) {
  Digits all = layout.slots;
  all.insert(all.end(), layout.threads.begin(), layout.threads.end());
  all.insert(all.end(), layout.blocks.begin(), layout.blocks.end());
  std::map<std::pair<int64_t, int64_t>, int64_t> counts;
  for (int64_t i = 0; i < size_of(all); ++i)
    ++counts[{coordinate(all, 0, i), coordinate(all, 1, i)}];
  return counts;
}

TEST(Mapping, VectorsAreAsWideAsEveryAlignmentAllows) {
  EXPECT_EQ(width_of(copy_kernel(4, 64, 128)), 8);
  EXPECT_EQ(width_of(copy_kernel(4, 64, 132)), 4);
  EXPECT_EQ(width_of(copy_kernel(4, 62, 128)), 2);
  EXPECT_EQ(width_of(copy_kernel(4, 64, 128, 3)), 1);
}

TEST(Mapping, BlockedLayoutsCoverEachLaneEquallyOften) {
  for (const auto& [rows, columns] : {std::pair{2, 3}, {192, 24}, {3, 5000}, {50, 2}}) {
    for (const auto& [threads, cluster] : {std::pair{32, 1}, {384, 1}, {128, 4}}) {
      const Kernel kernel = copy_kernel(rows, columns, columns);
      const Mapping mapping(kernel, {.threads = threads, .cluster = cluster});
      const Layout layout = mapping.blocked(kernel.axes);
      const auto counts = holders(layout);
      SCOPED_TRACE(to_text(layout));
      EXPECT_EQ(size_of(layout.threads), threads);
      EXPECT_EQ(size_of(layout.blocks), cluster);
      EXPECT_EQ(std::ssize(counts), mapping.lanes(kernel.axes[0]) * mapping.lanes(kernel.axes[1]));
      for (const auto& entry : counts) ASSERT_EQ(entry.second, counts.begin()->second);
    }
  }
}

TEST(Mapping, ALongRowIsPaddedToWholeVectorsOnly) {
  const Kernel kernel = copy_kernel(2, 12672, 12672);
  EXPECT_EQ(Mapping(kernel, {.threads = 256}).lanes(kernel.axes[1]), 13 * 128 * 8);
}

TEST(Mapping, ShortRowsStayWithinAWarp) {
  const Kernel kernel = copy_kernel(8, 1024, 1024);
  const Spread spread = Spread::over(Mapping(kernel, {.threads = 256}).blocked(kernel.axes), 1);
  EXPECT_EQ(spread.lane_count(), 32);
  EXPECT_EQ(spread.warp_count(), 1);
}

TEST(Mapping, AnAccumulatorHasTheOrderOfWgmma) {
  const Kernel kernel = copy_kernel(128, 64, 64);
  const Layout layout = Mapping(kernel, {.threads = 256}).accumulator(kernel.axes);
  EXPECT_EQ(to_text(layout), "<2:1*1 2:0*8 8:1*8 | 4:1*2 8:0*1 8:0*16 | >");
  EXPECT_EQ(Spread::over(layout, 0).warp_count(), 8);
}

}  // namespace
}  // namespace deuteron::cuda
