#include "pytorch.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "frontend/value.h"
#include "runtime/cuda_device.h"
#include "runtime/signature.h"
#include "tensor_reader.h"

namespace deuteron::python {
namespace {

const dlpack::ExchangeTable* find_exchange_table(nb::handle tensor_type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* table =
      static_cast<const dlpack::ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  while (table != nullptr && table->version.major != dlpack::kMajorVersion) table = table->older;
  return table != nullptr && table->view_object != nullptr ? table : nullptr;
}

/// Null if there is no such attribute.
nb::object find(nb::handle object, std::initializer_list<const char*> path) {
  nb::object found = nb::borrow(object);
  for (const char* name : path) found = found ? nb::getattr(found, name, nb::handle()) : found;
  return found;
}

void* address_in(const nb::object& number) {
  return number && PyLong_Check(number.ptr()) ? PyLong_AsVoidPtr(number.ptr()) : nullptr;
}

/// Without nanobind's conversions, which would take as long as many of these calls do.
template <typename... Handles>
nb::object call(nb::handle function, const Handles&... arguments) {
  const std::array<PyObject*, sizeof...(arguments)> values{arguments.ptr()...};
  return checked(PyObject_Vectorcall(function.ptr(), values.data(), values.size(), nullptr));
}

bool is_true(const nb::object& flag) { return flag.ptr() == Py_True; }

int64_t element_count(const Layout& layout) {
  return std::accumulate(layout.sizes.begin(), layout.sizes.end(), int64_t{1}, std::multiplies());
}

}  // namespace

PyTorch* PyTorch::if_imported() {
  // The GIL guards it. A static's own guard would deadlock, since importing lets go of the GIL.
  static PyTorch* instance = nullptr;
  if (instance == nullptr && imported("torch")) {
    auto* made = new PyTorch(nb::module_::import_("torch"));
    if (instance == nullptr) instance = made;
  }
  return instance;
}

PyTorch* PyTorch::if_installed() {
  static bool is_missing = false;  // A failed import is too slow to repeat on every call.
  if (PyTorch* torch = if_imported(); torch != nullptr || is_missing) return torch;
  try {
    nb::module_::import_("torch");
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_ImportError)) throw;
    is_missing = true;
  }
  return if_imported();
}

PyTorch& PyTorch::get() {
  if (PyTorch* torch = if_installed()) return *torch;
  throw Error(Code::Toolchain, "this kernel needs PyTorch, which is missing")
      .help("install it: pip install torch");
}

const PyTorch* PyTorch::owner_of(nb::handle tensor) {
  const PyTorch* torch = if_imported();
  return torch != nullptr && torch->is_tensor(tensor) ? torch : nullptr;
}

PyTorch::PyTorch(nb::handle module)
    : module_(nb::borrow(module)),
      tensor_type_(module.attr("Tensor")),
      parameter_type_(module.attr("nn").attr("Parameter")),
      device_type_(module.attr("device")),
      empty_strided_(module.attr("empty_strided")),
      is_grad_enabled_(module.attr("is_grad_enabled")),
      is_deterministic_(module.attr("are_deterministic_algorithms_enabled")),
      get_default_dtype_(module.attr("get_default_dtype")),
      forward_ad_(nb::module_::import_("torch.autograd.forward_ad").attr("__dict__")),
      python_dispatch_(nb::module_::import_("torch.utils._python_dispatch").attr("__dict__")),
      is_neg_(tensor_type_.attr("is_neg")),
      data_ptr_(tensor_type_.attr("data_ptr")),
      requires_grad_(tensor_type_.attr("requires_grad")),
      quick_address_(reinterpret_cast<AddressOf>(address_in(
          find(module, {"_C", "_dynamo", "guards", "_torchinductor_pyobject_tensor_data_ptr"})))),
      allocate_on_cpu_(find(module, {"_C", "_dynamo", "guards", "_empty_strided_cpu"})),
      allocate_on_gpu_(find(module, {"_C", "_dynamo", "guards", "_empty_strided_cuda"})),
      current_gpu_(find(module, {"_C", "_cuda_getDevice"})),
      increment_version_(module.attr("autograd").attr("graph").attr("increment_version")),
      exchange_table_(find_exchange_table(tensor_type_)) {
  for (int i = 0; i < dlpack::kDTypeCount; ++i) {
    // An older PyTorch lacks some. A new object stands in, since it is no other.
    const std::string name = frontend::torch_name(static_cast<ir::DType>(i));
    dtypes_.push_back(nb::getattr(module, name.c_str(), nb::list()));
  }
}

bool PyTorch::overrides_dispatch(nb::handle tensor) const {
  return !is_plain_tensor(tensor) &&
         !nb::getattr(tensor.type(), dispatch_name_).is(nb::getattr(tensor_type_, dispatch_name_));
}

bool PyTorch::requires_grad(nb::handle tensor) const {
  const descrgetfunc get = Py_TYPE(requires_grad_.ptr())->tp_descr_get;
  return is_true(get != nullptr && is_plain_tensor(tensor)
                     ? checked(get(requires_grad_.ptr(), tensor.ptr(), nullptr))
                     : nb::getattr(tensor, requires_grad_name_));
}

bool PyTorch::is_negated(nb::handle tensor) const { return is_true(call(is_neg_, tensor)); }

uint64_t PyTorch::static_dimensions(nb::handle tensor, size_t rank) const {
  if (PyObject_HasAttr(tensor.ptr(), static_name_.ptr()) == 0) return 0;
  uint64_t bits = 0;
  for (const nb::handle item : nb::getattr(tensor, static_name_)) {
    auto dim = nb::cast<int64_t>(item);
    if (dim < 0) dim += static_cast<int64_t>(rank);
    if (dim >= 0 && dim < kMostDimensions) bits |= uint64_t{1} << dim;
  }
  return bits;
}

ir::DType PyTorch::default_dtype() const {
  return to_dtype(call(get_default_dtype_)).value_or(ir::DType::F32);
}

bool PyTorch::is_grad_enabled() const { return is_true(is_grad_enabled_()); }

bool PyTorch::is_deterministic() const { return is_true(is_deterministic_()); }

Layout PyTorch::layout_of(nb::handle tensor) const {
  const TensorReader reader(tensor, this, "a tensor");
  const TensorRef& found = reader.tensor();
  return {{found.sizes.begin(), found.sizes.end()}, {found.strides.begin(), found.strides.end()}};
}

bool PyTorch::is_in_dual_level() const {
  PyObject* level = PyDict_GetItemWithError(forward_ad_.ptr(), level_name_.ptr());
  return level == nullptr || !PyLong_Check(level) || PyLong_AsLong(level) >= 0;
}

bool PyTorch::is_making_graph() const {
  constexpr const char* kModule = "torch.fx.experimental.proxy_tensor";
  // Every call asks, and this flag is much quicker to read than the stack of modes.
  if (PyDict_GetItemWithError(python_dispatch_.ptr(), in_mode_name_.ptr()) != Py_True) return false;
  return imported(kModule) && !import_from(kModule, "get_proxy_mode")().is_none();
}

std::optional<ir::DType> PyTorch::to_dtype(nb::handle object) const {
  if (!object.type().is(from_dtype(ir::DType::F32).type())) return std::nullopt;
  for (size_t i = 0; i < dtypes_.size(); ++i) {
    if (object.is(dtypes_[i])) return static_cast<ir::DType>(i);
  }
  return std::nullopt;
}

std::optional<Device> PyTorch::to_device(nb::handle device) const {
  const std::string type = str_of(device.attr("type"));
  if (type == "cpu") return Device{Device::Kind::Cpu};
  if (type == "meta") return Device{Device::Kind::Meta};
  if (type != "cuda") return std::nullopt;
  const nb::object index = device.attr("index");
  if (!index.is_none()) return Device{Device::Kind::Cuda, nb::cast<int>(index)};
  const nb::object cuda = module_.attr("cuda");
  const bool started = is_true(cuda.attr("is_initialized")());
  return Device{Device::Kind::Cuda, started ? nb::cast<int>(cuda.attr("current_device")()) : 0};
}

nb::object PyTorch::from_device(Device device) {
  for (const auto& [known, object] : devices_) {
    if (known == device) return object;
  }
  nb::object object = device_type_(to_python(to_text(device)));
  devices_.emplace_back(device, object);
  return object;
}

/// What Inductor's code allocates with. It skips the parsing of arguments and the dispatcher, which
/// are most of the cost, but knows only the current GPU.
nb::handle PyTorch::quick_allocator(Device device) {
  if (device.kind != Device::Kind::Cuda)
    return device.kind == Device::Kind::Cpu ? allocate_on_cpu_ : nb::handle();
  if (!current_gpu_ || !has_one_gpu_) {
    // The first allocation takes the usual way, which starts CUDA if need be.
    has_one_gpu_ = cuda_device_count() == 1;
    return {};
  }
  const bool is_current = *has_one_gpu_ || nb::cast<int>(call(current_gpu_)) == device.index;
  return is_current ? allocate_on_gpu_ : nb::handle();
}

nb::object PyTorch::LastTuple::of(const ir::Ints& values) {
  if (values == values_) return tuple_;
  nb::object tuple = to_python(values);  // It may collect garbage, and so run any code.
  values_ = values;
  tuple_ = tuple;
  return tuple;
}

nb::object PyTorch::empty(Device device, ir::DType dtype, const ir::Ints& sizes,
                          const ir::Ints& strides, void** data) {
  const nb::object size_tuple = sizes_.of(sizes);
  const nb::object stride_tuple = strides_.of(strides);
  const nb::handle allocate = quick_allocator(device);
  nb::object tensor;
  if (allocate) {
    tensor = call(allocate, size_tuple, stride_tuple, from_dtype(dtype));
  } else {
    const nb::object place = from_device(device);
    const std::array values{size_tuple.ptr(), stride_tuple.ptr(), from_dtype(dtype).ptr(),
                            place.ptr()};
    tensor = checked(
        PyObject_Vectorcall(empty_strided_.ptr(), values.data(), 2, allocation_keywords_.ptr()));
  }
  if (data != nullptr) {
    *data = allocate && quick_address_ != nullptr ? quick_address_(tensor.ptr())
                                                  : address_in(call(data_ptr_, tensor));
  }
  return tensor;
}

nb::object PyTorch::rearranged(nb::handle tensor, const Layout& layout) const {
  const Layout whole = layout_of(tensor);
  const std::optional<ir::Ints> from = whole.dense_order();
  const std::optional<ir::Ints> to = layout.dense_order();
  if (!from || !to || element_count(whole) != element_count(layout)) return {};
  const auto permute = [](nb::object it, const ir::Ints& order) {
    return std::is_sorted(order.begin(), order.end()) ? it : it.attr("permute")(to_python(order));
  };
  ir::Ints sizes;
  ir::Ints places(to->size());
  for (const int64_t dim : *to) {
    places[dim] = static_cast<int64_t>(sizes.size());
    sizes.push_back(layout.sizes[dim]);
  }
  return permute(permute(nb::borrow(tensor), *from).attr("view")(to_python(sizes)), places);
}

nb::object PyTorch::view(nb::handle base, ir::DType dtype, const Layout& layout,
                         int64_t offset) const {
  const auto& [sizes, strides] = layout;
  const nb::object tensor = is_tensor(base) ? nb::borrow(base) : module_.attr("from_dlpack")(base);
  const auto first = nb::cast<int64_t>(tensor.attr("storage_offset")());
  if (from_dtype(dtype).is(nb::getattr(tensor, "dtype"))) {
    // The backward of `as_strided` fills and copies a whole tensor.
    if (offset == 0 && requires_grad(tensor)) {
      if (nb::object view = rearranged(tensor, layout)) return view;
    }
    return tensor.attr("as_strided")(to_python(sizes), to_python(strides), first + offset);
  }
  const int64_t first_bytes = first * nb::cast<int64_t>(tensor.attr("element_size")());
  nb::object storage = tensor.attr("untyped_storage")();
  // A storage that wraps another library's memory need not be aligned where the tensor is.
  if (const int64_t rest = first_bytes % ir::size_bytes(dtype); rest != 0)
    storage = storage[nb::slice(nb::int_(rest), nb::none(), nb::none())];
  offset += first_bytes / ir::size_bytes(dtype);
  const nb::object view = tensor.attr("new_empty")(0, nb::arg("dtype") = from_dtype(dtype));
  return view.attr("set_")(storage, offset, to_python(sizes), to_python(strides));
}

void* PyTorch::current_stream(int gpu) const {
  if (exchange_table_ == nullptr) {
    const nb::object stream = module_.attr("cuda").attr("current_stream")(gpu).attr("cuda_stream");
    return PyLong_AsVoidPtr(stream.ptr());
  }
  void* stream = nullptr;
  if (exchange_table_->current_stream(dlpack::DeviceType::Cuda, gpu, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

}  // namespace deuteron::python
