#include "errors.h"

#include <algorithm>
#include <new>

namespace deuteron::python {
namespace {

void set_error(const Error& error, const Loc& fallback) {
  try {
    const nb::object exception = to_exception(error, fallback);
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
  } catch (nb::python_error& failure) {
    failure.restore();
  }
}

}  // namespace

nb::object to_exception(const Error& error, const Loc& fallback) {
  const Error placed = error.or_at(fallback);
  const Loc& loc = placed.loc();
  nb::object exception = import_from("deuteron._errors", "classified")(
      to_python(placed.what()), to_python(to_text(error.code())));
  if (loc.source) {
    exception.attr("file") = to_python(loc.source->path);
    exception.attr("line") = loc.line;
    exception.attr("source") = to_python(loc.line_text());
  }
  return exception;
}

void set_python_error(const Loc& fallback) noexcept {
  try {
    throw;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const Error& error) {
    set_error(error, fallback);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& unexpected) {
    try {
      internal_error(unexpected.what());
    } catch (const Error& error) {
      set_error(error, fallback);
    }
  }
}

}  // namespace deuteron::python
