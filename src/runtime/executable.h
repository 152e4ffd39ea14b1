// A kernel that is ready to run, whatever the back end.
#pragma once

#include <optional>

#include "ir/plan.h"

namespace deuteron {

class Executable {
 public:
  virtual ~Executable() = default;

  /// On a GPU this queues the kernel on `stream`, a `CUstream`; elsewhere it runs it to its end and
  /// ignores `stream`. Several threads may call it at once. Only the interpreter warns.
  virtual std::optional<plan::Warning> launch(const ir::Arguments& arguments, void* stream) = 0;
};

}  // namespace deuteron
