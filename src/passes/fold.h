// Local identities of the ops that have one result, loops and branches apart.
#pragma once

#include "ir/builder.h"

namespace deuteron {

/// A simpler value that equals the result of `op`, with `builder` placed just before `op`; or null.
/// It may be a scalar where the result is a tile, and then stands for every lane.
ir::Value* fold(ir::Op* op, ir::Builder& builder);

constexpr bool is_commutative(ir::OpKind kind) {
  using enum ir::OpKind;
  return kind == Add || kind == Mul || kind == Max || kind == Min || kind == And || kind == Or ||
         kind == Xor || kind == Eq || kind == Ne;
}

/// The scalar that `value` repeats in every lane, or else `value` itself.
ir::Value* without_splat(ir::Value* value);

/// Whether `value` is a constant, or a splat of one, that equals `number`.
bool is_constant(ir::Value* value, double number);

}  // namespace deuteron
