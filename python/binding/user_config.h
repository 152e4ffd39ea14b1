// A `deuteron.Config`, as the compiler reads it.
#pragma once

#include <map>
#include <string>

#include "frontend/frontend.h"
#include "objects.h"
#include "schedule/config.h"

namespace deuteron::python {

struct UserConfig {
  explicit UserConfig(nb::handle config);

  nb::object object;
  Config schedule;
  Launches launches;
  Launches backward_launches;
  std::map<std::string, frontend::Object> tunables;  // Opaque unless a number or text.
};

}  // namespace deuteron::python
