// The accuracy of the prelude's own functions and conversions.
#include <bit>
#include <cfloat>

#include "cpu/agreement.h"

namespace deuteron::testing {
namespace {

constexpr int64_t kSamples = 40000;

/// Half are any float at all; the rest lie where the functions bend.
double sample(int64_t i) {
  const uint64_t bits = scrambled(i);
  if (i % 2 == 0) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  return (static_cast<double>(bits % 2000001) / 1e6 - 1) * (i % 8 == 1   ? 160
                                                            : i % 8 == 3 ? 5
                                                                         : 1.5);
}

TEST(CpuMath, FunctionsAreWithinFourUlp) {
  const std::pair<const char*, double (*)(double)> functions[] = {
      {"exp", std::exp},   {"exp2", std::exp2},   {"expm1", std::expm1}, {"log", std::log},
      {"log2", std::log2}, {"log1p", std::log1p}, {"tanh", std::tanh},   {"erf", std::erf}};
  std::string outputs;
  std::string body;
  for (const auto& [name, function] : functions) {
    outputs += fmt("tensor {}: f32[{}]\n", name, kSamples);
    body += fmt("%{} = {} %x\nstore {}[%i + t] = %{}\n", name, name, name, name);
  }
  const ir::Kernel kernel = ir::parse_kernel(fmt(R"(kernel k
    axis t block=64
    tensor x: f32[{}]
    {}parallel %i = 0 to {} by t {
      %x = load x[%i + t]
      {}})",
                                                 kSamples, outputs, kSamples, body));
  HostTensors tensors(kernel);
  tensors.fill("x", sample);
  const std::vector<double> xs = tensors.reals("x");
  for (const cpu::Target& target : every_target()) {
    cpu::LoadedKernel(cpu::generate(kernel, target, {})).launch(tensors.arguments);
    for (const auto& [name, function] : functions) {
      const std::vector<double> ys = tensors.reals(name);
      for (size_t i = 0; i < xs.size(); ++i) {
        const double exact = function(xs[i]);
        const auto rounded = static_cast<float>(exact);
        const double ulp =
            std::ldexp(1, std::ilogb(std::max<double>(std::fabs(exact), FLT_MIN)) - 23);
        const bool close = std::isnan(exact)
                               ? std::isnan(ys[i])
                               : ys[i] == rounded || std::fabs(ys[i] - exact) <= 4 * ulp;
        ASSERT_TRUE(close) << fmt("{}({}) is {}, not {}, with {}-byte vectors", name, xs[i], ys[i],
                                  exact, target.vector_bytes());
      }
    }
  }
}

TEST(CpuMath, NarrowFloatsConvertExactly) {
  for (const ir::DType dtype : {ir::DType::F16, ir::DType::BF16}) {
    const auto value = [&](int64_t bits) -> double {
      return ir::narrow_value(dtype, static_cast<uint16_t>(bits));
    };
    expect_agreement(
        fmt(R"(kernel k
      axis t block=64
      tensor narrow: {}[65536]
      tensor wide: f32[65536]
      tensor widened: f32[65536]
      tensor narrowed: {}[65536]
      parallel %i = 0 to 65536 by t {
        %narrow = load narrow[%i + t]
        %wide = load wide[%i + t]
        %widened: f32[t] = cast %narrow
        %narrowed: {}[t] = cast %wide
        store widened[%i + t] = %widened
        store narrowed[%i + t] = %narrowed
      })",
            dtype, dtype, dtype),
        {.relative = 0, .absolute = 0, .targets = every_target(), .prepare = [&](HostTensors& t) {
           t.fill("narrow", value);
           // Ties between neighbours, and values just to either side.
           t.fill("wide", [&](int64_t i) {
             return value(i) + (value(i + 1) - value(i)) * (0.5 + (i % 3 - 1) * 0x1p-12);
           });
         }});
  }
}

}  // namespace
}  // namespace deuteron::testing
