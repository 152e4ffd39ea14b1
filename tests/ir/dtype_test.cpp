// Element types, and the pointwise ops on them.
#include "ir/dtype.h"

#include <gtest/gtest.h>

#include <cmath>

#include "ir/evaluate.h"

namespace deuteron::ir {
namespace {

using enum DType;
using enum OpKind;

TEST(DType, NarrowFloatsSurviveTheirBits) {
  for (const DType dtype : {F16, BF16}) {
    for (int bits = 0; bits <= 0xFFFF; ++bits) {
      const float value = narrow_value(dtype, bits);
      if (!std::isnan(value)) {
        ASSERT_EQ(narrow_bits(dtype, value), bits);
      }
    }
    EXPECT_TRUE(std::isnan(round_to(dtype, NAN)));
  }
  EXPECT_EQ(narrow_bits(F16, 1.0), 0x3C00);
  EXPECT_EQ(narrow_bits(BF16, -2.0), 0xC000);
}

TEST(DType, RoundsToNearestEven) {
  EXPECT_EQ(round_to(F16, 2049), 2048);
  EXPECT_EQ(round_to(F16, 2051), 2052);
  EXPECT_EQ(round_to(F16, 65519), 65504);
  EXPECT_EQ(round_to(F16, 65520), HUGE_VAL);
  EXPECT_EQ(round_to(F16, 1e300), HUGE_VAL);
  EXPECT_EQ(round_to(F16, 0x1p-25), 0);
  EXPECT_EQ(round_to(F16, 0x1.8p-24), 0x1p-23);
  EXPECT_EQ(round_to(BF16, 257), 256);
  EXPECT_EQ(round_to(BF16, 257.0000001), 258);
}

TEST(DType, EightBitFloatsSurviveTheirBits) {
  for (const DType dtype : {E4M3, E5M2}) {
    int finite_count = 0;
    for (int bits = 0; bits <= 0xFF; ++bits) {
      const float value = narrow_value(dtype, bits);
      if (!std::isfinite(value)) continue;
      ++finite_count;
      ASSERT_EQ(narrow_bits(dtype, value), bits);
    }
    EXPECT_EQ(finite_count, dtype == E4M3 ? 254 : 248);
    EXPECT_TRUE(std::isnan(round_to(dtype, NAN)));
  }
  EXPECT_EQ(narrow_value(E4M3, 0x01), 0x1p-9);
  EXPECT_EQ(narrow_value(E5M2, 0x01), 0x1p-16);
  EXPECT_EQ(narrow_value(E5M2, 0xFC), -HUGE_VAL);
}

TEST(DType, EightBitFloatsRoundToEvenAndSaturate) {
  EXPECT_EQ(round_to(E4M3, 17), 16);
  EXPECT_EQ(round_to(E4M3, 19), 20);
  EXPECT_EQ(round_to(E4M3, 0x1p-10), 0);
  EXPECT_EQ(round_to(E4M3, 0x1.8p-9), 0x1p-8);
  EXPECT_EQ(round_to(E4M3, 480), 448);
  EXPECT_EQ(round_to(E5M2, 9), 8);
  EXPECT_EQ(round_to(E5M2, 11), 12);
  EXPECT_EQ(round_to(E5M2, -HUGE_VAL), -57344);
}

TEST(DType, IntegersWrap) {
  EXPECT_EQ(wrap_to(I8, 200), -56);
  EXPECT_EQ(wrap_to(U16, -1), 65535);
  EXPECT_EQ(wrap_to(U64, -1), -1);
  EXPECT_EQ(wrap_to(Bool, 256), 1);
}

TEST(DType, Names) {
  EXPECT_EQ(parse_dtype(to_text(BF16)), BF16);
  EXPECT_EQ(parse_dtype("f8"), std::nullopt);
  EXPECT_EQ(parse_op_kind(to_text(FloorDiv)), FloorDiv);
}

int64_t whole(OpKind kind, DType dtype, int64_t a, int64_t b = 0) {
  return std::get<int64_t>(evaluate(kind, dtype, a, b));
}

double real(OpKind kind, DType dtype, double a, double b = 0) {
  return std::get<double>(evaluate(kind, dtype, a, b));
}

TEST(Evaluate, DivisionRoundsDown) {
  EXPECT_EQ(whole(FloorDiv, I32, -7, 2), -4);
  EXPECT_EQ(whole(Mod, I32, -7, 2), 1);
  EXPECT_EQ(whole(Mod, I32, 7, -2), -1);
  EXPECT_EQ(whole(FloorDiv, I32, 7, 0), 0);
  EXPECT_EQ(whole(FloorDiv, I64, INT64_MIN, -1), INT64_MIN);
  EXPECT_EQ(whole(FloorDiv, U64, -1, 2), INT64_MAX);
  EXPECT_EQ(real(FloorDiv, F64, 1, 0.1), 9);
  EXPECT_EQ(real(Mod, F32, -1.5, 2), 0.5);
}

TEST(Evaluate, BitsAndOrder) {
  EXPECT_EQ(whole(Shl, I8, 1, 7), -128);
  EXPECT_EQ(whole(Shl, I32, 1, 32), 0);
  EXPECT_EQ(whole(Shr, I32, -8, -1), -1);
  EXPECT_EQ(whole(Shr, U64, -1, 63), 1);
  EXPECT_EQ(whole(Not, Bool, 1), 0);
  EXPECT_EQ(whole(Not, U8, 1), 254);
  EXPECT_EQ(whole(Lt, U64, 1, -1), 1);
}

TEST(Evaluate, Floats) {
  EXPECT_TRUE(std::isnan(real(Max, F32, NAN, 1)));
  EXPECT_TRUE(std::isnan(real(Min, F32, 1, NAN)));
  EXPECT_EQ(real(Round, F32, 2.5), 2);
  EXPECT_EQ(real(Div, F32, 1, 3), 1.0F / 3);
  EXPECT_EQ(real(Div, F64, 1, 3), 1.0 / 3);
}

TEST(Evaluate, Casts) {
  EXPECT_EQ(convert(-2.9, F32, I32), Number{int64_t{-2}});
  EXPECT_EQ(convert(0.5, F32, Bool), Number{int64_t{1}});
  EXPECT_EQ(convert(int64_t{-1}, U64, F64), Number{0x1p64});
  const int64_t just_above_a_tie = (int64_t{1} << 60) + (int64_t{1} << 36) + 1;
  EXPECT_EQ(convert(just_above_a_tie, I64, F32), Number{0x1p60 + 0x1p37});
}

}  // namespace
}  // namespace deuteron::ir
