#include "host_code.h"

#include <algorithm>
#include <utility>

#include "errors.h"
#include "frontend/value.h"
#include "numpy_arrays.h"
#include "tensor_reader.h"

namespace deuteron::python {
namespace {

using frontend::Object;
using plan::Yield;

nb::object helper(const char* name) { return import_from("deuteron._host_code", name); }

nb::object dtype_in(nb::handle library, ir::DType dtype) {
  return library.attr("dtype_called")(to_python(frontend::torch_name(dtype)));
}

std::optional<ir::DType> to_dtype(nb::handle object) {
  const PyTorch* torch = PyTorch::if_imported();
  const std::optional<ir::DType> dtype = torch != nullptr ? torch->to_dtype(object) : std::nullopt;
  return dtype ? dtype : numpy::to_dtype(object);
}

/// A value that fits the description, with tensors that hold no data.
nb::object stand_in(const Call& call, nb::handle library, const Object& object) {
  if (object.sample != nullptr) return nb::borrow(static_cast<PyObject*>(object.sample.get()));
  if (object.kind == Object::Kind::Bool) return nb::bool_(std::get<int64_t>(object.number) != 0);
  if (object.kind == Object::Kind::Int || object.kind == Object::Kind::Float) {
    return std::visit([](auto number) { return nb::cast(number); }, object.number);
  }
  if (object.kind == Object::Kind::Text) return to_python(object.text);
  if (object.kind == Object::Kind::DType) return dtype_in(library, object.dtype);
  if (object.kind != Object::Kind::Tensor) return call.handle(object.handle).object;
  return library.attr("stand_in")(dtype_in(library, object.dtype), to_python(object.sizes),
                                  to_python(object.strides));
}

ir::Ints ints_of(nb::handle sequence) {
  ir::Ints ints;
  for (const nb::handle item : sequence) ints.push_back(nb::cast<int64_t>(item));
  return ints;
}

/// From a `Traced` of _host_code.py.
Object describe(nb::handle traced) {
  using Kind = Object::Kind;
  const std::string kind = str_of(traced.attr("kind"));
  const nb::object sample = traced.attr("sample");
  Object object{
      .kind = Kind::Opaque, .text = str_of(sample.type().attr("__name__")), .sample = hold(sample)};
  object.storage = nb::cast<int>(traced.attr("view_of"));
  if (object.storage < 0 && nb::cast<bool>(traced.attr("is_outside"))) {
    object.storage = frontend::kOutside;
    object.input = nb::cast<int>(traced.attr("overlapped"));
  }
  if (kind == "none") object.kind = Kind::None;
  if (kind == "bool" || kind == "int" || kind == "float") {
    object.kind = kind == "bool" ? Kind::Bool : kind == "int" ? Kind::Int : Kind::Float;
    object.number = kind == "float" ? ir::Number{nb::cast<double>(sample)}
                                    : nb::cast<int64_t>(nb::int_(sample));
    object.depends_on_data = nb::cast<bool>(traced.attr("depends_on_data"));
  }
  if (kind == "tuple" || kind == "list") {
    object.kind = kind == "tuple" ? Kind::Tuple : Kind::List;
    for (const nb::handle item : traced.attr("items")) object.items.push_back(describe(item));
    for (const nb::handle key : traced.attr("keys")) object.keys.push_back(str_of(key));
  }
  if (kind != "tensor" && kind != "dtype") return object;
  object.sizes = ints_of(traced.attr("sizes"));
  const std::optional<ir::DType> dtype =
      to_dtype(kind == "dtype" ? sample : nb::object(sample.attr("dtype")));
  if (!dtype) return object;
  object.kind = kind == "dtype" ? Kind::DType : Kind::Tensor;
  object.dtype = *dtype;
  object.strides = ints_of(traced.attr("strides"));
  return object;
}

class Receiver {
 public:
  Receiver(nb::handle library, const nb::list& operands, const std::vector<nb::object>& written,
           Device device, Frame& frame, const Loc& loc)
      : library_(library),
        operands_(operands),
        written_(written),
        device_(device),
        frame_(frame),
        loc_(loc) {}

  std::vector<nb::object> tensors;

  void receive(const Yield& yield, nb::handle value) {
    switch (yield.kind) {
      case Yield::Kind::Ignored:
        return;
      case Yield::Kind::None:
        if (!value.is_none()) refuse("None", value);
        return;
      case Yield::Kind::DType:
        if (to_dtype(value) != yield.dtype) refuse(frontend::torch_name(yield.dtype), value);
        return;
      case Yield::Kind::Scalar:
        frame_.scalars[yield.slot] = to_number(yield.dtype, value);
        return;
      case Yield::Kind::Tensor:
      case Yield::Kind::View:
        return receive_tensor(yield, value);
      case Yield::Kind::Sequence:
        receive_items(yield, value);
        [[fallthrough]];
      case Yield::Kind::Object:
        if (yield.slot >= 0) frame_.tensors[yield.slot] = {.base = hold(nb::borrow(value))};
    }
  }

 private:
  [[noreturn]] void refuse(const std::string& wanted, nb::handle value) const {
    throw Error(Code::HostCode, loc_,
                fmt("this should give {}, but gives {}", wanted, str_of(helper("summary")(value))))
        .help("compute it outside the kernel, and pass it as an argument");
  }

  ir::Number to_number(ir::DType dtype, nb::handle value) const {
    const bool is_bool = PyBool_Check(value.ptr());
    int64_t integer = 0;
    if (dtype == ir::DType::Bool && is_bool) return int64_t{value.ptr() == Py_True};
    if (dtype == ir::DType::F64 && PyFloat_Check(value.ptr()))
      return PyFloat_AS_DOUBLE(value.ptr());
    if (dtype != ir::DType::Bool && PyLong_Check(value.ptr()) && nb::try_cast(value, integer)) {
      return dtype == ir::DType::F64 ? ir::Number{static_cast<double>(integer)} : integer;
    }
    refuse(dtype == ir::DType::Bool  ? "a bool"
           : dtype == ir::DType::F64 ? "a float"
                                     : "an int",
           value);
  }

  void receive_items(const Yield& yield, nb::handle value) {
    const bool is_sequence = PyTuple_Check(value.ptr()) || PyList_Check(value.ptr());
    if (!is_sequence || nb::len(value) != yield.items.size()) {
      refuse(fmt("a sequence of {} items", yield.items.size()), value);
    }
    for (size_t i = 0; i < yield.items.size(); ++i) receive(yield.items[i], value[i]);
  }

  /// Sets the slots that `yield` learns, and gives what is then expected.
  ir::Ints learn(const Yield& yield, const std::vector<plan::Expr>& exprs, const ir::Ints& found) {
    ir::Ints expected;
    for (size_t i = 0; i < exprs.size(); ++i) {
      const plan::ScalarSlot slot = exprs[i].kind == plan::ExprKind::Slot ? exprs[i].slot : -1;
      if (std::count(yield.learned.begin(), yield.learned.end(), slot) > 0)
        frame_.scalars[slot] = found[i];
      expected.push_back(evaluate_int(exprs[i], frame_.scalars, loc_));
    }
    return expected;
  }

  nb::object conform(const Yield& yield, nb::handle value, nb::handle dtype) const {
    try {
      return helper("conform")(library_, value, dtype, yield.sizes.size(),
                               to_python(to_text(device_)), operands_, to_tuple(written_),
                               yield.kind == Yield::Kind::View);
    } catch (const nb::python_error& cause) {
      if (!cause.matches(PyExc_Exception)) throw;
      throw Error(Code::HostCode, loc_,
                  fmt("this gives a tensor that the kernel cannot use: {}", str_of(cause.value())))
          .help("compute it outside the kernel, and pass it as an argument");
    }
  }

  void receive_tensor(const Yield& yield, nb::handle value) {
    const nb::object dtype = dtype_in(library_, yield.dtype);
    const nb::object tensor = conform(yield, value, dtype);
    if (tensor.is_none()) {
      refuse(fmt("a {} tensor of rank {} on {}", str_of(dtype), yield.sizes.size(), device_),
             value);
    }
    const ir::Ints sizes = ints_of(tensor.attr("shape"));
    if (const ir::Ints expected = learn(yield, yield.sizes, sizes); expected != sizes) {
      refuse(fmt("a tensor of shape [{}]", join(expected)), value);
    }
    const ir::Ints strides = ints_of(library_.attr("strides_of")(tensor));
    const ir::Ints expected = learn(yield, yield.strides, strides);
    for (size_t i = 0; i < expected.size(); ++i) {
      if (sizes[i] > 1 && strides[i] != expected[i])
        refuse(fmt("a view with the strides [{}]", join(expected)), value);
    }
    if (PyTorch::owner_of(value) != nullptr) tensors.push_back(nb::borrow(value));
    frame_.tensors[yield.slot] = own(tensor);
  }

  nb::handle library_;
  const nb::list& operands_;
  const std::vector<nb::object>& written_;
  Device device_;
  Frame& frame_;
  const Loc& loc_;
};

}  // namespace

std::shared_ptr<void> hold(nb::object object) {
  return {object.release().ptr(), [](void* held) { Py_DECREF(static_cast<PyObject*>(held)); }};
}

HostTensor own(nb::object tensor) {
  const TensorReader reader(tensor, PyTorch::owner_of(tensor), "a new tensor");
  return {reader.tensor().data, reader.tensor().dtype, hold(std::move(tensor))};
}

nb::object library_of(const Call& call) {
  const std::vector<Input>& inputs = call.signature().inputs();
  const auto first = std::find_if(inputs.begin(), inputs.end(),
                                  [](const Input& input) { return input.object != nullptr; });
  const bool is_numpy = first != inputs.end() &&
                        PyTorch::owner_of(static_cast<PyObject*>(first->object)) == nullptr &&
                        call.device().kind == Device::Kind::Cpu &&
                        (nb::cast<bool>(helper("speaks_numpy")(call.handle(0).object)) ||
                         PyTorch::if_installed() == nullptr);
  if (!is_numpy) PyTorch::get();  // For its error, if it is missing.
  return nb::module_::import_(is_numpy ? "deuteron._numpy_arrays" : "deuteron._torch_tensors");
}

nb::object as_operand(nb::handle library, const plan::Result& operand, nb::object value) {
  if (operand.kind == plan::Result::Kind::DType) return dtype_in(library, operand.dtype);
  return operand.kind == plan::Result::Kind::Tensor ? library.attr("adopt")(value) : value;
}

nb::object run_host_code(const Call& call, nb::handle library, const std::string& expression,
                         const nb::list& operands, const Loc& loc) {
  try {
    return helper("evaluate")(library, call.handle(0).object, to_python(expression), operands);
  } catch (const nb::python_error& cause) {
    if (!cause.matches(PyExc_Exception)) throw;
    const nb::object error = to_exception(
        Error(Code::HostCode, loc, fmt("this raised {}", view_of(nb::repr(cause.value()))))
            .help("correct this line, or the arguments that it is given"));
    error.attr("__cause__") = cause.value();
    PyErr_SetObject(error.type().ptr(), error.ptr());
    throw nb::python_error();
  }
}

std::vector<nb::object> receive(nb::handle library, const Yield& yield, nb::handle value,
                                const nb::list& operands, const std::vector<nb::object>& written,
                                Device device, Frame& frame, const Loc& loc) {
  Receiver receiver(library, operands, written, device, frame, loc);
  receiver.receive(yield, value);
  return std::move(receiver.tensors);
}

std::optional<Object> trace_host_code(const Call& call, const std::string& expression,
                                      const std::vector<Object>& operands, const Loc& loc) {
  const nb::object library = library_of(call);
  nb::list values;
  for (const Object& operand : operands) values.append(stand_in(call, library, operand));
  nb::list inputs;
  for (const Input& input : call.signature().inputs())
    inputs.append(input.object != nullptr ? object_of(input.object) : nb::handle(Py_None));
  try {
    return describe(
        helper("trace")(library, call.handle(0).object, to_python(expression), values, inputs));
  } catch (const nb::python_error& cause) {
    if (!cause.matches(PyExc_Exception)) throw;
    throw Error(Code::HostCode, loc, fmt("this raised {}", view_of(nb::repr(cause.value()))))
        .help(
            "it was tried on made-up data, to learn what it gives; if it needs the real data, "
            "compute it outside the kernel");
  }
}

}  // namespace deuteron::python
