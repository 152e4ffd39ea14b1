#include "ir/layout.h"

#include <gtest/gtest.h>

#include <set>

namespace deuteron::ir {
namespace {

Layout layout(std::string_view text) { return parse_layout(text).value(); }

constexpr std::string_view kAccumulator = "<2:1*1 2:0*8 22:1*8 | 4:1*2 8:0*1 12:0*16 | >";

TEST(Layout, AnAccumulatorHoldsEachElementOnce) {
  const Layout tile = layout(kAccumulator);
  EXPECT_EQ(tile.extent(0), 192);
  EXPECT_EQ(tile.extent(1), 176);
  EXPECT_EQ(tile.run_length(0), 1);
  EXPECT_EQ(tile.run_length(1), 2);
  std::set<int64_t> offsets;
  for (int64_t thread = 0; thread < size_of(tile.threads); ++thread) {
    for (int64_t slot = 0; slot < tile.slot_count(); ++slot) {
      const auto at = [&](int dim) {
        return coordinate(tile.slots, dim, slot) + coordinate(tile.threads, dim, thread);
      };
      offsets.insert(at(0) * 176 + at(1));
    }
  }
  EXPECT_EQ(offsets.size(), 192U * 176);
  EXPECT_EQ(*offsets.rbegin(), 192 * 176 - 1);
}

TEST(Layout, EqualMapsHaveOneCanonicalForm) {
  EXPECT_EQ(layout("<2:0*1 1:1*5 4:0*2 | 2:copies 4:copies | >").canonical(),
            layout("<8:0*1 | 8:copies | >"));
  EXPECT_EQ(layout("<2:0*1 2:0*4 | | >").canonical(), layout("<2:0*1 2:0*4 | | >"));
}

TEST(Layout, SelectsDimensions) {
  const Layout tile = layout(kAccumulator);

  EXPECT_EQ(tile.select({1}), layout("<2:0*1 22:0*8 | 4:0*2 96:copies | >"));
  EXPECT_EQ(tile.select({1, 0}).select({1, 0}), tile);
}

TEST(Layout, Text) {
  EXPECT_EQ(to_text(layout(kAccumulator)), kAccumulator);
  EXPECT_TRUE(layout("<shared 8:0*1 | | >").shared);
  for (const char* text : {"", "<", "8:0*1", "<8>", "<0:0*1>", "<8:0>", "<8:0*1x>", "<| | | >"}) {
    EXPECT_EQ(parse_layout(text), std::nullopt) << text;
  }
}

}  // namespace
}  // namespace deuteron::ir
