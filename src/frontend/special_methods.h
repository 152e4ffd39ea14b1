// The special methods, such as `__add__`, of named tuples and of the objects that a kernel makes.
#pragma once

#include <optional>
#include <string_view>

#include "frontend/context.h"

namespace deuteron::frontend {

inline bool is_instance(const Value& value) {
  return value.is<Sequence>() && value.get<Sequence>().kind == Sequence::Kind::Instance;
}

/// A member of the class of a named tuple or an instance.
std::optional<Value> class_member(Context& context, const Value& object, const std::string& name);

/// `object.__name__(*arguments)`. Nothing if the class has no source for it, or if it declines.
std::optional<Value> call_special(Context& context, const Value& object, std::string_view name,
                                  Values arguments = {});

/// `a op b` by the method of `a`, or else by the reflected one of `b`.
std::optional<Value> call_operator(Context& context, std::string_view op, const Value& a,
                                   const Value& b);

/// `a op= b` by a method that is made for it.
std::optional<Value> call_update(Context& context, std::string_view op, const Value& a,
                                 const Value& b);

}  // namespace deuteron::frontend
