// Types, constants and pointwise ops as C++ text, in the prelude's terms.
#pragma once

#include <string>
#include <vector>

#include "ir/ir.h"

namespace deuteron::cpu {

/// The type of `lanes` lanes in registers: "f32", "Vec<f32, 16>", "Mask<16>".
std::string register_type(ir::DType dtype, int lanes = 1);

/// The type of an element in memory.
std::string memory_type(ir::DType dtype);

/// Between the two types, which differ for bools.
std::string from_memory(ir::DType dtype, const std::string& x);
std::string to_memory(ir::DType dtype, const std::string& x);

std::string literal(ir::DType dtype, ir::Number number);

/// The operands are all scalars or all vectors, and bind as tightly as a name does.
std::string pointwise_expression(const ir::Op* op, const std::vector<std::string>& operands);

/// One lane of an atomic, which gives the old value. `values` are (value) or (expected, value).
std::string atomic_expression(const ir::Op* op, const std::string& address,
                              const std::vector<std::string>& values);

}  // namespace deuteron::cpu
