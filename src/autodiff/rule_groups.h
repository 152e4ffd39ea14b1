// The parts of `pull_back`, by the kind of op.
#pragma once

#include "autodiff/masked_gradient.h"
#include "autodiff/rules.h"

namespace deuteron::autodiff {

void pull_back_pointwise(const ir::Op* op, Sweep& sweep);

void pull_back_broadcast(const ir::Op* op, Sweep& sweep);
void pull_back_reshape(const ir::Op* op, Sweep& sweep);
void pull_back_extract(const ir::Op* op, Sweep& sweep);
void pull_back_sort(const ir::Op* op, Sweep& sweep);

void pull_back_reduce(const ir::Op* op, Sweep& sweep);
void pull_back_log_sum_exp(const ir::Op* op, Sweep& sweep);

/// Of a scan or a fold.
void pull_back_combination(const ir::Op* op, Sweep& sweep);

inline Term primal_of(ir::Value* value, Sweep& sweep) {
  return {&sweep.builder, sweep.primal(value)};
}

/// Of a value that has one.
inline MaskedGradient gradient_of(const ir::Value* value, Sweep& sweep) {
  return MaskedGradient::of(sweep.builder, sweep.gradient(value));
}

/// The number of valid lanes of an axis, with a mask or without.
inline Term lane_count(ir::Axis* axis, Sweep& sweep) {
  ir::Builder& builder = sweep.builder;
  ir::Value* valid = sweep.valid_lanes(axis);
  return {&builder,
          valid != nullptr ? valid : builder.block_size(axis, builder.kernel().index_dtype)};
}

}  // namespace deuteron::autodiff
