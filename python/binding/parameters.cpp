#include "parameters.h"

#include <algorithm>

namespace deuteron::python {
namespace {

[[noreturn]] void refuse(const std::vector<Parameter>& parameters, std::string_view problem) {
  const auto describe = [](const Parameter& parameter) {
    return fmt("{}{}", view_of(parameter.name), parameter.positional ? "" : "=");
  };
  throw Error(Code::Argument, problem)
      .help(fmt("the kernel takes ({})", join(parameters, ", ", describe)));
}

void bind_keyword(const std::vector<Parameter>& parameters, nb::handle name, nb::handle value,
                  std::vector<nb::object>& values) {
  const auto found = std::find_if(parameters.begin(), parameters.end(), [&](const Parameter& it) {
    return it.keyword && (it.name.is(name) || view_of(it.name) == view_of(name));
  });
  if (found == parameters.end()) {
    refuse(parameters, fmt("there is no keyword argument '{}'", view_of(name)));
  }
  nb::object& slot = values[found - parameters.begin()];
  if (slot) refuse(parameters, fmt("the argument '{}' is given twice", view_of(name)));
  slot = nb::borrow(value);
}

}  // namespace

nb::object Parameter::default_in(nb::handle function) const {
  if (!positional) {
    PyObject* defaults = PyFunction_GetKwDefaults(function.ptr());
    return nb::borrow(defaults == nullptr ? nullptr : PyDict_GetItem(defaults, name.ptr()));
  }
  PyObject* defaults = PyFunction_GetDefaults(function.ptr());
  const Py_ssize_t place = (defaults == nullptr ? 0 : PyTuple_GET_SIZE(defaults)) - from_end;
  return nb::borrow(place < 0 ? nullptr : PyTuple_GET_ITEM(defaults, place));
}

std::vector<Parameter> parameters_of(nb::handle function) {
  const nb::object code = function.attr("__code__");
  const nb::object names = code.attr("co_varnames");
  const int positional_only = nb::cast<int>(code.attr("co_posonlyargcount"));
  const int positional = nb::cast<int>(code.attr("co_argcount"));
  const int count = positional + nb::cast<int>(code.attr("co_kwonlyargcount"));
  std::vector<Parameter> parameters;
  parameters.reserve(count);
  for (int i = 0; i < count; ++i) {
    parameters.push_back({names[i], i < positional, i >= positional_only, positional - i});
  }
  return parameters;
}

std::vector<nb::object> bind_arguments(nb::handle function,
                                       const std::vector<Parameter>& parameters, nb::handle args,
                                       nb::handle kwargs) {
  std::vector<nb::object> values(parameters.size());
  const auto given = static_cast<size_t>(PyTuple_GET_SIZE(args.ptr()));
  if (given > parameters.size() || (given > 0 && !parameters[given - 1].positional)) {
    refuse(parameters, fmt("{} positional arguments are too many", given));
  }
  for (size_t i = 0; i < given; ++i) values[i] = nb::borrow(PyTuple_GET_ITEM(args.ptr(), i));
  if (kwargs) {
    for (const auto [name, value] : nb::borrow<nb::dict>(kwargs)) {
      bind_keyword(parameters, name, value, values);
    }
  }
  for (size_t i = given; i < values.size(); ++i) {
    if (!values[i]) values[i] = parameters[i].default_in(function);
    if (!values[i]) {
      refuse(parameters, fmt("the argument '{}' is missing", view_of(parameters[i].name)));
    }
  }
  return values;
}

}  // namespace deuteron::python
