// Small helpers that the whole binding shares.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <string_view>
#include <vector>

#include "ir/ir.h"

namespace nb = nanobind;

namespace deuteron::python {

/// Owns the new reference that a function of CPython gave, or throws the error that it set.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

/// It lives as long as `text`, a str, does.
inline std::string_view view_of(nb::handle text) {
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (data == nullptr) throw nb::python_error();
  return {data, static_cast<size_t>(size)};
}

inline std::string str_of(nb::handle object) { return std::string(view_of(nb::str(object))); }

/// A compiler's messages may hold any bytes, so this replaces those that are not UTF-8.
inline nb::object to_python(std::string_view text) {
  return checked(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

inline nb::object to_python(const ir::Ints& values) {
  nb::object tuple = checked(PyTuple_New(static_cast<Py_ssize_t>(values.size())));
  for (size_t i = 0; i < values.size(); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, checked(PyLong_FromLongLong(values[i])).release().ptr());
  }
  return tuple;
}

inline nb::object to_tuple(const std::vector<nb::object>& items) {
  nb::object tuple = checked(PyTuple_New(static_cast<Py_ssize_t>(items.size())));
  for (size_t i = 0; i < items.size(); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, items[i].inc_ref().ptr());
  }
  return tuple;
}

/// An emptied `T`, whose memory the next call can take over. The GIL guards it.
template <typename T>
T& spare() {
  static T* const kept = new T;
  return *kept;
}

/// What the runtime knows only as a pointer.
inline nb::handle object_of(const void* object) {
  return static_cast<PyObject*>(const_cast<void*>(object));
}

inline nb::object interned(const char* name) { return checked(PyUnicode_InternFromString(name)); }

/// Null if it has not been imported.
inline nb::handle imported(const char* module) {
  PyObject* found = PyDict_GetItemString(PyImport_GetModuleDict(), module);
  return found == Py_None ? nullptr : found;
}

inline nb::object import_from(const char* module, const char* name) {
  return nb::module_::import_(module).attr(name);
}

}  // namespace deuteron::python
