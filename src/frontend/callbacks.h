// Host operations that the plan cannot express, handed back to Python.
#pragma once

#include <functional>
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

  /// If it is an operator: the same on other operands, so that a generated kernel can apply it.
  std::function<Value(const Values&)> compute;
};

using plan::operand_name;

/// Adds a call back to the plan and gives its result. Gives nothing if the operands cannot be
/// passed, or there is no Python.
std::optional<Value> call_python(Context& context, Environment& environment,
                                 const PythonCode& code);

}  // namespace deuteron::frontend
