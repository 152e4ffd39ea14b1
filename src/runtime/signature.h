// One call, split into what compiled code may assume (the key) and what it is given (the inputs).
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "frontend/frontend.h"
#include "ir/ir.h"
#include "runtime/backend.h"
#include "runtime/device.h"

namespace deuteron {

using Key = std::vector<int64_t>;

constexpr int kMostDimensions = 64;

/// A caller's tensor, borrowed.
struct TensorRef {
  void* data = nullptr;  // Of the first element. On the meta device it is only an offset.
  Device device;
  ir::DType dtype = ir::DType::F32;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;  // In elements.
  bool read_only = false;
  void* object = nullptr;          // The caller's own name for it.
  uint64_t static_dimensions = 0;  // A bit for each size that is in the key, whatever the setting.
};

/// A tensor or a run-time scalar; see `plan::Input`.
struct Input {
  ir::Number number = int64_t{0};

  void* object = nullptr;  // Null for a scalar.
  std::string_view name;   // Of the argument or global that it came from.
  void* data = nullptr;
  ir::DType dtype = ir::DType::F32;
  int64_t span_bytes = 0;  // From the first element to the end of the last.
  int alignment_bytes = 1;
  bool read_only = false;
  size_t layout = 0;  // Where its dtype and rank stand in the key, and then its sizes and strides.
};

/// Two calls with equal keys can run the same code. So every `add` is self-delimiting, and the
/// caller adds a word for the kind of each thing before the thing itself.
class Signature {
 public:
  /// A point that `rewind` can return to.
  struct Mark {
    size_t words = 0;
    size_t inputs = 0;
  };

  /// Without `static_shapes`, the address, the sizes and the strides of a tensor are the inputs
  /// that follow it, and the key has only those of them that `frontend::Object` calls constant.
  explicit Signature(bool static_shapes = true);
  /// The same, in the memory of one that is no longer needed.
  Signature(bool static_shapes, Signature&& used);

  void add_word(int64_t word) { key_.push_back(word); }
  void add_text(std::string_view text);
  void add_backend(const Backend& backend);

  /// These give the input's number. A constant has none, and goes into the key: its number is -1.
  int add_scalar(ir::Number value, bool is_constant = false);
  /// Adds the dtype, sizes, strides, alignment, and which earlier tensors this one overlaps.
  /// Throws if no kernel could take it along with those. `name` must outlive the signature.
  int add_tensor(const TensorRef& tensor, std::string_view name);
  /// What the front end may assume about a tensor that has been added, all but its `storage`.
  frontend::Object describe(const TensorRef& tensor, int input) const;

  bool has_static_shapes() const { return static_shapes_; }

  Mark mark() const { return {key_.size(), inputs_.size()}; }
  void rewind(Mark mark);

  const Key& key() const { return key_; }
  const std::vector<Input>& inputs() const { return inputs_; }

  /// Of all the tensors, if there are any.
  std::optional<Device> device() const {
    return first_tensor_ < 0 ? std::nullopt : std::optional(device_);
  }

  /// For each input, the least number of one that it overlaps, directly or through others.
  std::vector<int> storages() const;

  /// As `Layout::may_overlap_itself`.
  bool may_overlap_itself(int input) const;

 private:
  /// A tensor's sizes, and then its strides.
  int64_t layout_word(int input, size_t index) const;
  void check_device(Device device, std::string_view name);
  void add_run_time_layout(const TensorRef& tensor, bool is_empty);
  bool overlap(int a, int b) const;

  bool static_shapes_;
  Key key_;
  std::vector<Input> inputs_;
  Device device_;
  int first_tensor_ = -1;
};

}  // namespace deuteron
