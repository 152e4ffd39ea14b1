// Attributes that may be missing, and what they tell of an object.
#pragma once

#include <optional>
#include <string>

#include "frontend/context.h"

namespace deuteron::frontend {

/// A property, a field or a method of any value.
std::optional<Value> find_attribute(Context& context, const Value& object, const std::string& name);

/// The module of a class or a function from outside, and its dotted path; or empty strings.
std::string module_of(Context& context, const Value& object);
std::string path_of(Context& context, const Value& object);

/// `functools.partial(callee, *arguments, **keywords)`.
Value bind_arguments(const Value& callee, Values arguments, const Keywords& keywords = {});
inline constexpr const char* kBoundCall = "partial.__call__";

}  // namespace deuteron::frontend
