// Values as text, for f-strings and the messages of assertions.
#pragma once

#include <string_view>

#include "frontend/context.h"

namespace deuteron::frontend {

/// Appends `str(value)`.
void append_text(Message& message, const Value& value);

/// Appends a field of an f-string. `format` is what follows its expression, as in `!r:>8`.
void append_field(Context& context, Message& message, const Value& value, std::string_view format);

/// `repr(value)`, or a description of a value that has run-time parts.
std::string repr(const Value& value);

/// A string, if need be by specialising the kernel on the numbers in it.
std::string static_text(Context& context, const Value& value);

/// `format.format(*arguments, **keywords)`.
Value brace_format(Context& context, const std::string& format, const Values& arguments,
                   const Keywords& keywords);

/// `format % arguments`.
Value percent_format(Context& context, const std::string& format, const Value& arguments);

/// A plain string, if the message has no run-time part.
Value simplest_form(const Message& message);

}  // namespace deuteron::frontend
