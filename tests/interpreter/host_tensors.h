// Memory for the tensors of a kernel whose sizes and strides are constants.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <string_view>
#include <vector>

#include "interpreter/lanes.h"
#include "ir/ir.h"
#include "support/math.h"

namespace deuteron::testing {

/// All start as zeros. Each ends at a page that faults, so that a vector which overruns is caught.
class HostTensors {
 public:
  explicit HostTensors(const ir::Kernel& kernel, std::vector<ir::Number> scalars = {}) {
    arguments.scalars = std::move(scalars);
    const auto number = [&](const ir::Value* value) {
      for (size_t i = 0; i < kernel.scalars.size(); ++i) {
        if (kernel.scalars[i] == value) return std::get<int64_t>(arguments.scalars.at(i));
      }
      return value->as_int().value();
    };
    for (const ir::Tensor* tensor : kernel.tensors) {
      int64_t count = 1;
      for (int i = 0; i < tensor->rank(); ++i) {
        count += std::max<int64_t>(number(tensor->sizes[i]) - 1, 0) * number(tensor->strides[i]);
      }
      entries_.push_back({tensor->name, tensor->dtype, count});
      arguments.tensors.push_back(allocate(count * ir::size_bytes(tensor->dtype)));
    }
  }

  ir::Arguments arguments;

  /// The elements in the order of memory, gaps included.
  std::vector<ir::Number> read(std::string_view name) const {
    const size_t index = find(name);
    const ir::DType dtype = entries_[index].dtype;
    std::vector<ir::Number> numbers;
    for (int64_t i = 0; i < entries_[index].count; ++i) {
      int64_t bits = 0;
      std::memcpy(&bits, element(index, i), ir::size_bytes(dtype));
      // A bool keeps its whole byte, so that one other than 0 or 1 is noticed.
      numbers.push_back(
          interpreter::from_bits(dtype == ir::DType::Bool ? ir::DType::U8 : dtype, bits));
    }
    return numbers;
  }

  std::vector<double> reals(std::string_view name) const {
    std::vector<double> numbers;
    for (const ir::Number& number : read(name)) {
      numbers.push_back(std::visit([](auto n) { return static_cast<double>(n); }, number));
    }
    return numbers;
  }

  /// Sets element i to `make(i)`, converted to the tensor's dtype.
  template <typename Make>
  void fill(std::string_view name, const Make& make) {
    const size_t index = find(name);
    const ir::DType dtype = entries_[index].dtype;
    for (int64_t i = 0; i < entries_[index].count; ++i) {
      const int64_t bits = to_bits(dtype, make(i));
      std::memcpy(element(index, i), &bits, ir::size_bytes(dtype));
    }
  }

  void set(std::string_view name, const std::vector<double>& values) {
    fill(name, [&](int64_t i) { return values.at(i); });
  }

 private:
  struct Entry {
    std::string name;
    ir::DType dtype;
    int64_t count;
  };

  static int64_t to_bits(ir::DType dtype, ir::Number number) {
    if (!ir::is_float(dtype)) {
      return ir::wrap_to(dtype, std::visit([](auto n) { return static_cast<int64_t>(n); }, number));
    }
    const double real = std::visit([](auto n) { return static_cast<double>(n); }, number);
    if (dtype == ir::DType::F64) return std::bit_cast<int64_t>(real);
    if (dtype == ir::DType::F32) return std::bit_cast<int32_t>(static_cast<float>(real));
    return ir::narrow_bits(dtype, real);
  }

  size_t find(std::string_view name) const {
    size_t index = 0;
    while (entries_.at(index).name != name) ++index;
    return index;
  }

  char* element(size_t index, int64_t i) const {
    return static_cast<char*>(arguments.tensors[index]) + i * ir::size_bytes(entries_[index].dtype);
  }

  void* allocate(int64_t bytes) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t usable = round_up(bytes, page);
    void* start =
        mmap(nullptr, usable + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    expect(start != MAP_FAILED && mprotect(start, usable, PROT_READ | PROT_WRITE) == 0,
           "a test is out of memory");
    mappings_.emplace_back(start, [=](void* address) { munmap(address, usable + page); });
    return static_cast<char*>(start) + usable - bytes;
  }

  std::vector<Entry> entries_;
  std::vector<std::shared_ptr<void>> mappings_;
};

}  // namespace deuteron::testing
