// Values as C++ source.
#pragma once

#include <string>
#include <string_view>

#include "ir/plan.h"

namespace deuteron::exporter {

/// A string literal that holds any bytes.
std::string string_literal(std::string_view bytes);

std::string literal(const ir::Number& number);

/// A `Type` of the prelude.
std::string type_text(ir::DType dtype);

/// `hint` without what an identifier cannot have, and changed if C++ has another use for it.
std::string identifier(std::string_view hint);

/// The `Place` of the prelude, for errors.
std::string place_text(const Loc& loc);

/// An expression over the prelude's `Frame` called `frame`, whose faults go to `place`.
std::string expression(const plan::Expr& expr);

/// Sets a scalar slot of `frame`.
std::string assignment(int slot, ir::DType type, std::string_view value);

}  // namespace deuteron::exporter
