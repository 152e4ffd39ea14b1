// Host operations that the plan cannot express, handed back to Python.
#pragma once

#include <optional>
#include <string>

#include "frontend/context.h"

namespace deuteron::frontend {

/// A Python expression in which `operand_name(i)` stands for `operands[i]`.
struct PythonCode {
  std::string expression;
  Values operands;
  bool is_discarded = false;  // It runs for its effect alone.
  bool is_in_place = false;   // It writes to its first operand, a tensor.
};

std::string operand_name(size_t index);

/// Adds a call back to the plan and gives its result: a new tensor or a number. Gives nothing if
/// the operands cannot be passed, or the result's type and shape cannot be foretold.
std::optional<Value> call_python(Context& context, Environment& environment,
                                 const PythonCode& code);

}  // namespace deuteron::frontend
