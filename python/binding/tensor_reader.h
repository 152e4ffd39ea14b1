// Finding a Python tensor's memory and layout.
#pragma once

#include "objects.h"
#include "pytorch.h"
#include "runtime/signature.h"

namespace deuteron::python {

/// Reads a PyTorch tensor through DLPack's exchange table, or through its attributes where that
/// fails, as it does on the meta device. Reads any other array through `__dlpack__`.
class TensorReader {
 public:
  /// `torch` is null for an array of another library. Errors call the object `name`.
  TensorReader(nb::handle object, const PyTorch* torch, std::string_view name);
  TensorReader(const TensorReader&) = delete;
  TensorReader& operator=(const TensorReader&) = delete;

  /// Its sizes and strides last only until Python code runs, or this reader dies.
  const TensorRef& tensor() const { return tensor_; }

  /// What must be kept, besides the object, for the memory to stay; it may be null.
  const nb::object& capsule() const { return capsule_; }

 private:
  void read_torch(const PyTorch& torch);
  void read_attributes(const PyTorch& torch);
  void read_capsule();
  void adopt(const dlpack::Tensor& from);
  [[noreturn]] void refuse_dtype() const;
  [[noreturn]] void refuse_device() const;

  nb::handle object_;
  std::string_view name_;
  TensorRef tensor_;
  ir::Ints sizes_;
  ir::Ints strides_;
  nb::object capsule_;
};

}  // namespace deuteron::python
