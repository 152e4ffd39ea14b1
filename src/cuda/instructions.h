// The definitions of the prelude's functions whose PTX varies with their template arguments.
#pragma once

#include <cstdint>
#include <string>

#include "ir/dtype.h"

namespace deuteron::cuda {

struct Instruction {
  std::string name;  // With its template arguments.
  std::string definition;
};

Instruction tma_load_instruction(int rank);
Instruction tma_load_once_instruction(int rank);
Instruction tma_multicast_instruction(int rank);
Instruction tma_store_instruction(int rank, bool adds);

/// Adds `words` words of f32 or of pairs of 16-bit floats to global memory, atomically.
Instruction vector_sum_instruction(ir::DType dtype, int64_t words);

/// The name in `Operands`.
std::string operand_name(ir::DType dtype);

Instruction mma_instruction(ir::DType dtype);
Instruction wgmma_instruction(ir::DType dtype, int64_t columns, bool a_in_registers,
                              bool transpose_a, bool transpose_b);

}  // namespace deuteron::cuda
