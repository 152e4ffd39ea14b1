// What the host code of an exported kernel builds on, part 1 of 2: tensors, arguments and frames.
// It follows the kernel's header, ir/op_kind.h and ir/prelude_python.h.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <initializer_list>
#include <new>
#include <stdexcept>
#include <string>

namespace deuteron::inside {
namespace {

using ir::OpKind;
using namespace plan::python;
using Ints = std::vector<int64_t>;

constexpr int32_t kCpu = 1;
constexpr int32_t kCuda = 2;
constexpr int64_t kAny = -1;  // For a size or a stride: all from 2 up.
constexpr uintptr_t kVectorBytes = 16;

std::string text_of(int64_t value) { return std::to_string(value); }

std::string text_of(double value) {
  char text[32];
  std::snprintf(text, sizeof text, "%g", value);
  return text;
}

std::string text_of(const Ints& values) {
  std::string text;
  for (const int64_t value : values)
    text += (text.empty() ? "" : ", ") + (value == kAny ? "2 or more" : text_of(value));
  return "[" + text + "]";
}

struct Place {
  const char* text;

  [[noreturn]] void fail(const std::string& what) const {
    throw std::invalid_argument(text + (": " + what));
  }
  [[noreturn]] void fail_domain(double value, OpKind) const {
    fail(text_of(value) + " is outside the domain of a function");
  }
  [[noreturn]] void fail_integer(double value) const {
    fail(text_of(value) + " cannot become an integer");
  }
};

double real_of(uint64_t bits) { return __builtin_bit_cast(double, bits); }
int64_t bits_of(double value) { return __builtin_bit_cast(int64_t, value); }
int64_t address_of(const Tensor& tensor) { return reinterpret_cast<intptr_t>(tensor.data); }

struct Type {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
  const char* name;

  bool is_of(const Tensor& it) const {
    return it.type_code == code && it.bits == bits && it.lanes == lanes;
  }
  void give_to(Tensor& it) const { it.type_code = code, it.bits = bits, it.lanes = lanes; }
};

int64_t element_bytes(const Tensor& it) { return it.bits * it.lanes / 8; }
bool is_empty(const Tensor& it) { return std::count(it.sizes.begin(), it.sizes.end(), 0) > 0; }

int32_t device_type_of(const Tensor& it) {
  constexpr int32_t kPinned = 3;
  constexpr int32_t kManaged = 13;
  return it.device_type == kPinned ? kCpu : it.device_type == kManaged ? kCuda : it.device_type;
}

Ints row_major(const Ints& sizes) {
  Ints strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i-- > 1;) {
    if (__builtin_mul_overflow(strides[i], std::max<int64_t>(sizes[i], 1), &strides[i - 1]))
      throw std::invalid_argument("a tensor is too large");
  }
  return strides;
}

Tensor with_strides(Tensor it) {
  if (it.strides.empty()) it.strides = row_major(it.sizes);
  return it;
}

int64_t span_bytes(const Tensor& it) {
  int64_t last = 0;
  for (size_t i = 0; i < it.sizes.size(); ++i) last += (it.sizes[i] - 1) * it.strides[i];
  return is_empty(it) ? 0 : (last + 1) * element_bytes(it);
}

/// Why a call does not suit the code: the first reason that it is given.
class Objection {
 public:
  explicit operator bool() const { return !text_.empty(); }
  const std::string& text() const { return text_; }

  void unless(bool holds, const char* text) {
    if (!holds && !*this) text_ = text;
  }

  /// `first` is the call's first tensor.
  void check(const std::string& name, const Tensor& it, const Tensor& first, int32_t device_type,
             Type type, const Ints& sizes, const Ints& strides, int64_t alignment_bytes) {
    const auto fits = [](int64_t found, int64_t wanted) {
      return wanted == kAny ? found >= 2 : found == wanted;
    };
    const auto object = [&](const std::string& problem) {
      unless(false, (name + problem).c_str());
    };
    if (device_type_of(it) != device_type)
      return object(device_type == kCpu ? " must be on the CPU" : " must be on an NVIDIA GPU");
    if (device_type == kCuda && it.device_id != first.device_id)
      return object(" is on another GPU");
    if (!type.is_of(it)) return object(std::string(" must be of ") + type.name);
    if (!std::equal(it.sizes.begin(), it.sizes.end(), sizes.begin(), sizes.end(), fits))
      return object(" must have the shape " + text_of(sizes) + ", not " + text_of(it.sizes));
    if (it.strides.size() != sizes.size()) return object(" must have a stride for each size");
    if (is_empty(it)) return;
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (it.sizes[i] > 1 && !fits(it.strides[i], strides[i]))
        return object(" must have the strides " + text_of(strides) + ", not " +
                      text_of(it.strides));
    }
    if (it.data == nullptr) return object(" has elements but no memory");
    if (address_of(it) % alignment_bytes != 0)
      object(" must lie at a multiple of " + text_of(alignment_bytes) + " bytes");
  }

  void check_apart(const Tensor& a, const Tensor& b, const char* text) {
    const int64_t distance = address_of(b) - address_of(a);
    unless(*this || is_empty(a) || is_empty(b) || distance >= span_bytes(a) ||
               -distance >= span_bytes(b),
           text);
  }

 private:
  std::string text_;
};

struct Scalar {
  int64_t integer = 0;
  double real = 0;
};

/// What a forward leaves for its backward.
struct Tape {
  std::vector<Scalar> scalars;
  std::vector<Tensor> tensors;
};

template <typename T>
T pop(std::vector<T>& stack) {
  T last = std::move(stack.back());
  stack.pop_back();
  return last;
}

/// The state of a running plan.
struct Frame {
  Frame(size_t scalar_count, size_t tensor_count, int32_t device_type, int32_t device_id,
        const CallOptions& options)
      : scalars(scalar_count),
        tensors(tensor_count),
        device_type(device_type),
        device_id(device_id),
        options(options) {}

  Tensor allocate(Type type, Ints sizes, Ints strides) const {
    static constexpr std::align_val_t kCacheLine{64};
    size_t bytes = type.bits * type.lanes / 8;
    for (const int64_t size : sizes) {
      if (__builtin_mul_overflow(bytes, size, &bytes)) throw std::bad_alloc();
    }
    std::shared_ptr<void> memory;
    if (options.allocate) {
      memory = options.allocate(bytes);
    } else if (device_type == kCpu) {
      memory = {operator new(bytes, kCacheLine), [](void* it) { operator delete(it, kCacheLine); }};
    } else {
      throw std::invalid_argument("the kernel allocates on the GPU: set CallOptions::allocate");
    }
    if ((memory == nullptr && bytes > 0) ||
        reinterpret_cast<uintptr_t>(memory.get()) % kVectorBytes != 0) {
      throw std::runtime_error("CallOptions::allocate failed to give " + std::to_string(bytes) +
                               " bytes that are aligned to 16");
    }
    return {memory.get(), device_type,      device_id,          type.code, type.bits,
            type.lanes,   std::move(sizes), std::move(strides), memory};
  }

  std::vector<Scalar> scalars;
  std::vector<Tensor> tensors;
  Tape tape;
  const int32_t device_type;
  const int32_t device_id;
  const CallOptions& options;
};

Tensor retyped(Tensor it, Type type) {
  type.give_to(it);
  return it;
}

Tensor view_of(Tensor base, Ints sizes, Ints strides, int64_t offset) {
  if (base.data != nullptr)
    base.data = static_cast<char*>(base.data) + offset * element_bytes(base);
  base.sizes = std::move(sizes);
  base.strides = std::move(strides);
  return base;
}

/// Checks the gradients of a forward's results, and gives each to the output that the result is.
class Routes {
 public:
  explicit Routes(const std::vector<Tensor>& results) : results_(results) {
    for (Tensor& result : results_) result.owner = nullptr;
  }

  /// Of the next output of the derivative. One that is an input has a gradient of its own, after
  /// those of the results.
  void add(const Tensor& output, Type type, bool is_input) {
    if (output.data == nullptr && output.sizes.empty()) {
      routes_.push_back({kUnused, {}, type, {}, {}});
      return;
    }
    const auto is_whole = [&](const Tensor& it) {
      int64_t count = 1;
      for (const int64_t size : it.sizes) count *= size;
      return it.data == output.data && element_bytes(it) == element_bytes(output) &&
             span_bytes(it) == span_bytes(output) && count * element_bytes(it) == span_bytes(it);
    };
    const auto shares = [&](const Tensor& it) {
      const int64_t offset = address_of(it) - address_of(output);
      return offset == 0 || (offset > 0 && offset < span_bytes(output));
    };
    const auto found = std::find_if(results_.begin(), results_.end(), is_whole);
    const auto sharers = std::count_if(results_.begin(), results_.end(), shares);
    const bool is_result = found != results_.end() && (sharers == 1 || is_empty(output));
    if (!is_result && (!is_input || sharers > 0)) {
      throw std::invalid_argument(
          "an exported backward needs each result to be a whole tensor, returned once");
    }
    Tensor model = is_result ? *found : output;
    model.owner = nullptr;
    if (is_input) model.sizes = output.sizes, model.strides = row_major(output.sizes);
    routes_.push_back({is_result ? size_t(found - results_.begin()) : results_.size() + written_++,
                       std::move(model), type, output.sizes,
                       is_input ? row_major(output.sizes) : output.strides});
  }

  std::vector<Tensor> inputs_from(const std::vector<Tensor>& gradients) const {
    if (gradients.size() != results_.size() + written_) {
      throw std::invalid_argument("the pullback takes " +
                                  std::to_string(results_.size() + written_) + " gradients, not " +
                                  std::to_string(gradients.size()));
    }
    std::vector<Tensor> inputs;
    for (const auto& [place, model, type, sizes, strides] : routes_) {
      if (place == kUnused) {
        inputs.emplace_back();
        continue;
      }
      const Tensor gradient = with_strides(gradients[place]);
      Objection objection;
      objection.check("gradient " + std::to_string(place), gradient, model, device_type_of(model),
                      type, model.sizes, model.strides, kVectorBytes);
      if (objection) throw std::invalid_argument(objection.text());
      inputs.push_back(view_of(gradient, sizes, strides, 0));
    }
    return inputs;
  }

 private:
  static constexpr size_t kUnused = ~size_t{0};  // The output of a return that did not run.

  struct Route {
    size_t place;
    Tensor model;
    Type type;
    Ints sizes;  // Of the output.
    Ints strides;
  };

  std::vector<Tensor> results_;
  std::vector<Route> routes_;
  size_t written_ = 0;
};

}  // namespace
}  // namespace deuteron::inside
