#include "errors.h"

#include <algorithm>
#include <new>

namespace deuteron::python {
namespace {

/// The text that `error` would have had at `loc`.
std::string relocate(const Error& error, const Loc& loc) {
  std::string_view text = error.what();
  text.remove_prefix(text.find("]: ") + 3);
  const size_t end = std::min(text.find('\n'), text.size());
  return fmt("{}{}", Error(error.code(), loc, text.substr(0, end)).what(), text.substr(end));
}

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
  const bool moves = !error.loc().source && fallback.source;
  const Loc& loc = moves ? fallback : error.loc();
  nb::object exception = import_from("deuteron._errors", "classified")(
      to_python(moves ? relocate(error, loc) : error.what()), to_python(to_text(error.code())));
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
