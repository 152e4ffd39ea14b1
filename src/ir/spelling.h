// What the text form leaves unsaid. The printer omits exactly what the parser fills in.
#pragma once

#include <optional>
#include <vector>

#include "ir/ir.h"

namespace deuteron::ir {

/// The place of `axis` among `axes`, if it occurs exactly once.
std::optional<int> only_place_of(const Axis* axis, const std::vector<Axis*>& axes);

/// The `dims` of a broadcast that matches axes by identity, unless that is ambiguous.
std::optional<Ints> dims_by_identity(const std::vector<Axis*>& from, const std::vector<Axis*>& to);

/// The strides of a row-major tensor, if the sizes that they depend on are constants.
std::optional<Ints> row_major_strides(const std::vector<Value*>& sizes);

}  // namespace deuteron::ir
