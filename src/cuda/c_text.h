// Pieces of CUDA C++ as text: literals, pointwise expressions and index arithmetic.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "ir/ir.h"

namespace deuteron::cuda {

/// A narrow float is held as its bits, a u16.
std::string c_type(ir::DType dtype);

std::string literal(ir::DType dtype, ir::Number number);

/// An expression that needs no brackets around it. `operands` need none either.
std::string pointwise_text(ir::OpKind kind, ir::DType operand, ir::DType result,
                           const std::vector<std::string>& operands, bool fast_math);

/// `text`, in brackets unless it is one name, number, call or subscript.
std::string atom(const std::string& text);

/// The terms that are not "0", added up.
std::string sum_text(const std::vector<std::string>& terms);

std::string times_text(const std::string& text, int64_t factor);

/// Reads `index` in `digits`, and adds up each digit times its weight.
std::string digits_text(const ir::Digits& digits, const std::string& index,
                        const std::function<int64_t(const ir::Digit&)>& weight);

/// What `index`, read in `digits`, adds to the coordinate `dim`.
std::string coordinate_text(const ir::Digits& digits, int dim, const std::string& index);

}  // namespace deuteron::cuda
