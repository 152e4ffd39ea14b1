// What the builtins that compute on device tensors share.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/arithmetic.h"
#include "frontend/builtins.h"

namespace deuteron::frontend {

using Terms = std::vector<Term>;

/// In host code the result leaves the call to Python, whatever its arguments are.
BuiltinTable::Implementation on_device(BuiltinTable::Implementation implementation);

/// Adds device functions. Each method also gets its in-place form, such as `add_`, which gives the
/// new value of its tensor.
void add_elementwise(BuiltinTable& table, std::string_view names,
                     const BuiltinTable::Implementation& implementation);

/// A number or a tensor as a tensor, so that a formula over it runs on the device.
Term input_of(Call& call, const Value& input);

Term or_default(Call& call, const Value& value, double fallback);

const std::string& text_of(const Context& context, const Value& value, std::string_view what);

DType require_floats(const Call& call, DType dtype);

/// Applies a formula in float32 or float64, and rounds once to the inputs' common float dtype.
Value in_floats(Call& call, const Values& inputs, const std::function<Term(const Terms&)>& formula);

/// Checks the constraints and the operand numbers of an `Assembly` op.
void check_assembly(const Context& context, const ir::Op* op);

void add_formula_builtins(BuiltinTable& table);
void add_math_formulas(BuiltinTable& table);
void add_activation_builtins(BuiltinTable& table);
void add_statistics_builtins(BuiltinTable& table);
void add_product_builtins(BuiltinTable& table);
void add_sorting_builtins(BuiltinTable& table);

}  // namespace deuteron::frontend
