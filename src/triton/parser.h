// Reads the text of TTIR, in the syntax of Triton 3.4 and later.
#pragma once

#include <memory>
#include <vector>

#include "triton/ttir.h"

namespace deuteron::triton {

using Sources = std::vector<std::shared_ptr<const Source>>;

/// The module has a public function, and is well typed but for its calls. An op whose `loc(...)`
/// names one of `origins` gets its place there, and any other its place in the text.
Module parse_module(const std::shared_ptr<const Source>& text, const Sources& origins = {});

}  // namespace deuteron::triton
