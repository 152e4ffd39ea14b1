// What the pointwise ops compute, one element at a time. Constant folding and the interpreter share
// it, so they cannot disagree.
#pragma once

#include "ir/ir.h"

namespace deuteron::ir {

/// A `Cast`. Floats round toward zero into integers; one that the type cannot hold gives an
/// unspecified value.
Number convert(Number value, DType from, DType to);

/// A `Bitcast`. Which NaN a NaN is, is not kept.
Number reinterpret(Number value, DType from, DType to);

/// Any other pointwise op. `dtype` is that of its last operand; operands past its arity are unused.
Number evaluate(OpKind kind, DType dtype, Number a, Number b = {}, Number c = {});

}  // namespace deuteron::ir
