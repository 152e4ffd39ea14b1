// Environment variables that are on or off.
#pragma once

namespace deuteron {

/// The value of `name`, else of `fallback`, else off. An empty variable counts as unset, and one
/// that is no 1, 0, true, false, yes, no, on or off throws `Config`.
bool read_switch(const char* name, const char* fallback = nullptr);

}  // namespace deuteron
