// What names mean in a kernel that has no Python module round it.
#pragma once

#include <optional>
#include <string>

#include "frontend/frontend.h"

namespace deuteron {

/// The builtins, and `torch`, `F`, `dl`, `deuteron` and `math` as if they had been imported. None
/// of them can change, so they need no guards.
class StandardNames : public frontend::Environment {
 public:
  std::optional<frontend::Object> lookup(const frontend::Object& function,
                                         const std::string& name) override;
  std::optional<frontend::Object> attribute(const frontend::Object& object,
                                            const std::string& name) override;
  std::optional<frontend::Object> default_of(const frontend::Object& function,
                                             const std::string& name) override;
};

}  // namespace deuteron
