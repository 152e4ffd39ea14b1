// Leaves a module's entry with nothing but structured control flow.
#pragma once

#include "triton/ttir.h"

namespace deuteron::triton {

/// The entry as one block, whose yields are its results. Calls are inlined, branches become `if`s,
/// and a reduction of a whole tile becomes one for each of its dimensions.
Function flatten(const Module& module);

}  // namespace deuteron::triton
