#include "user_config.h"

namespace deuteron::python {
namespace {

frontend::Object describe(nb::handle value) {
  using Kind = frontend::Object::Kind;
  PyObject* raw = value.ptr();
  if (PyBool_Check(raw)) return {.kind = Kind::Bool, .number = int64_t{raw == Py_True}};
  if (PyFloat_Check(raw)) return {.kind = Kind::Float, .number = PyFloat_AS_DOUBLE(raw)};
  if (PyUnicode_Check(raw)) return {.kind = Kind::Text, .text = str_of(value)};
  int overflow = 1;
  const int64_t integer = PyLong_Check(raw) ? PyLong_AsLongLongAndOverflow(raw, &overflow) : 0;
  return {.kind = overflow == 0 ? Kind::Int : Kind::Opaque, .number = integer};
}

}  // namespace

UserConfig::UserConfig(nb::handle config) : object(nb::borrow(config)) {
  for (const nb::handle size : nb::getattr(config, "block_sizes")) {
    schedule.block_sizes.push_back(size.is_none() ? 0 : nb::cast<int64_t>(size));
  }
  for (const nb::handle name : config) {
    const frontend::Object& field = tunables[str_of(name)] = describe(config[name]);
    if (field.kind == frontend::Object::Kind::Bool || field.kind == frontend::Object::Kind::Int) {
      schedule.hints[str_of(name)] = std::get<int64_t>(field.number);
    }
  }
}

}  // namespace deuteron::python
