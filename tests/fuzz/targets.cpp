#include "fuzz/targets.h"

#include <optional>
#include <stdexcept>

#include "frontend/frontend.h"
#include "frontend/parser.h"
#include "ir/parser.h"
#include "ir/printer.h"
#include "ir/verifier.h"
#include "passes/optimize.h"
#include "runtime/standard_names.h"

namespace deuteron::fuzz {
namespace {

using frontend::Object;
using ir::DType;
using Kind = Object::Kind;

class Arguments {
 public:
  Object for_parameter(std::string_view name) {
    switch (name[0]) {
      case 'b':
        return scalar(Kind::Bool, int64_t{1});
      case 'c':
        return {.kind = Kind::Int, .number = int64_t{4}};
      case 'd':
        return of_any_shape(tensor(DType::F32, {37, 50}, {50, 1}));
      case 'f':
        return scalar(Kind::Float, 0.5);
      case 'h':
        return tensor(DType::F16, {64, 64}, {1, 64});
      case 'i':
        return tensor(DType::I64, {50}, {1});
      case 'l':
        return {.kind = Kind::List, .items = {for_parameter("v"), for_parameter("v")}};
      case 'n':
        return scalar(Kind::Int, int64_t{3});
      case 's':
        return {.kind = Kind::Text, .text = "relu"};
      case 'u':
        return tensor(DType::U8, {64, 2}, {2, 1});
      case 'v':
        return tensor(DType::F32, {50}, {2});
      default:
        return tensor(DType::F32, {37, 50}, {50, 1});
    }
  }

 private:
  Object scalar(Kind kind, ir::Number number) {
    return {.kind = kind, .input = inputs_++, .number = number};
  }

  Object tensor(DType dtype, ir::Ints sizes, ir::Ints strides) {
    const int input = inputs_++;
    return {.kind = Kind::Tensor,
            .input = input,
            .dtype = dtype,
            .sizes = std::move(sizes),
            .strides = std::move(strides),
            .alignment_bytes = 16,
            .storage = input};
  }

  Object of_any_shape(Object matrix) {
    matrix.size_inputs = {inputs_++, inputs_++};
    matrix.stride_inputs = {inputs_++, -1};
    matrix.address_input = inputs_++;
    return matrix;
  }

  int inputs_ = 0;
};

/// What `action` gives, or nothing if it refuses its input cleanly.
template <typename Action>
auto unless_refused(Action action) -> std::optional<decltype(action())> {
  try {
    return action();
  } catch (const Error& error) {
    if (error.code() == Code::Internal) throw;
    return std::nullopt;
  }
}

plan::Plan compile(std::string_view text) {
  const Object function{.kind = Kind::Function,
                        .source = std::make_shared<Source>(Source{"fuzz.py", std::string(text)})};
  const frontend::Node block = frontend::parse_statements(function.source);
  if (block.children.empty() || block[0].kind != frontend::Syntax::Def) return {};
  Arguments maker;
  std::vector<Object> arguments;
  for (const frontend::Node& parameter : block[0][0].children) {
    if (parameter.text == "*" || parameter.text == "/") continue;
    arguments.push_back(maker.for_parameter(parameter.text));
  }
  StandardNames names;
  return frontend::compile(function, arguments, names, {});
}

}  // namespace

bool try_source(std::string_view text) {
  std::optional<plan::Plan> plan = unless_refused([&] { return compile(text); });
  if (!plan) return false;
  for (ir::Kernel& kernel : plan->kernels) {
    ir::verify(kernel);
    optimize(kernel);
  }
  return !plan->kernels.empty();
}

bool try_ir(std::string_view text) {
  const std::optional<ir::Kernel> kernel = unless_refused([&] { return ir::parse_kernel(text); });
  if (!kernel) return false;
  ir::verify(*kernel);
  const std::string printed = ir::print(*kernel);
  const std::string again = ir::print(ir::parse_kernel(printed));
  if (again != printed) throw std::logic_error(fmt("{}\nreads back as\n{}", printed, again));
  return true;
}

int deuteron_fuzz_source(const uint8_t* data, size_t size) {
  try_source({reinterpret_cast<const char*>(data), size});
  return 0;
}

int deuteron_fuzz_ir(const uint8_t* data, size_t size) {
  try_ir({reinterpret_cast<const char*>(data), size});
  return 0;
}

}  // namespace deuteron::fuzz
