// Python's operators, subscripts and attributes, on values of every kind.
#pragma once

#include <string>
#include <string_view>

#include "frontend/context.h"

namespace deuteron::frontend {

/// `bool(value)`: a scalar on the host or on the device.
Value truth(Context& context, const Value& value);

/// Operators are spelt as in Python.
Value unary(Context& context, std::string_view op, const Value& operand);
Value binary(Context& context, std::string_view op, const Value& a, const Value& b);
Value compare(Context& context, std::string_view op, const Value& a, const Value& b);

/// The new value of `a` after `a op= b`.
Value update(Context& context, std::string_view op, const Value& a, const Value& b);

Value get_item(Context& context, const Value& object, const Value& index);
void set_item(Context& context, const Value& object, const Value& index, const Value& item);

/// A property or a method of anything but a `Foreign`.
Value get_attribute(Context& context, const Value& object, const std::string& name);

}  // namespace deuteron::frontend
