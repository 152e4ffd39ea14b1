// The names of the plan's scalar arithmetic, which all of the front end uses.
#pragma once

#include "ir/plan_arithmetic.h"

namespace deuteron::frontend {

using ir::DType;
using ir::OpKind;
using plan::apply;
using plan::as_int;
using plan::at_most;
using plan::boolean;
using plan::both;
using plan::cast;
using plan::choose;
using plan::constant;
using plan::equal;
using plan::Expr;
using plan::ExprKind;
using plan::integer;
using plan::is_constant;
using plan::larger;
using plan::less;
using plan::negation;
using plan::product;
using plan::real;
using plan::slot_expr;
using plan::smaller;
using plan::trip_count;

}  // namespace deuteron::frontend
