// The typing rules of TTIR. What passes them cannot trip the importer.
#pragma once

#include <optional>
#include <vector>

#include "triton/ttir.h"

namespace deuteron::triton {

/// The types that an op's text lists, before and after its `->` or `to`. Most ops abbreviate them.
struct Spelling {
  std::vector<Type> inputs;
  std::optional<std::vector<Type>> outputs;
};

/// Checks an op, sets its `constant` and `numbers`, and gives the types of its results.
std::vector<Type> infer_results(const Function& function, Op& op, const Spelling& spelling);

/// Checks that each block ends in a branch or a return, and what those pass.
void check_exits(const Function& function);

std::vector<Type> types_of(const Function& function, const Ids& ids);

/// Throws a type error at `op` unless the lists are equal.
void require_types(const Op& op, std::string_view what, const std::vector<Type>& found,
                   const std::vector<Type>& wanted);

}  // namespace deuteron::triton
