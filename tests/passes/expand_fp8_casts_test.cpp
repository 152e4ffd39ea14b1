#include "passes/expand_fp8_casts.h"

#include <cmath>
#include <limits>
#include <utility>

#include "interpreter/interpreter.h"
#include "ir/evaluate.h"
#include "ir/rewrite.h"
#include "ir/verifier.h"
#include "passes/harness.h"
#include "passes/simplify.h"

namespace deuteron::testing {
namespace {

using enum ir::DType;

/// The inputs, converted to `from` from the tensor's dtype `held`, and cast to `to` by expanded
/// code.
template <typename Out, typename In>
std::vector<Out> cast_all(std::vector<In> inputs, ir::DType held, ir::DType from, ir::DType to) {
  ir::Kernel kernel =
      ir::parse_kernel(fmt(R"(kernel casts
axis n block={}
tensor in: {}[{}]
tensor out: {}[{}]
parallel %i = 0 to 1 by 1 {
  %held = load in[n]
  %x: {} = cast %held
  %y: {} = cast %x
  store out[n] = %y
})",
                           inputs.size(), held, inputs.size(), to, inputs.size(), from, to));
  simplify(kernel);
  expand_fp8_casts(kernel);
  simplify(kernel);
  ir::verify(kernel);
  for (const ir::Op* cast : ir::ops_of_kind(kernel.root, ir::OpKind::Cast)) {
    EXPECT_FALSE(is_fp8(cast->operands[0]->dtype()) || is_fp8(cast->result()->dtype()));
  }
  std::vector<Out> outputs(inputs.size());
  interpret(kernel, {{inputs.data(), outputs.data()}, {}});
  return outputs;
}

std::vector<uint8_t> all_codes() {
  std::vector<uint8_t> codes(256);
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<uint8_t>(i);
  return codes;
}

/// Every value of `dtype`, every tie, their neighbours in `T`, and the extremes of `T`.
template <typename T>
std::vector<T> hard_inputs(ir::DType dtype) {
  using Limits = std::numeric_limits<T>;
  std::vector<T> inputs;
  const auto add_around = [&](T x) {
    for (const T near : {x, std::nextafter(x, T{0}), std::nextafter(x, Limits::infinity())}) {
      inputs.insert(inputs.end(), {near, -near});
    }
  };
  for (uint16_t code = 0; code < 0x80; ++code) {
    const T value = ir::narrow_value(dtype, code);
    add_around(value);
    if (code < 0x7F) add_around((value + ir::narrow_value(dtype, code + 1)) / 2);
  }
  for (const T x : {T{464}, T{480}, T{61440}, T{65536}, Limits::min(), Limits::max()})
    add_around(x);
  return inputs;
}

TEST(ExpandFp8Casts, WidensEveryCode) {
  for (const ir::DType dtype : {E4M3, E5M2}) {
    const auto values = cast_all<float>(all_codes(), dtype, dtype, F32);
    for (const uint8_t code : all_codes()) {
      const float wanted = ir::narrow_value(dtype, code);
      EXPECT_TRUE(std::isnan(wanted) ? std::isnan(values[code])
                                     : values[code] == wanted &&
                                           std::signbit(values[code]) == std::signbit(wanted))
          << to_text(dtype) << " " << int{code} << " gave " << values[code];
    }
  }
}

template <typename T>
void expect_narrowing(ir::DType wide) {
  for (const ir::DType dtype : {E4M3, E5M2}) {
    const std::vector<T> inputs = hard_inputs<T>(dtype);
    const auto codes = cast_all<uint8_t>(inputs, wide, wide, dtype);
    for (size_t i = 0; i < inputs.size(); ++i) {
      ASSERT_EQ(codes[i], ir::narrow_bits(dtype, inputs[i])) << to_text(dtype) << " " << inputs[i];
    }
  }
}

TEST(ExpandFp8Casts, NarrowsTiesAndExtremesWithOneRounding) {
  expect_narrowing<float>(F32);
  expect_narrowing<double>(F64);
}

TEST(ExpandFp8Casts, NarrowsIntegersAndOtherNarrowFloats) {
  for (const auto& [held, from] :
       {std::pair{I8, I8}, {U8, BF16}, {E4M3, F16}, {E5M2, F32}, {E5M2, E5M2}}) {
    for (const ir::DType to : {E4M3, E5M2}) {
      if (from == to || held == to) continue;
      const auto codes = cast_all<uint8_t>(all_codes(), held, from, to);
      for (const uint8_t code : all_codes()) {
        const ir::Number x = ir::convert(ir::reinterpret(int64_t{code}, U8, held), held, from);
        ASSERT_EQ(codes[code], ir::narrow_bits(to, std::get<double>(ir::convert(x, from, to))));
      }
    }
  }
}

TEST(ExpandFp8Casts, ARoundTripSaturatesInfinity) {
  EXPECT_EQ(cast_all<uint8_t>(std::vector<uint8_t>{0x7C, 0xFC, 0x3C}, E5M2, F32, E5M2),
            (std::vector<uint8_t>{0x7B, 0xFB, 0x3C}));
}

}  // namespace
}  // namespace deuteron::testing
