// The formulas of `ir::LogSumExp` as pointwise ops, for the passes that take one apart.
#pragma once

#include "ir/rewrite.h"

namespace deuteron {

/// The weights of `scores`, which are those of `op` or have lost its dimension, measured from
/// `top`.
ir::Value* spell_weights(ir::Builder& builder, ir::LogSumExp op, ir::Value* scores, ir::Value* top);

/// The `rescale` of a running `op` that arrives at `top`.
ir::Value* spell_rescale(ir::Builder& builder, ir::LogSumExp op, ir::Value* top);

/// `scale * scores`.
ir::Value* spell_scaled(ir::Builder& builder, ir::LogSumExp op, ir::Value* scores);

/// Appends plain ops that do what the op does, and gives its results their stand-ins.
void expand_log_sum_exp(ir::LogSumExp view, ir::Builder& b, ir::ValueMap& map);

}  // namespace deuteron
