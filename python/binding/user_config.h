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

  /// Throws if a field that the plan takes as a tunable is no number.
  void check_tunables(const plan::Plan& plan) const;

  nb::object object;
  Config schedule;
  std::map<std::string, frontend::Object> tunables;  // The fields that are numbers.
};

}  // namespace deuteron::python
