// A launch plan as one module of upstream MLIR; docs/mlir.md describes it.
#pragma once

#include <string>
#include <vector>

#include "ir/plan.h"

namespace deuteron::mlir {

/// `block_sizes` are as in `Config`, with none left open that the plan's host code reads.
std::string export_plan(const plan::Plan& plan, const std::vector<int64_t>& block_sizes);

}  // namespace deuteron::mlir
