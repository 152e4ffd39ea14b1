#include "host_code.h"

#include "errors.h"

namespace deuteron::python {
namespace {

using frontend::Object;

/// A value that fits the description, with tensors on the meta device.
nb::object stand_in(const Call& call, const Object& object) {
  nb::list items;
  for (const Object& item : object.items) items.append(stand_in(call, item));
  PyTorch& torch = PyTorch::get();
  switch (object.kind) {
    case Object::Kind::None:
      return nb::none();
    case Object::Kind::Bool:
      return nb::bool_(std::get<int64_t>(object.number) != 0);
    case Object::Kind::Int:
    case Object::Kind::Float:
      return std::visit([](auto number) { return nb::cast(number); }, object.number);
    case Object::Kind::Text:
    case Object::Kind::Device:
      return to_python(object.text);
    case Object::Kind::DType:
      return nb::borrow(torch.from_dtype(object.dtype));
    case Object::Kind::Tensor:
      return torch.empty({Device::Kind::Meta}, object.dtype, object.sizes, object.strides);
    case Object::Kind::Tuple:
      return nb::tuple(items);
    case Object::Kind::List:
      return items;
    case Object::Kind::Dict: {
      nb::dict entries;
      for (size_t i = 0; i < object.keys.size(); ++i) entries[to_python(object.keys[i])] = items[i];
      return entries;
    }
    default:
      return call.handle(object.handle).object;
  }
}

}  // namespace

nb::object run_host_code(const Call& call, const std::string& expression, const nb::dict& locals,
                         const Loc& loc) {
  try {
    return import_from("deuteron._host_code", "evaluate")(call.handle(0).object,
                                                          to_python(expression), locals);
  } catch (const nb::python_error& cause) {
    if (!cause.matches(PyExc_Exception)) throw;
    const nb::object error = to_exception(
        Error(Code::HostCode, loc, fmt("this raised {}", view_of(nb::repr(cause.value())))));
    error.attr("__cause__") = cause.value();
    PyErr_SetObject(error.type().ptr(), error.ptr());
    throw nb::python_error();
  }
}

std::optional<Object> trace_host_code(const Call& call, const std::string& expression,
                                      const std::vector<std::string>& names,
                                      const std::vector<Object>& values) {
  nb::dict locals;
  for (size_t i = 0; i < names.size(); ++i) locals[to_python(names[i])] = stand_in(call, values[i]);
  const nb::handle function = call.handle(0).object;
  const nb::object value =
      import_from("deuteron._host_code", "trace")(function, to_python(expression), locals);
  if (value.is_none()) return std::nullopt;
  Object description;
  Call(function).read(value, {expression, true}, &description);
  description.input = -1;
  return description;
}

}  // namespace deuteron::python
