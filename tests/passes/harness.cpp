#include "passes/harness.h"

#include <cmath>
#include <cstring>
#include <map>
#include <random>

#include "interpreter/interpreter.h"
#include "ir/printer.h"
#include "ir/rewrite.h"
#include "ir/verifier.h"

namespace deuteron::testing {
namespace {

using ir::DType;

/// The elements of one storage. Tensors that share it start at the same address.
class Buffer {
 public:
  Buffer(DType dtype, int64_t count, std::mt19937& random) : dtype_(dtype) {
    for (int64_t i = 0; i < count; ++i) {
      const double real = static_cast<int>(random() % 4001) / 1000.0 - 2;
      if (dtype == DType::F64) {
        append(real);
      } else if (dtype == DType::F32) {
        append(static_cast<float>(real));
      } else if (ir::is_narrow_float(dtype)) {
        append(ir::narrow_bits(dtype, real));
      } else {
        append(static_cast<int64_t>(random() % (dtype == DType::Bool ? 2 : 8)));
      }
    }
  }

  void* data() { return bytes_.data(); }

  void read_into(std::vector<double>& values) const {
    for (size_t at = 0; at < bytes_.size(); at += size_bytes(dtype_)) {
      if (dtype_ == DType::F64) {
        values.push_back(read<double>(at));
      } else if (dtype_ == DType::F32) {
        values.push_back(read<float>(at));
      } else if (ir::is_narrow_float(dtype_)) {
        values.push_back(ir::narrow_value(dtype_, read<uint16_t>(at)));
      } else {
        values.push_back(static_cast<double>(ir::wrap_to(dtype_, read<int64_t>(at))));
      }
    }
  }

 private:
  template <typename T>
  void append(T value) {
    const auto* first = reinterpret_cast<const char*>(&value);
    bytes_.insert(bytes_.end(), first, first + size_bytes(dtype_));
  }

  template <typename T>
  T read(size_t at) const {
    T value{};
    std::memcpy(&value, &bytes_[at], size_bytes(dtype_));
    return value;
  }

  DType dtype_;
  std::vector<char> bytes_;
};

int64_t element_count(const ir::Tensor& tensor) {
  const auto number = [](const ir::Value* value) { return value->as_int().value_or(value->hint); };
  int64_t count = 1;
  for (int i = 0; i < tensor.rank(); ++i) {
    count += (number(tensor.sizes[i]) - 1) * number(tensor.strides[i]);
  }
  return count;
}

}  // namespace

std::string anonymous_text(const ir::Kernel& kernel) {
  const ir::Kernel copy = kernel.clone();
  ir::walk(copy.root, [](const ir::Op* op) {
    for (ir::Value* result : op->results) result->name.clear();
    for (const ir::Region& region : op->regions) {
      for (ir::Value* arg : region.args) arg->name.clear();
    }
  });
  const std::string text = ir::print(copy);
  return text.substr(text.find("parallel"));
}

int count_ops(const ir::Kernel& kernel, ir::OpKind kind) {
  return static_cast<int>(ir::ops_of_kind(kernel.root, kind).size());
}

ir::Axis* axis_named(const ir::Kernel& kernel, std::string_view name) {
  for (ir::Axis* axis : kernel.axes) {
    if (axis->name == name) return axis;
  }
  internal_error(fmt("no axis is named {}", name));
}

std::vector<double> results_of(const ir::Kernel& kernel, int64_t block) {
  const ir::Kernel copy = kernel.clone();
  for (ir::Axis* axis : copy.axes) {
    if (axis->block != 0) continue;
    axis->block = axis->factors.empty() ? block : 1;
    for (const ir::Axis* factor : axis->factors) axis->block *= factor->block;
  }
  std::mt19937 random(1);
  std::map<int, Buffer> buffers;
  ir::Arguments arguments;
  for (const ir::Tensor* tensor : copy.tensors) {
    const auto entry =
        buffers.try_emplace(tensor->storage, tensor->dtype, element_count(*tensor), random);
    arguments.tensors.push_back(entry.first->second.data());
  }
  for (const ir::Value* scalar : copy.scalars) {
    arguments.scalars.push_back(ir::is_float(scalar->dtype()) ? ir::Number{1.0 * scalar->hint}
                                                              : ir::Number{scalar->hint});
  }
  interpret(copy, arguments);
  std::vector<double> values;
  for (const auto& [storage, buffer] : buffers) buffer.read_into(values);
  return values;
}

::testing::AssertionResult agree(const std::vector<double>& a, const std::vector<double>& b,
                                 double tolerance) {
  for (size_t i = 0; i < a.size(); ++i) {
    const bool is_near =
        std::isfinite(a[i]) && std::fabs(a[i] - b.at(i)) <= tolerance * (1 + std::fabs(a[i]));
    if (a[i] == b.at(i) || is_near || (std::isnan(a[i]) && std::isnan(b[i]))) continue;
    return ::testing::AssertionFailure() << "element " << i << ": " << a[i] << " against " << b[i];
  }
  return ::testing::AssertionSuccess();
}

ir::Kernel checked(const Pass& pass, std::string_view text, double tolerance) {
  ir::Kernel kernel = ir::parse_kernel(text);
  const std::vector<double> before = results_of(kernel);
  pass(kernel);
  ir::verify(kernel);
  EXPECT_TRUE(agree(before, results_of(kernel), tolerance)) << text << "became\n"
                                                            << ir::print(kernel);
  return kernel;
}

void expect_rewrite(const Pass& pass, std::string_view before, std::string_view after) {
  EXPECT_EQ(anonymous_text(checked(pass, before)), anonymous_text(ir::parse_kernel(after)))
      << before;
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace deuteron::testing
