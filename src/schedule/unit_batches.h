#pragma once

#include "ir/ir.h"
#include "schedule/config.h"

namespace deuteron {

/// Makes batched dots plain ones where the batch's block is 1, or is left open: the tensor cores
/// take no batch, so every schedule would pick 1. `orient_dots` and the cost model then see their
/// chains as they will run.
void drop_unit_batches(ir::Kernel& kernel, const Config& config);

}  // namespace deuteron
