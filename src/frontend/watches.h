// Globals and attributes are looked up before the plan runs, but a call back may change them. So
// where one is read after a call back, the plan makes sure that it is still the same.
#pragma once

#include <string>
#include <string_view>

#include "frontend/frontend.h"

namespace deuteron::frontend {

class Host;
struct Value;

/// A watch is a `plan::Callback` with one of these for its expression, and a handle and a name for
/// its operands. The first to run takes note of what they lead to, and the others compare with it.
constexpr std::string_view kWatchGlobal = "<global>";
constexpr std::string_view kWatchAttribute = "<attribute>";

inline bool is_watch(const plan::Callback& callback) {
  return callback.expression == kWatchGlobal || callback.expression == kWatchAttribute;
}

/// Compiles again unless watches are on, since a loop may have read something already.
void expect_call_backs(const Host& host);

/// The code reads `value` here.
void watch(Host& host, std::string_view kind, const Object& owner, const std::string& name,
           const Value& value);

/// Drops the watches that no call back can have affected, and starts `body` with the others.
void settle_watches(plan::Block& body);

}  // namespace deuteron::frontend
