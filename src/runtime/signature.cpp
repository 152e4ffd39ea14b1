#include "runtime/signature.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "runtime/layout.h"

namespace deuteron {
namespace {

constexpr int64_t kRunTime = -1;  // In the key, for a size or a stride that is an input.
constexpr int64_t kEndOfOverlaps = -1;

int64_t span_bytes(const TensorRef& tensor, std::string_view name) {
  if (std::find(tensor.sizes.begin(), tensor.sizes.end(), 0) != tensor.sizes.end()) return 0;
  int64_t last = 0;
  for (size_t i = 0; i < tensor.sizes.size(); ++i) {
    if (tensor.sizes[i] < 0) throw Error(Code::Argument, fmt("{} has a negative size", name));
    if (tensor.strides[i] < 0 && tensor.sizes[i] > 1) {
      throw Error(Code::Argument, fmt("{} has a negative stride", name)).help("pass a copy of it");
    }
    last += (tensor.sizes[i] - 1) * tensor.strides[i];
  }
  return (last + 1) * ir::size_bytes(tensor.dtype);
}

/// There are only two classes, so that the offsets of a sliced tensor need at most two kernels.
int alignment_bytes(const TensorRef& tensor, std::string_view name) {
  const auto address = reinterpret_cast<uintptr_t>(tensor.data);
  if (address % kVectorBytes == 0) return kVectorBytes;
  const int element_bytes = ir::size_bytes(tensor.dtype);
  if (address % element_bytes == 0) return element_bytes;
  throw Error(Code::Argument, fmt("the address of {} is not a multiple of its {}-byte elements",
                                  name, element_bytes))
      .help("pass a copy of it");
}

}  // namespace

Signature::Signature(bool static_shapes) : static_shapes_(static_shapes) {
  // Room for most calls, which then allocate once for each.
  key_.reserve(120);
  inputs_.reserve(static_shapes ? 8 : 32);
}

Signature::Signature(bool static_shapes, Signature&& used)
    : static_shapes_(static_shapes), key_(std::move(used.key_)), inputs_(std::move(used.inputs_)) {
  rewind({});
}

void Signature::add_text(std::string_view text) {
  add_word(static_cast<int64_t>(text.size()));
  for (size_t i = 0; i < text.size(); i += sizeof(int64_t)) {
    int64_t word = 0;
    std::memcpy(&word, text.data() + i, std::min(sizeof word, text.size() - i));
    add_word(word);
  }
}

void Signature::add_backend(const Backend& backend) {
  add_word(backend.gpu);
  add_word(int64_t{backend.capability} << 8 | static_cast<int64_t>(backend.kind) << 1 |
           int64_t{backend.checks_races});
}

int Signature::add_scalar(ir::Number value, bool is_constant) {
  add_word(is_constant ? 1 : 0);
  if (is_constant) {
    add_word(std::visit([](auto number) { return std::bit_cast<int64_t>(number); }, value));
    return -1;
  }
  inputs_.push_back({.number = value});
  return static_cast<int>(inputs_.size()) - 1;
}

int Signature::add_tensor(const TensorRef& tensor, std::string_view name) {
  const int number = static_cast<int>(inputs_.size());
  check_device(tensor.device, name);
  inputs_.push_back({.object = tensor.object,
                     .name = name,
                     .data = tensor.data,
                     .dtype = tensor.dtype,
                     .span_bytes = span_bytes(tensor, name),
                     .alignment_bytes = alignment_bytes(tensor, name),
                     .read_only = tensor.read_only,
                     .layout = key_.size()});
  const Input& input = inputs_.back();
  if (input.data == nullptr && input.span_bytes > 0 && device_.kind != Device::Kind::Meta) {
    throw Error(Code::Argument, fmt("{} has elements but no memory", name))
        .help("pass an ordinary tensor whose storage has not been freed");
  }

  add_word(static_cast<int64_t>(tensor.dtype));
  add_word(static_cast<int64_t>(tensor.sizes.size()));
  if (static_shapes_) {
    for (const int64_t size : tensor.sizes) add_word(size);
    for (const int64_t stride : tensor.strides) add_word(stride);
    add_word(input.alignment_bytes);
  } else {
    add_run_time_layout(tensor, input.span_bytes == 0);
  }
  add_word(int64_t{device_.index} << 8 | static_cast<int64_t>(device_.kind));
  for (int earlier = 0; earlier < number; ++earlier) {
    if (overlap(earlier, number)) add_word(earlier);
  }
  add_word(kEndOfOverlaps);
  return number;
}

void Signature::add_run_time_layout(const TensorRef& tensor, bool is_empty) {
  inputs_.push_back({.number = int64_t{reinterpret_cast<intptr_t>(tensor.data)}});
  for (size_t i = 0; i < tensor.sizes.size(); ++i) {
    const int64_t size = tensor.sizes[i];
    const bool is_pinned = i < kMostDimensions && (tensor.static_dimensions >> i & 1) != 0;
    add_word(size <= 1 || is_pinned ? size : kRunTime);
    inputs_.push_back({.number = size});
  }
  for (size_t i = 0; i < tensor.sizes.size(); ++i) {
    const int64_t stride = tensor.strides[i];
    const bool matters = !is_empty && tensor.sizes[i] > 1;
    add_word(matters && stride <= 1 ? stride : kRunTime);
    inputs_.push_back({.number = stride});
  }
}

frontend::Object Signature::describe(const TensorRef& tensor, int input) const {
  frontend::Object object{.kind = frontend::Object::Kind::Tensor,
                          .input = input,
                          .dtype = tensor.dtype,
                          .sizes = {tensor.sizes.begin(), tensor.sizes.end()},
                          .strides = {tensor.strides.begin(), tensor.strides.end()},
                          .alignment_bytes = inputs_[input].alignment_bytes};
  if (static_shapes_) return object;
  object.address_input = input + 1;
  const auto rank = static_cast<int>(tensor.sizes.size());
  for (int i = 0; i < 2 * rank; ++i) {
    const bool is_input = key_[inputs_[input].layout + 2 + i] == kRunTime;
    (i < rank ? object.size_inputs : object.stride_inputs).push_back(is_input ? input + 2 + i : -1);
  }
  return object;
}

void Signature::check_device(Device device, std::string_view name) {
  if (first_tensor_ < 0) {
    first_tensor_ = static_cast<int>(inputs_.size());
    device_ = device;
  } else if (device != device_) {
    throw Error(Code::Device, fmt("{} is on {}, but {} is on {}", inputs_[first_tensor_].name,
                                  device_, name, device))
        .help("move all of a kernel's tensors to one device, with .to(device)");
  }
}

bool Signature::overlap(int a, int b) const {
  const Input& left = inputs_[a];
  const Input& right = inputs_[b];
  if (left.span_bytes == 0 || right.span_bytes == 0) return false;
  if (device_.kind == Device::Kind::Meta) return left.object == right.object;
  const auto distance =
      reinterpret_cast<intptr_t>(right.data) - reinterpret_cast<intptr_t>(left.data);
  return distance < left.span_bytes && -distance < right.span_bytes;
}

void Signature::rewind(Mark mark) {
  key_.resize(mark.words);
  inputs_.resize(mark.inputs);
  if (first_tensor_ >= static_cast<int>(mark.inputs)) first_tensor_ = -1;
}

std::vector<int> Signature::storages() const {
  std::vector<int> storages(inputs_.size());
  std::iota(storages.begin(), storages.end(), 0);
  for (int b = 0; b < static_cast<int>(inputs_.size()); ++b) {
    for (int a = 0; a < b; ++a) {
      if (!overlap(a, b)) continue;
      const int kept = std::min(storages[a], storages[b]);
      const int dropped = std::max(storages[a], storages[b]);
      std::replace(storages.begin(), storages.end(), dropped, kept);
    }
  }
  return storages;
}

bool Signature::may_overlap_itself(int input) const {
  const auto rank = static_cast<size_t>(key_[inputs_[input].layout + 1]);
  // Most tensors are in row-major order, which shows without sorting.
  bool is_ordered = true;
  int64_t last = 0;
  for (size_t i = rank; i-- > 0;) {
    const int64_t size = layout_word(input, i);
    const int64_t stride = layout_word(input, rank + i);
    is_ordered &= size <= 1 || stride > last;
    last += (size - 1) * stride;
  }
  if (is_ordered) return false;
  Layout layout;
  for (size_t i = 0; i < 2 * rank; ++i) {
    (i < rank ? layout.sizes : layout.strides).push_back(layout_word(input, i));
  }
  return layout.may_overlap_itself();
}

int64_t Signature::layout_word(int input, size_t index) const {
  return static_shapes_ ? key_[inputs_[input].layout + 2 + index]
                        : std::get<int64_t>(inputs_[input + 2 + index].number);
}

}  // namespace deuteron
