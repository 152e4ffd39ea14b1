#include "numpy_arrays.h"

#include "frontend/value.h"
#include "runtime/dlpack.h"

namespace deuteron::python::numpy {
namespace {

std::optional<ir::DType> named(std::string_view name) {
  for (int i = 0; i < dlpack::kDTypeCount; ++i) {
    const auto dtype = static_cast<ir::DType>(i);
    if (name == frontend::torch_name(dtype)) return dtype;
  }
  return std::nullopt;
}

nb::object helper(const char* name) {
  try {
    return import_from("deuteron._numpy_arrays", name);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_ImportError)) throw;
    throw Error(Code::Toolchain,
                "a kernel's results are PyTorch's or NumPy's, but both are missing")
        .help("install one: pip install torch");
  }
}

}  // namespace

std::optional<ir::DType> to_dtype(nb::handle object) {
  constexpr std::string_view kModule = "numpy.";
  if (PyType_Check(object.ptr())) {
    const std::string_view name = reinterpret_cast<PyTypeObject*>(object.ptr())->tp_name;
    if (name == "numpy.bool_") return ir::DType::Bool;
    return name.starts_with(kModule) ? named(name.substr(kModule.size())) : std::nullopt;
  }
  const std::string_view type = Py_TYPE(object.ptr())->tp_name;
  return type.starts_with("numpy.dtype") ? named(str_of(object)) : std::nullopt;
}

nb::object from_dtype(ir::DType dtype) {
  return helper("dtype_called")(to_python(frontend::torch_name(dtype)));
}

nb::object empty(ir::DType dtype, const ir::Ints& sizes, const ir::Ints& strides) {
  return helper("empty")(from_dtype(dtype), to_python(sizes), to_python(strides));
}

nb::object view(nb::handle base, ir::DType dtype, const ir::Ints& sizes, const ir::Ints& strides,
                int64_t offset) {
  return helper("view")(base, from_dtype(dtype), to_python(sizes), to_python(strides), offset);
}

}  // namespace deuteron::python::numpy
