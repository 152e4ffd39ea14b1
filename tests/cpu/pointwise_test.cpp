// Every pointwise op and cast, on every dtype and instruction set, at the values that go wrong.
#include <cfloat>

#include "cpu/agreement.h"

namespace deuteron::testing {
namespace {

using ir::DType;
using ir::OpKind;

constexpr int64_t kSpecials = 23;
constexpr int64_t kLength = kSpecials * kSpecials;  // Every pair, and a partial last vector.

ir::Number special(DType dtype, int64_t i) {
  // clang-format off
  constexpr double kReals[kSpecials] = {
      0.0, -0.0, 1, -1, 0.5, -1.5, 2.5, 3, -7, 0.1, -0.3, 1e-5, 1e-40, 6e-8, 20.25, 88.5, -100,
      65519, 65520, FLT_MAX, HUGE_VAL, -HUGE_VAL, NAN};
  constexpr int64_t kWholes[kSpecials] = {
      0, 1, -1, 2, -2, 3, 7, -7, 8, 15, 16, 31, 32, 63, 64, 127, -128, 32767, -32768, INT32_MAX,
      INT32_MIN, INT64_MAX, INT64_MIN};
  // clang-format on
  if (dtype == DType::Bool) return i % 2;
  return ir::is_float(dtype) ? ir::Number{kReals[i]} : ir::Number{kWholes[i]};
}

bool applies(OpKind kind, DType dtype) {
  if (kind == OpKind::StraightThrough) return false;  // No back end sees it.
  if (ir::is_narrow_float(dtype)) return kind == OpKind::Select;
  const bool bitwise = kind == OpKind::Not || (kind >= OpKind::And && kind <= OpKind::Shr);
  const bool real = (kind >= OpKind::Exp && kind <= OpKind::Trunc) || kind == OpKind::Div ||
                    ir::is_library_function(kind) || kind == OpKind::Fma;
  return ir::is_float(dtype) ? !bitwise : !real;
}

std::vector<DType> every_dtype() {
  std::vector<DType> dtypes;
  for (int i = 0; i <= static_cast<int>(DType::E5M2); ++i) dtypes.push_back(static_cast<DType>(i));
  return dtypes;
}

/// Each result goes to a tensor that is named after its op.
std::string kernel_of_every_op(DType dtype) {
  std::string tensors;
  std::string body;
  const auto add = [&](const std::string& name, DType result, const std::string& op) {
    tensors += fmt("tensor of_{}: {}[{}]\n", name, result, kLength);
    body += fmt("%{}: {}[t] = {}\nstore of_{}[%i + t] = %{}\n", name, result, op, name, name);
  };
  for (int i = static_cast<int>(OpKind::Neg); i <= static_cast<int>(OpKind::Fma); ++i) {
    const auto kind = static_cast<OpKind>(i);
    if (!applies(kind, dtype)) continue;
    const char* operands[] = {"%x", "%x, %y", kind == OpKind::Fma ? "%z, %z, %y" : "%c, %x, %y"};
    add(to_text(kind), ir::is_comparison(kind) ? DType::Bool : dtype,
        fmt("{} {}", kind, operands[ir::arity(kind) - 1]));
  }
  for (const DType to : every_dtype()) {
    // A float that an integer type cannot hold has no defined conversion.
    const bool any_value = !ir::is_float(dtype) || !ir::is_int(to);
    add("to_" + to_text(to), to, any_value ? "cast %x" : "cast %z");
    if (ir::size_bytes(to) == ir::size_bytes(dtype) && to != DType::Bool && dtype != DType::Bool) {
      add("as_" + to_text(to), to, "bitcast %x");
    }
  }
  const std::string inputs = join(std::vector{"x", "y", "z"}, "", [&](const char* name) {
    return fmt("tensor {}: {}[{}]\n", name, dtype, kLength);
  });
  return fmt(R"(kernel k
    axis t tunable=0
    tensor c: bool[{}]
    {}{}parallel %i = 0 to {} by t {
      %c = load c[%i + t]
      %x = load x[%i + t]
      %y = load y[%i + t]
      %z = load z[%i + t]
      {}})",
             kLength, inputs, tensors, kLength, body);
}

class CpuPointwise : public ::testing::TestWithParam<DType> {
 protected:
  static Trial trial(int64_t block) {
    const DType dtype = GetParam();
    return {.config = {{block}},
            .relative = dtype == DType::F32 ? 5e-7 : 1e-15,
            .absolute = dtype == DType::F32 ? 3e-45 : 0,
            .prepare = [dtype](HostTensors& tensors) {
              tensors.fill("x", [&](int64_t i) { return special(dtype, i % kSpecials); });
              tensors.fill("y", [&](int64_t i) { return special(dtype, i / kSpecials); });
              tensors.fill("z", [](int64_t i) { return static_cast<double>(i % 500) / 4; });
            }};
  }
};

TEST_P(CpuPointwise, Vectors) {
  Trial vectors = trial(128);
  vectors.targets = every_target();
  expect_agreement(kernel_of_every_op(GetParam()), vectors);
}

TEST_P(CpuPointwise, Scalars) { expect_agreement(kernel_of_every_op(GetParam()), trial(1)); }

INSTANTIATE_TEST_SUITE_P(, CpuPointwise, ::testing::ValuesIn(every_dtype()),
                         [](const auto& test) { return to_text(test.param); });

}  // namespace
}  // namespace deuteron::testing
