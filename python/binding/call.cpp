#include "call.h"

#include <algorithm>
#include <array>
#include <utility>

#include "known_objects.h"
#include "numpy_arrays.h"
#include "tensor_reader.h"

namespace deuteron::python {
namespace {

using frontend::Object;

constexpr int64_t kAbsent = -1;
constexpr int64_t kSet = -3;  // Tells a set from the tuple of its items.
constexpr int64_t kKeys = -2;
constexpr int kMaxDepth = 32;

int64_t to_int(nb::handle object, std::string_view name) {
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  if (value == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  if (overflow == 0) return value;
  throw Error(Code::Argument, fmt("{} does not fit in 64 bits", name))
      .help("pass a float, or an integer in [-2**63, 2**63)");
}

bool is_constexpr_wrapper(nb::handle object) {
  static nb::handle type;
  if (!type) type = import_from("deuteron.language", "constexpr").release();
  return object.type().is(type);
}

bool is_allocator(const std::string& path, std::string_view module) {
  constexpr std::array kVerbs{"empty", "zeros", "ones", "full"};
  return std::any_of(kVerbs.begin(), kVerbs.end(), [&](const char* verb) {
    return path.starts_with(fmt("{}.{}", module, verb));
  });
}

bool are_texts(nb::handle items) {
  for (const nb::handle item : items) {
    if (!PyUnicode_Check(item.ptr())) return false;
  }
  return true;
}

/// Whether the front end can compare them all by value.
bool are_constants(nb::handle items, const PyTorch* torch, int depth = 0) {
  for (const nb::handle item : items) {
    PyObject* raw = item.ptr();
    if (item.is_none() || PyUnicode_Check(raw) || PyLong_Check(raw) || PyFloat_Check(raw)) continue;
    if ((torch != nullptr && torch->to_dtype(item)) || numpy::to_dtype(item)) continue;
    if (!PyTuple_Check(raw) || depth > kMaxDepth) return false;
    if (!are_constants(item, torch, depth + 1)) return false;
  }
  return true;
}

}  // namespace

std::shared_ptr<const Source> to_source(nb::handle record) {
  return std::make_shared<const Source>(Source{str_of(record.attr("path")),
                                               str_of(record.attr("text")),
                                               nb::cast<int>(record.attr("first_line"))});
}

Call::Call(nb::handle function, bool static_shapes, std::vector<Substitute> substitutes)
    : signature_(static_shapes, std::move(spare<Signature>())),
      handles_(std::move(spare<std::vector<Handle>>())),
      substitutes_(std::move(substitutes)),
      tensors_(std::move(spare<std::vector<nb::object>>())) {
  handles_.reserve(12);
  tensors_.reserve(8);
  handles_.push_back({nb::borrow(function), true});
}

Call::Call(std::vector<Handle> handles, Device device)
    : handles_(std::move(handles)), named_device_(device) {}

Call::~Call() {
  // Dropping an object may run another call, so the spares are set last.
  handles_.clear();
  tensors_.clear();
  spare<Signature>() = std::move(signature_);
  spare<std::vector<Handle>>() = std::move(handles_);
  spare<std::vector<nb::object>>() = std::move(tensors_);
}

void Call::rewind(Mark mark) {
  signature_.rewind(mark.signature);
  handles_.resize(mark.handles);
  std::erase_if(hidden_classes_, [&](const auto& it) { return it.words >= mark.signature.words; });
}

void Call::hide_class(Kind kind, nb::handle object) {
  hidden_classes_.push_back({kind, nb::borrow(object.type()), signature_.key().size()});
}

bool Call::hides_class(Kind kind, std::string_view name) const {
  for (const HiddenClass& hidden : hidden_classes_) {
    if (hidden.kind != kind) continue;
    for (const nb::handle base : nb::getattr(hidden.type, "__mro__")) {
      if (view_of(nb::getattr(base, "__name__")) == name) return true;
    }
  }
  return false;
}

Device Call::device() const {
  if (const std::optional<Device> device = signature_.device()) return *device;
  if (named_device_) return *named_device_;
  throw Error(Code::Argument, "no argument says which device the kernel is to run on")
      .help("pass a tensor or a torch.device");
}

void Call::read(nb::handle object, Origin origin, Object* description) {
  if (!object) return signature_.add_word(kAbsent);
  if (torch_ != nullptr && torch_->is_plain_tensor(object)) {
    return read_tensor(object, torch_, origin, description);
  }
  if (PyModule_Check(object.ptr())) {
    return read_handle(Kind::Opaque, object, {origin.name, true}, description);
  }
  if (read_plain(object, origin, description)) return;
  if (const std::optional<ir::DType> dtype =
          torch_ != nullptr ? torch_->to_dtype(object) : std::nullopt)
    return read_dtype(*dtype, description);
  if (const std::optional<ir::DType> dtype = numpy::to_dtype(object)) {
    return read_dtype(*dtype, description);
  }
  if (const int known = find_known(object); known >= 0) {
    return read_known(known, object, origin, description);
  }
  if (read_torch(object, origin, description) || read_container(object, origin, description))
    return;
  if (PyFunction_Check(object.ptr())) return read_function(object, origin, description);
  if (is_constexpr_wrapper(object)) {
    return read(nb::getattr(object, "value"), {origin.name, true}, description);
  }
  if (nb::hasattr(object.type(), "__dlpack__")) {
    hide_class(Kind::Tensor, object);
    return read_tensor(object, nullptr, origin, description);
  }
  const std::string_view type = Py_TYPE(object.ptr())->tp_name;
  const auto read_number = [&](Kind kind, ir::Number number) {
    hide_class(Kind::Int, object);
    read_scalar(kind, number, origin, description);
  };
  if (type.starts_with("numpy.bool")) {
    return read_number(Kind::Bool, int64_t{PyObject_IsTrue(object.ptr())});
  }
  if (PyIndex_Check(object.ptr()) != 0) {
    // A wrapper such as `tl.constexpr` has an `__index__`, whatever it holds.
    if (const nb::object index = nb::steal(PyNumber_Index(object.ptr())))
      return read_number(Kind::Int, to_int(index, origin.name));
    if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw nb::python_error();
    PyErr_Clear();
  }
  if (type.starts_with("numpy.float")) {
    return read_number(Kind::Float, PyFloat_AsDouble(object.ptr()));
  }
  read_opaque(object, origin, description);
}

void Call::read_opaque(nb::handle object, Origin origin, Object* description) {
  read_handle(Kind::Opaque, object, origin, description);
  PyTypeObject* type = Py_TYPE(object.ptr());
  const auto has = [&](int slot) { return PyType_GetSlot(type, slot) != nullptr; };
  const bool truth = has(Py_nb_bool) || has(Py_mp_length) || has(Py_sq_length);
  const bool equality =
      type->tp_richcompare != nullptr && type->tp_richcompare != PyBaseObject_Type.tp_richcompare;
  signature_.add_word((truth ? 1 : 0) + (equality ? 2 : 0));
  if (description == nullptr) return;
  description->defines_truth = truth;
  description->defines_equality = equality;
}

void Call::add_kind(Kind kind, Object* description) {
  signature_.add_word(static_cast<int64_t>(kind));
  if (description != nullptr) description->kind = kind;
}

bool Call::read_plain(nb::handle object, Origin origin, Object* description) {
  PyObject* raw = object.ptr();
  if (object.is_none()) {
    add_kind(Kind::None, description);
  } else if (PyBool_Check(raw)) {
    read_scalar(Kind::Bool, int64_t{raw == Py_True}, origin, description);
  } else if (PyLong_Check(raw)) {
    if (!PyLong_CheckExact(raw)) hide_class(Kind::Int, object);
    read_scalar(Kind::Int, to_int(object, origin.name), origin, description);
  } else if (PyFloat_Check(raw)) {
    if (!PyFloat_CheckExact(raw)) hide_class(Kind::Int, object);
    read_scalar(Kind::Float, PyFloat_AS_DOUBLE(raw), origin, description);
  } else if (PyUnicode_Check(raw)) {
    if (!PyUnicode_CheckExact(raw)) hide_class(Kind::Text, object);
    read_text(Kind::Text, view_of(object), description);
  } else {
    return false;
  }
  return true;
}

bool Call::read_torch(nb::handle object, Origin origin, Object* description) {
  if (torch_ == nullptr) return false;
  if (torch_->is_device(object)) {
    const std::optional<Device> device = torch_->to_device(object);
    if (!named_device_) named_device_ = device;
    read_text(Kind::Device, device ? to_text(*device) : str_of(object), description);
  } else if (torch_->is_tensor(object)) {
    read_tensor(object, torch_, origin, description);
  } else {
    return false;
  }
  return true;
}

bool Call::read_container(nb::handle object, Origin origin, Object* description) {
  PyObject* raw = object.ptr();
  if (PyTuple_Check(raw)) {
    const nb::object fields =
        PyTuple_CheckExact(raw) ? nb::object() : nb::getattr(object, "_fields", nb::handle());
    if (!PyTuple_CheckExact(raw) && !fields) hide_class(Kind::Tuple, object);
    read_items(Kind::Tuple, object, origin, description);
    if (!fields) return true;
    read_keys(fields, origin, description);
    add_handle(object.type(), {origin.name, true}, description);
  } else if (PyList_Check(raw)) {
    if (!PyList_CheckExact(raw)) hide_class(Kind::Tuple, object);
    read_items(Kind::List, checked(PyList_AsTuple(raw)), origin, description);
  } else if (PyAnySet_Check(raw) && are_constants(object, torch_)) {
    if (!PyAnySet_CheckExact(raw)) hide_class(Kind::Tuple, object);
    signature_.add_word(kSet);
    read_items(Kind::Tuple, checked(PySequence_Tuple(raw)), origin, description);
    if (description != nullptr) description->text = "set";
  } else if (PyDict_Check(raw) && are_constants(object, torch_)) {
    if (!PyDict_CheckExact(raw)) hide_class(Kind::Tuple, object);
    const nb::object keys = checked(PyMapping_Keys(raw));
    const nb::object values = checked(PySequence_Tuple(checked(PyMapping_Values(raw)).ptr()));
    read_items(Kind::Dict, values, origin, description);
    read_keys(keys, origin, description);
  } else {
    return false;
  }
  return true;
}

void Call::read_scalar(Kind kind, ir::Number value, Origin origin, Object* description) {
  add_kind(kind, description);
  const bool varies = (kind == Kind::Float && origin.varying >= Varying::Floats) ||
                      (kind == Kind::Int && origin.varying == Varying::Numbers);
  const bool constant = origin.constant && !varies;
  const int input = signature_.add_scalar(value, constant);
  if (description == nullptr) return;
  description->input = input;
  description->number = value;
  description->means_constant = origin.constant;
}

void Call::read_known(int known, nb::handle object, Origin origin, Object* description) {
  read_handle(Kind::Known, object, origin, description);
  signature_.add_word(known);
  if (description == nullptr) return;
  description->text = frontend::known_names()[known];
  names_numpy_allocator_ |= is_allocator(description->text, "numpy");
  names_torch_allocator_ |= is_allocator(description->text, "torch");
}

void Call::read_dtype(ir::DType dtype, Object* description) {
  add_kind(Kind::DType, description);
  signature_.add_word(static_cast<int64_t>(dtype));
  if (description != nullptr) description->dtype = dtype;
}

void Call::read_text(Kind kind, std::string_view text, Object* description) {
  add_kind(kind, description);
  signature_.add_text(text);
  if (description != nullptr) description->text = text;
}

void Call::read_tensor(nb::handle object, const PyTorch* torch, Origin origin,
                       Object* description) {
  for (const Substitute& substitute : substitutes_) {
    if (object.is(substitute.original)) object = substitute.tensor;
  }
  const TensorReader reader(object, torch, origin.name);
  TensorRef tensor = reader.tensor();
  if (torch != nullptr && !signature_.has_static_shapes()) {
    tensor.static_dimensions = torch->static_dimensions(object, tensor.sizes.size());
  }
  tensors_.push_back(nb::borrow(object));
  if (reader.capsule()) tensors_.push_back(reader.capsule());
  add_kind(Kind::Tensor, description);
  const int input = signature_.add_tensor(tensor, origin.name);
  if (description != nullptr) *description = signature_.describe(tensor, input);
}

/// `items` is a tuple, which cannot change under us.
void Call::read_items(Kind kind, nb::handle items, Origin origin, Object* description) {
  if (++depth_ > kMaxDepth) {
    throw Error(Code::Argument, fmt("{} contains itself, or is nested too deeply", origin.name))
        .help("pass only the items that the kernel needs");
  }
  const Py_ssize_t size = PyTuple_GET_SIZE(items.ptr());
  add_kind(kind, description);
  signature_.add_word(size);
  if (description != nullptr) description->items.resize(size);
  for (Py_ssize_t i = 0; i < size; ++i) {
    read(PyTuple_GET_ITEM(items.ptr(), i), origin,
         description != nullptr ? &description->items[i] : nullptr);
  }
  --depth_;
}

void Call::read_keys(nb::handle keys, Origin origin, Object* description) {
  signature_.add_word(kKeys);
  const bool is_named = description != nullptr && are_texts(keys);
  for (const nb::handle key : keys) {
    if (is_named) description->keys.emplace_back(view_of(key));
    const bool needs_object = description != nullptr && !is_named;
    read(key, {origin.name, true},
         needs_object ? &description->key_objects.emplace_back() : nullptr);
  }
}

/// The front end can tell two such objects apart only by their handles and their attributes, and
/// each attribute that it asks for is guarded in its turn. So the object itself is not in the key.
void Call::add_handle(nb::handle object, Origin origin, Object* description) {
  const auto found = std::find_if(handles_.begin(), handles_.end(),
                                  [&](const Handle& it) { return it.object.is(object); });
  const int64_t number = found - handles_.begin();
  if (found == handles_.end()) handles_.push_back({nb::borrow(object), origin.constant});
  signature_.add_word(number);
  if (description != nullptr) description->handle = number;
}

void Call::read_handle(Kind kind, nb::handle object, Origin origin, Object* description) {
  add_kind(kind, description);
  add_handle(object, origin, description);
  if (description != nullptr && kind != Kind::Known) {
    description->text = str_of(import_from("deuteron._source", "name_of")(object));
  }
}

void Call::read_function(nb::handle function, Origin origin, Object* description) {
  PyObject* code = PyFunction_GetCode(function.ptr());
  read_handle(Kind::Function, function, origin, description);
  signature_.add_word(reinterpret_cast<intptr_t>(code));
  if (description == nullptr) return;
  described_code_.push_back(nb::borrow(code));
  const nb::object record = import_from("deuteron._source", "find_source")(function);
  if (record.is_none()) {
    description->kind = Kind::Opaque;
    return;
  }
  description->source = to_source(record);
  description->lambda_column = nb::cast<int>(record.attr("lambda_column"));
}

}  // namespace deuteron::python
