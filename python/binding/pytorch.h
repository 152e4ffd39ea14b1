// What the binding uses of PyTorch, all through Python, so that it depends on no version of it.
#pragma once

#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "objects.h"
#include "runtime/device.h"
#include "runtime/dlpack.h"
#include "runtime/layout.h"

namespace deuteron::python {

/// It is made once and never destroyed, since it would outlive the interpreter.
class PyTorch {
 public:
  /// Null until someone has imported it: no argument can be a tensor before that.
  static PyTorch* if_imported();
  /// Imports it if need be. Null if it is not installed.
  static PyTorch* if_installed();
  static PyTorch& get();
  /// Null for an array of another library.
  static const PyTorch* owner_of(nb::handle tensor);

  bool is_plain_tensor(nb::handle object) const {
    return object.type().is(tensor_type_) || object.type().is(parameter_type_);
  }
  bool is_tensor(nb::handle object) const {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()));
  }
  bool is_device(nb::handle object) const { return object.type().is(device_type_); }

  /// Whether a tensor's class gives its elements a meaning of its own, as FakeTensor does.
  bool overrides_dispatch(nb::handle tensor) const;
  bool requires_grad(nb::handle tensor) const;
  /// Whether a tensor's values are the negations of what its memory holds.
  bool is_negated(nb::handle tensor) const;
  /// A bit for each dimension that `torch._dynamo.mark_static` has pinned.
  uint64_t static_dimensions(nb::handle tensor, size_t rank) const;
  ir::DType default_dtype() const;
  bool is_grad_enabled() const;
  /// Whether `torch.use_deterministic_algorithms` is on.
  bool is_deterministic() const;
  Layout layout_of(nb::handle tensor) const;
  /// Whether forward-mode differentiation is under way, so that tensors may carry tangents.
  bool is_in_dual_level() const;
  /// Whether `make_fx` is recording the operators that this thread calls.
  bool is_making_graph() const;

  /// Null for a PyTorch that has none.
  const dlpack::ExchangeTable* exchange_table() const { return exchange_table_; }

  std::optional<ir::DType> to_dtype(nb::handle object) const;
  nb::handle from_dtype(ir::DType dtype) const { return dtypes_[static_cast<size_t>(dtype)]; }

  /// Nothing for a kind of device that kernels do not run on.
  std::optional<Device> to_device(nb::handle device) const;
  nb::object from_device(Device device);

  /// Its address goes to `data`, if that is given.
  nb::object empty(Device device, ir::DType dtype, const ir::Ints& sizes, const ir::Ints& strides,
                   void** data = nullptr);
  /// `base` may be any DLPack array. `offset` counts elements of `dtype` from its first one.
  nb::object view(nb::handle base, ir::DType dtype, const Layout& layout, int64_t offset) const;

  void bump_version(nb::handle tensor) const { increment_version_(tensor); }
  void* current_stream(int gpu) const;

 private:
  using AddressOf = void* (*)(PyObject* tensor);

  /// The latest of a kind of tuple, since calls mostly repeat their shapes.
  class LastTuple {
   public:
    nb::object of(const ir::Ints& values);

   private:
    ir::Ints values_;
    nb::object tuple_ = nb::tuple();
  };

  explicit PyTorch(nb::handle module);

  /// Null if there is none for the device as things stand.
  nb::handle quick_allocator(Device device);

  /// `tensor` reshaped and permuted, or null if that cannot give `layout`.
  nb::object rearranged(nb::handle tensor, const Layout& layout) const;

  nb::object module_;
  nb::object tensor_type_;
  nb::object parameter_type_;
  nb::object device_type_;
  nb::object empty_strided_;
  nb::object is_grad_enabled_;
  nb::object is_deterministic_;
  nb::object get_default_dtype_;
  nb::object forward_ad_;  // These two are the dicts of modules.
  nb::object python_dispatch_;
  nb::object is_neg_;
  nb::object data_ptr_;
  nb::object requires_grad_;    // The descriptor.
  AddressOf quick_address_;     // It may be null.
  nb::object allocate_on_cpu_;  // These three may be null.
  nb::object allocate_on_gpu_;
  nb::object current_gpu_;
  std::optional<bool> has_one_gpu_;
  LastTuple sizes_;
  LastTuple strides_;
  nb::object increment_version_;
  nb::object requires_grad_name_ = interned("requires_grad");
  nb::object static_name_ = interned("_dynamo_static_indices");
  nb::object level_name_ = interned("_current_level");
  nb::object in_mode_name_ = interned("_is_in_torch_dispatch_mode");
  nb::object dispatch_name_ = interned("__torch_dispatch__");
  nb::object allocation_keywords_ = nb::make_tuple(interned("dtype"), interned("device"));
  const dlpack::ExchangeTable* exchange_table_;
  std::vector<nb::object> dtypes_;
  std::vector<std::pair<Device, nb::object>> devices_;
};

}  // namespace deuteron::python
