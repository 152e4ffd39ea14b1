// The time that the parser, the printer and the passes take must grow with a kernel's length, and
// no faster.
#include <algorithm>
#include <ctime>

#include "ir/printer.h"
#include "passes/bind_block_sizes.h"
#include "passes/harness.h"
#include "passes/optimize.h"
#include "passes/tile_slice.h"

namespace deuteron::testing {
namespace {

constexpr int kShort = 20;
constexpr int kGrowth = 20;
constexpr int kSlack = 3;  // For caches and logarithms. Quadratic work would need `kGrowth`.

/// One step of an unrolled loop. It makes %y$ from %y^, where $ is its number and ^ that of the
/// step before; `a$` is an axis of its own.
struct Shape {
  const char* name;
  const char* step;
};

const Shape kShapes[] = {
    {"Arithmetic", R"(
  %k$ = add %k^, $
  %j$ = mod %k$, 7
  %v$ = load x[%i + m, %j$]
  %h$: f16 = cast %v$
  %w$: f32 = cast %h$
  %y$ = fma %y^, 1.0, %w$)"},
    {"Softmaxes", R"(
  %s$ = load x[%i + m, $ + n]
  %own$ = reduce %s$ combiner=max dim=1
  %top$ = max %own$, %y^
  %tops$: f32[m, n] = broadcast %top$
  %d$ = sub %s$, %tops$
  %p$ = exp %d$
  %sum$ = reduce %p$ combiner=add dim=1
  %y$ = add %y^, %sum$)"},
    {"Stores", R"(
  %s$ = load x[%i + m, $ + n]
  %r$ = add %r^, %s$
  store out[%i + m, $, n] = %r$
  %y$ = atomic sums[%i + m] = %y^ order=relaxed update=add)"},
    {"LoopsAndBranches", R"(
  %z$ = for %l$ = 0 to 3 by a$ carry %c$ = %y^ {
    %v$ = load x[%i + m, %l$ + a$]
    %sum$ = reduce %v$ combiner=add dim=1
    %next$ = add %c$, %sum$
    yield %next$
  }
  %y$ = if %flag {
    yield %z$
  } else {
    yield %y^
  })"},
    {"Extracts", R"(
  %e$ = extract %r0[m, $]
  %f$ = extract %y^[1 + -1*m]
  %y$ = add %f$, %e$)"},
    {"FoldsThatEnableEachOther", R"(
  %u$ = add %k^, %i
  %v$ = add %k^, %i
  %d$ = sub %u$, %v$
  %k$ = add %d$, $
  %f$: f32 = cast %k$
  %y$ = add %y^, %f$)"},
};

std::string unrolled(std::string_view step, int count) {
  std::string axes;
  std::string steps;
  for (int i = 1; i <= count; ++i) {
    axes += fmt("axis a{} block=4\n", i);
    for (const char c : step)
      steps += c == '$' ? to_text(i) : c == '^' ? to_text(i - 1) : std::string(1, c);
  }
  return fmt(R"(kernel unrolled
axis m block=2
axis n block=4096
{}scalar %flag: bool
scalar %k0: i32
tensor x: f32[4, 8192]
tensor out: f32[4, 4096, 4096]
tensor sums: f32[4]
parallel %i = 0 to 4 by m {
  %y0 = load sums[%i + m]
  %r0 = load x[%i + m, n]{}
  store sums[%i + m] = %y{}
})",
             axes, steps, count);
}

/// Processor time, which other processes do not add to; the least of some runs.
double seconds_to_compile(const std::string& text, int runs) {
  double least = 1e9;
  for (int run = 0; run < runs; ++run) {
    const std::clock_t start = std::clock();
    ir::Kernel kernel = ir::parse_kernel(text);
    optimize(kernel);
    ir::Axis* tile = tile_slice(kernel, axis_named(kernel, "n"));
    EXPECT_NE(tile, nullptr);
    if (tile != nullptr) tile->block = 1;
    bind_block_sizes(kernel);
    EXPECT_FALSE(ir::print(kernel).empty());
    least = std::min(least, static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  }
  return least;
}

class CompileTime : public ::testing::TestWithParam<Shape> {};

TEST_P(CompileTime, GrowsLinearly) {
  const double brief = seconds_to_compile(unrolled(GetParam().step, kShort), 3);
  const double allowed = brief * kGrowth * kSlack;
  const std::string text = unrolled(GetParam().step, kShort * kGrowth);
  double taken = seconds_to_compile(text, 1);
  if (taken > allowed) taken = seconds_to_compile(text, 2);
  RecordProperty("growth", fmt("{}", taken / brief));
  EXPECT_LE(taken, allowed);
}

INSTANTIATE_TEST_SUITE_P(Unrolled, CompileTime, ::testing::ValuesIn(kShapes),
                         [](const auto& shape) { return shape.param.name; });

}  // namespace
}  // namespace deuteron::testing
