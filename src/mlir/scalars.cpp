#include "mlir/scalars.h"

#include <map>

namespace deuteron::mlir {
namespace {

using ir::OpKind;
using enum ir::OpKind;

class Arithmetic {
 public:
  Arithmetic(Writer& out, DType dtype) : out_(out), dtype_(dtype), type_(type_name(dtype)) {}

  Text op(std::string_view name, const Texts& x) {
    return out_.value("{} {} : {}", name, join(x), type_);
  }
  Text select(const Text& test, const Text& yes, const Text& no) {
    return op("arith.select", {test, yes, no});
  }

  Text compare(OpKind kind, const Text& a, const Text& b) {
    const bool is_float = ir::is_float(dtype_);
    const char* family = is_float                    ? (kind == Ne ? "u" : "o")
                         : kind == Eq || kind == Ne  ? ""
                         : ir::is_signed_int(dtype_) ? "s"
                                                     : "u";
    return out_.value("arith.cmp{} {}{}, {}, {} : {}", is_float ? "f" : "i", family, kind, a, b,
                      type_);
  }

  Text on_floats(OpKind kind, const Texts& x, const Loc& loc) {
    static const std::map<OpKind, const char*> kNames{
        {Neg, "arith.negf"},     {Abs, "math.absf"},      {Round, "math.roundeven"},
        {Add, "arith.addf"},     {Sub, "arith.subf"},     {Mul, "arith.mulf"},
        {Div, "arith.divf"},     {Pow, "math.powf"},      {Fmod, "arith.remf"},
        {Fmax, "arith.maxnumf"}, {Fmin, "arith.minnumf"}, {Max, "arith.maximumf"},
        {Min, "arith.minimumf"}};
    if (kind == Lgamma) throw refusal(loc, "lgamma");
    if (kind == FloorDiv || kind == Mod) return divide_floats(kind, x[0], x[1]);
    return op(kNames.contains(kind) ? kNames.at(kind) : fmt("math.{}", kind), x);
  }

  Text on_integers(OpKind kind, const Texts& x, const Loc& loc) {
    const bool is_signed = ir::is_signed_int(dtype_);
    if (dtype_ == DType::Bool && (kind == Add || kind == Neg))
      return kind == Add ? op("arith.ori", x) : x[0];
    // clang-format off
    switch (kind) {
      case Neg: return op("arith.subi", {number(0), x[0]});
      case Abs: return is_signed ? op("math.absi", x) : x[0];
      case Not: return op("arith.xori", {x[0], number(-1)});
      case Add: case Sub: case Mul: case And: case Or: case Xor: return op(fmt("arith.{}i", kind), x);
      case Max: case Min: return op(fmt("arith.{}{}i", kind, is_signed ? "s" : "u"), x);
      case FloorDiv: case Mod: return divide_integers(kind, x[0], x[1]);
      case Shl: case Shr: return shift(kind, x[0], x[1]);
      default: throw refusal(loc, fmt("{} of integers", kind));
    }
    // clang-format on
  }

 private:
  Text number(int64_t n) { return out_.constant(dtype_, n); }
  Text logic(std::string_view name, const Text& a, const Text& b) {
    return out_.value("arith.{}i {}, {} : i1", name, a, b);
  }

  /// Whether a truncated quotient is one too large.
  Text rounds_down(const Text& rest, const Text& divisor) {
    const Text zero = number(0);
    const Text rest_is_negative = compare(Lt, rest, zero);
    const Text signs_differ = logic("xor", rest_is_negative, compare(Lt, divisor, zero));
    return logic("and", signs_differ, compare(Ne, rest, zero));
  }

  Text divide_floats(OpKind kind, const Text& a, const Text& b) {
    const Text rest = op("arith.remf", {a, b});
    const Text is_off = rounds_down(rest, b);
    if (kind == Mod) return select(is_off, op("arith.addf", {rest, b}), rest);
    const Text whole = op("math.roundeven", {op("arith.divf", {op("arith.subf", {a, rest}), b})});
    const Text floor = select(is_off, op("arith.subf", {whole, number(1)}), whole);
    const Text by_zero = compare(Eq, b, number(0));
    return select(by_zero, op("arith.divf", {a, b}), floor);
  }

  Text divide_integers(OpKind kind, const Text& a, const Text& b) {
    const bool is_signed = ir::is_signed_int(dtype_);
    const Text zero = number(0);
    const Text one = number(1);
    Text traps = compare(Eq, b, zero);
    if (is_signed) traps = logic("or", traps, compare(Eq, b, number(-1)));
    const Text divisor = select(traps, one, b);
    const Text rest = op(is_signed ? "arith.remsi" : "arith.remui", {a, divisor});
    const Text is_off = rounds_down(rest, divisor);
    if (kind == Mod) return select(is_off, op("arith.addi", {rest, divisor}), rest);
    const Text quotient = op(is_signed ? "arith.divsi" : "arith.divui", {a, divisor});
    const Text floor = select(is_off, op("arith.subi", {quotient, one}), quotient);
    return select(traps, op("arith.muli", {a, b}), floor);
  }

  Text shift(OpKind kind, const Text& x, const Text& count) {
    const Text last = number(8 * ir::size_bytes(dtype_) - 1);
    const Text limited = op("arith.minui", {count, last});
    if (kind == Shr && ir::is_signed_int(dtype_)) return op("arith.shrsi", {x, limited});
    const Text shifted = op(kind == Shl ? "arith.shli" : "arith.shrui", {x, limited});
    const Text zero = number(0);
    return select(compare(Eq, count, limited), shifted, zero);
  }

  Writer& out_;
  DType dtype_;
  Text type_;
};

Text cast(Writer& out, std::string_view name, const Text& x, DType from, DType to) {
  return out.value("arith.{} {} : {} to {}", name, x, type_name(from), type_name(to));
}

}  // namespace

Text convert(Writer& out, const Text& x, DType from, DType to) {
  if (type_name(from) == type_name(to)) return x;
  if (to == DType::Bool)
    return Arithmetic(out, from).compare(Ne, x, out.constant(from, int64_t{0}));
  const bool widens = from == DType::Bool || ir::size_bytes(to) > ir::size_bytes(from);
  const bool is_signed = ir::is_signed_int(from);
  if (!ir::is_float(from) && !ir::is_float(to))
    return cast(out, !widens ? "trunci" : is_signed ? "extsi" : "extui", x, from, to);
  if ((ir::is_half(from) || ir::is_half(to)) && from != DType::F32 && to != DType::F32 &&
      from != DType::F64)
    return convert(out, convert(out, x, from, DType::F32), DType::F32, to);
  if (!ir::is_float(from)) return cast(out, is_signed ? "sitofp" : "uitofp", x, from, to);
  if (ir::is_float(to)) return cast(out, widens ? "extf" : "truncf", x, from, to);
  Arithmetic floats(out, from);
  const Text limit = out.constant(from, to == DType::U64 ? 0x1p64 : 0x1p63);
  const Text fits = floats.compare(Lt, floats.op("math.absf", {x}), limit);
  const Text safe = floats.select(fits, x, out.constant(from, 0.0));
  return convert(out, cast(out, to == DType::U64 ? "fptoui" : "fptosi", safe, from, DType::I64),
                 DType::I64, to);
}

Text reinterpret(Writer& out, const Text& x, DType from, DType to) {
  return type_name(from) == type_name(to) ? x : cast(out, "bitcast", x, from, to);
}

Text apply(Writer& out, OpKind kind, DType dtype, const Texts& x, const Loc& loc) {
  Arithmetic arithmetic(out, dtype);
  if (kind == Select) return arithmetic.select(x[0], x[1], x[2]);
  if (ir::is_comparison(kind)) return arithmetic.compare(kind, x[0], x[1]);
  return ir::is_float(dtype) ? arithmetic.on_floats(kind, x, loc)
                             : arithmetic.on_integers(kind, x, loc);
}

}  // namespace deuteron::mlir
