// The oracle's elements, scans, sorts and atomics, against results worked out by hand.
#include <gtest/gtest.h>

#include <cmath>

#include "interpreter/host_tensors.h"
#include "interpreter/interpreter.h"
#include "interpreter/lanes.h"
#include "ir/parser.h"

namespace deuteron {
namespace {

using ir::DType;
using Reals = std::vector<double>;

/// Runs `body` on tiles of four lanes of six numbers, `%x`. Gives `%y`.
Reals run_on_tiles(std::string_view body, const Reals& x) {
  const ir::Kernel kernel = ir::parse_kernel(fmt(R"(kernel k
    axis t block=4
    tensor x: f32[6]
    tensor cell: f32[1]
    tensor out: f32[6]
    parallel %i = 0 to 6 by t {
      %x = load x[%i + t]
      {}
      store out[%i + t] = %y
    })",
                                                 body));
  testing::HostTensors tensors(kernel);
  tensors.set("x", x);
  interpret(kernel, tensors.arguments);
  return tensors.reals("out");
}

TEST(InterpreterLanes, EveryBitPatternSurvivesAsANumber) {
  for (const DType dtype : {DType::E4M3, DType::E5M2, DType::F4x2, DType::F16, DType::BF16}) {
    for (uint64_t bits = 0; bits >> 8 * ir::size_bytes(dtype) == 0; ++bits) {
      ASSERT_EQ(interpreter::to_bits(dtype, interpreter::from_bits(dtype, bits)), bits);
    }
  }
  for (const uint64_t bits : {0x7F800001U, 0xFFC12345U, 0xFF800000U, 0x80000001U}) {
    EXPECT_EQ(interpreter::to_bits(DType::F32, interpreter::from_bits(DType::F32, bits)), bits);
  }
}

TEST(InterpreterLanes, AReverseScanStartsAtTheLastValidLane) {
  EXPECT_EQ(run_on_tiles(R"(%z = add %x, 10.0
      %y = scan %z dim=0 reverse=1 (%a: f32, %b: f32) {
        %c = add %a, %b
        yield %c
      })",
                         {1, 2, 3, 4, 5, 6}),
            (Reals{50, 39, 27, 14, 31, 16}));
}

TEST(InterpreterLanes, ADescendingSortKeepsTiesInOrderAndPutsNanFirst) {
  EXPECT_EQ(run_on_tiles("%keys, %order = sort %x dim=0 descending=1\n%y: f32 = cast %order",
                         {2, NAN, 2, 7, -5, -1}),
            (Reals{1, 3, 0, 2, 1, 0}));
}

TEST(InterpreterLanes, LanesThatNameOneElementAllCount) {
  EXPECT_EQ(run_on_tiles("%y = atomic cell[0] = %x order=relaxed update=add", {1, 2, 3, 4, 5, 6}),
            (Reals{0, 1, 3, 6, 10, 15}));
}

}  // namespace
}  // namespace deuteron
