#include "user_config.h"

#include <algorithm>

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

int64_t integer_or_zero(nb::handle value) {
  const frontend::Object it = describe(value);
  return it.kind == frontend::Object::Kind::Float ? 0 : std::get<int64_t>(it.number);
}

/// Advice is never an error, so what is not of the right form is skipped.
Launches launches_in(nb::handle config, const char* field) {
  constexpr int64_t kMostBlock = 1 << 30;
  Launches launches;
  const nb::object entries = config.attr("get")(field);
  if (!PyList_Check(entries.ptr()) && !PyTuple_Check(entries.ptr())) return launches;
  for (const nb::handle entry : entries) {
    Config& advice = launches.emplace_back();
    if (!PyDict_Check(entry.ptr())) continue;
    for (const auto [name, value] : nb::borrow<nb::dict>(entry)) {
      if (PyLong_Check(value.ptr())) advice.hints[str_of(name)] = integer_or_zero(value);
      if (str_of(name) != "block_sizes" || !PyList_Check(value.ptr())) continue;
      for (const nb::handle size : value)
        advice.block_sizes.push_back(std::clamp<int64_t>(integer_or_zero(size), 0, kMostBlock));
    }
  }
  return launches;
}

}  // namespace

UserConfig::UserConfig(nb::handle config)
    : object(nb::borrow(config)),
      launches(launches_in(config, "launches")),
      backward_launches(launches_in(config, "backward_launches")) {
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
