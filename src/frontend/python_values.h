// Values on their way to Python, as the operands of a call back or the result of a kernel.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "frontend/value.h"

namespace deuteron::frontend {

/// What a call back would get wrong too, since its operands lack what the front end lacks.
class BeyondPython : public Error {
 public:
  explicit BeyondPython(Error error) : Error(std::move(error)) {}
};

/// A Python expression for `value`, if there is one. The numbers, strings, dtypes, tensors and
/// objects in it are appended to `leaves`, and stand in it under their `plan::operand_name`.
std::optional<std::string> spell(const Value& value, Values& leaves);

/// The description of a function or another object that Python holds, or null.
const Object* python_object(const Value& value);

}  // namespace deuteron::frontend
