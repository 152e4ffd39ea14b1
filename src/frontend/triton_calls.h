// The ways in which a kernel runs Triton code; docs/triton.md describes them.
#pragma once

#include "frontend/builtins.h"
#include "frontend/triton_arguments.h"

namespace deuteron::frontend {

/// `function[index]`: a launch in host code, and one program in device code, still to be called.
Value index_triton_function(const TritonFunction& function, const Value& index);

/// `function(...)`: a device function, or one program whose ids follow all its arguments.
Value call_triton_function(Context& context, const TritonFunction& function,
                           const Values& arguments, const Keywords& keywords);

/// Only the former. Constants are constexprs.
Value call_device_function(Context& context, const TritonFunction& function,
                           const Values& arguments, const Keywords& keywords);

}  // namespace deuteron::frontend
