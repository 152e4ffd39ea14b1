// The pointwise ops of the tile IR, in arith and math. None leaves poison behind.
#pragma once

#include "mlir/writer.h"

namespace deuteron::mlir {

/// Not from or to the 8-bit floats.
Text convert(Writer& out, const Text& x, DType from, DType to);

/// The same bits.
Text reinterpret(Writer& out, const Text& x, DType from, DType to);

/// Any but a conversion. `dtype` is that of the last operand.
Text apply(Writer& out, ir::OpKind kind, DType dtype, const Texts& x, const Loc& loc = {});

}  // namespace deuteron::mlir
