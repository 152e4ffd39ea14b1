#include "ir/plan.h"

#include "ir/prelude_python.h"
#include "support/format_spec.h"

namespace deuteron::plan {
namespace {

using ir::DType;
using ir::OpKind;

struct Place {
  const Loc& loc;

  [[noreturn]] void fail(std::string_view what) const {
    throw Error(Code::HostCode, loc, what).help("test the operands first, or pass other arguments");
  }
  [[noreturn]] void fail_domain(double value, OpKind op) const {
    fail(fmt("{} is outside the domain of {}", value, op));
  }
  [[noreturn]] void fail_integer(double value) const {
    fail(fmt("{} cannot become an integer", value));
  }
};

bool compare(OpKind op, const Number& a, const Number& b) {
  if (op == OpKind::Eq) return a == b;
  if (op == OpKind::Ne) return a != b;
  return op == OpKind::Lt ? a < b : a <= b;
}

Number cast(const Number& number, DType type, const Loc& loc) {
  const double real = std::visit([](auto n) { return static_cast<double>(n); }, number);
  if (type == DType::F64) return real;
  if (type == DType::Bool) return int64_t{real != 0};
  if (std::holds_alternative<int64_t>(number)) return number;
  return python::truncated(real, Place{loc});
}

Number apply(const Expr& expr, const std::vector<Number>& slots, const Loc& loc) {
  const Number a = evaluate(expr.operands[0], slots, loc);
  if (expr.op == OpKind::Select) {
    return evaluate(expr.operands[std::get<int64_t>(a) != 0 ? 1 : 2], slots, loc);
  }
  if (expr.op == OpKind::Not && expr.type == DType::Bool) return std::get<int64_t>(a) ^ 1;
  const Number b = expr.operands.size() > 1 ? evaluate(expr.operands[1], slots, loc) : a;
  if (ir::is_comparison(expr.op)) return int64_t{compare(expr.op, a, b)};
  if (expr.type == DType::F64) {
    return python::apply_float(expr.op, std::get<double>(a), std::get<double>(b), Place{loc});
  }
  return python::apply_int(expr.op, std::get<int64_t>(a), std::get<int64_t>(b), Place{loc});
}

}  // namespace

bool Expr::operator==(const Expr& other) const {
  return kind == other.kind && type == other.type && constant == other.constant &&
         slot == other.slot && op == other.op && operands == other.operands;
}

Number evaluate(const Expr& expr, const std::vector<Number>& slots, const Loc& loc) {
  switch (expr.kind) {
    case ExprKind::Constant:
      return expr.constant;
    case ExprKind::Slot:
      return slots[expr.slot];
    case ExprKind::Cast:
      return cast(evaluate(expr.operands[0], slots, loc), expr.type, loc);
    case ExprKind::Apply:
      return apply(expr, slots, loc);
    case ExprKind::BitLength:
      return python::bit_length(evaluate_int(expr.operands[0], slots, loc));
    case ExprKind::NextPowerOfTwo:
      return python::power_of_two_from(evaluate_int(expr.operands[0], slots, loc), Place{loc});
  }
  internal_error("unknown kind of plan expression");
}

int64_t evaluate_int(const Expr& expr, const std::vector<Number>& slots, const Loc& loc) {
  return std::get<int64_t>(evaluate(expr, slots, loc));
}

std::string operand_name(size_t index) { return fmt("__operand{}", index); }

std::string message_of(const Check& check, const std::vector<Number>& slots) {
  std::string text;
  for (const auto& piece : check.message) {
    const auto* field = std::get_if<Field>(&piece);
    if (field == nullptr) {
      text += std::get<std::string>(piece);
    } else if (field->value.type == DType::F64) {
      text +=
          format_float(std::get<double>(evaluate(field->value, slots)), field->spec).value_or("");
    } else if (field->value.type == DType::Bool && field->spec.empty()) {
      text += evaluate_int(field->value, slots) != 0 ? "True" : "False";
    } else {
      text += format_int(evaluate_int(field->value, slots), field->spec).value_or("");
    }
  }
  return text;
}

Error error_of(const Check& check, const std::vector<Number>& slots, const Loc& loc) {
  return Error(check.code, loc, message_of(check, slots))
      .help(check.help.empty() ? "change this line, or call the kernel with arguments that suit it"
                               : check.help);
}

}  // namespace deuteron::plan
