#include "user_config.h"

namespace deuteron::python {

UserConfig::UserConfig(nb::handle config) : object(nb::borrow(config)) {
  for (const nb::handle size : nb::getattr(config, "block_sizes")) {
    schedule.block_sizes.push_back(size.is_none() ? 0 : nb::cast<int64_t>(size));
  }
  const auto fields = nb::cast<nb::dict>(import_from("deuteron._config", "numeric_fields")(config));
  for (const auto [name, value] : fields) {
    using Kind = frontend::Object::Kind;
    if (PyFloat_Check(value.ptr())) {
      tunables[str_of(name)] = {.kind = Kind::Float, .number = PyFloat_AS_DOUBLE(value.ptr())};
      continue;
    }
    const int64_t number = PyLong_AsLongLong(value.ptr());
    schedule.hints[str_of(name)] = number;
    tunables[str_of(name)] = {.kind = PyBool_Check(value.ptr()) ? Kind::Bool : Kind::Int,
                              .number = number};
  }
}

void UserConfig::check_tunables(const plan::Plan& plan) const {
  for (const std::string& name : plan.user_tunables) {
    const nb::object value = object.attr("get")(to_python(name));
    if (value.is_none() || tunables.contains(name)) continue;
    throw Error(Code::Config, fmt("the config gives the tunable '{}' the value {}", name,
                                  view_of(nb::repr(value))))
        .help("give it an int, a float or a bool");
  }
}

}  // namespace deuteron::python
