#include "tensor_reader.h"

namespace deuteron::python {
namespace {

using ir::DType;

ir::Ints to_ints(nb::handle sequence) {
  ir::Ints values;
  for (const nb::handle item : sequence) values.push_back(nb::cast<int64_t>(item));
  return values;
}

/// The producer makes the stream that the kernel will run on wait for the array.
nb::object export_capsule(nb::handle array) {
  const ir::Ints place = to_ints(array.attr("__dlpack_device__")());
  const std::optional<Device> device =
      to_device(static_cast<dlpack::DeviceType>(place.at(0)), static_cast<int>(place.at(1)));
  nb::object stream = nb::none();
  if (const PyTorch* torch = PyTorch::if_imported();
      torch != nullptr && device && device->kind == Device::Kind::Cuda) {
    void* handle = torch->current_stream(device->index);
    if (handle != nullptr) stream = checked(PyLong_FromVoidPtr(handle));
  }
  try {
    return array.attr("__dlpack__")(
        nb::arg("stream") = stream,
        nb::arg("max_version") = nb::make_tuple(dlpack::kMajorVersion, 0));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return array.attr("__dlpack__")(nb::arg("stream") = stream);
}

}  // namespace

TensorReader::TensorReader(nb::handle object, const PyTorch* torch, std::string_view name)
    : object_(object), name_(name), tensor_{.object = object.ptr()} {
  try {
    if (torch != nullptr) {
      read_torch(*torch);
    } else {
      read_capsule();
    }
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    throw Error(Code::Argument, fmt("the memory of {} cannot be reached", name))
        .note({}, str_of(error.value()))
        .help("pass an ordinary dense tensor of numbers, in this machine's byte order");
  }
}

void TensorReader::read_torch(const PyTorch& torch) {
  if (torch.overrides_dispatch(object_)) {
    throw Error(Code::Argument, fmt("{} is a {}, whose values are not plainly in its memory", name_,
                                    str_of(nb::type_name(object_.type()))))
        .help("pass an ordinary dense tensor");
  }
  if (torch.is_negated(object_)) {
    throw Error(Code::Argument, fmt("{} is a lazily negated view", name_))
        .help("call .resolve_neg() on it first");
  }
  if (const dlpack::ExchangeTable* table = torch.exchange_table()) {
    dlpack::Tensor view{};
    if (table->view_object(object_.ptr(), &view) == 0) return adopt(view);
    PyErr_Clear();
  }
  read_attributes(torch);
}

void TensorReader::read_attributes(const PyTorch& torch) {
  const std::optional<DType> dtype = torch.to_dtype(object_.attr("dtype"));
  if (!dtype) refuse_dtype();
  const std::optional<Device> device = torch.to_device(object_.attr("device"));
  if (!device) refuse_device();
  const nb::object address = object_.attr("data_ptr")();
  sizes_ = to_ints(object_.attr("size")());
  strides_ = to_ints(object_.attr("stride")());
  tensor_ = {
      PyLong_AsVoidPtr(address.ptr()), *device, *dtype, sizes_, strides_, false, object_.ptr()};
}

void TensorReader::read_capsule() {
  if (std::string_view(Py_TYPE(object_.ptr())->tp_name) == "MaskedArray") {
    throw Error(Code::Argument, fmt("{} is a masked array, whose mask would be lost", name_))
        .help("pass what its filled() gives");
  }
  // The capsule is never marked as used, so it releases the array itself when it dies.
  capsule_ = export_capsule(object_);
  if (PyCapsule_IsValid(capsule_.ptr(), "dltensor") != 0) {
    return adopt(*static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule_.ptr(), "dltensor")));
  }
  const auto* versioned = static_cast<dlpack::VersionedTensor*>(
      PyCapsule_GetPointer(capsule_.ptr(), "dltensor_versioned"));
  if (versioned == nullptr) throw nb::python_error();
  if (versioned->version.major != dlpack::kMajorVersion) {
    throw Error(Code::Argument, fmt("{} speaks DLPack {}", name_, versioned->version.major))
        .help("convert it to a PyTorch tensor");
  }
  adopt(versioned->tensor);
  tensor_.read_only = (versioned->flags & dlpack::kReadOnlyFlag) != 0;
}

void TensorReader::adopt(const dlpack::Tensor& from) {
  const std::optional<DType> dtype = to_dtype(from.type);
  if (!dtype) refuse_dtype();
  const std::optional<Device> device = to_device(from.device_type, from.device_id);
  if (!device) refuse_device();
  const auto rank = static_cast<size_t>(from.rank);
  if (from.strides == nullptr) strides_ = dlpack::row_major_strides({from.sizes, rank});
  tensor_.data = static_cast<char*>(from.data) + from.byte_offset;
  tensor_.device = *device;
  tensor_.dtype = *dtype;
  tensor_.sizes = {from.sizes, rank};
  tensor_.strides = {from.strides != nullptr ? from.strides : strides_.data(), rank};
}

void TensorReader::refuse_dtype() const {
  const std::string dtype = str_of(nb::getattr(object_, "dtype", nb::none()));
  throw Error(Code::Type, fmt("{} has the dtype {}, which kernels do not take", name_, dtype))
      .help("convert it to bool, an integer type, or a float type such as float32");
}

void TensorReader::refuse_device() const {
  const std::string device = str_of(nb::getattr(object_, "device", nb::none()));
  throw Error(Code::Device, fmt("{} is on {}, where kernels do not run", name_, device))
      .help("move it to the CPU or to an NVIDIA GPU");
}

}  // namespace deuteron::python
