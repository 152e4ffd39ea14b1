#include "passes/expand_fp8_casts.h"

#include <bit>
#include <cmath>

#include "ir/evaluate.h"
#include "ir/rewrite.h"

namespace deuteron {
namespace {

using ir::DType;
using ir::Value;
using enum ir::OpKind;

constexpr int64_t kSignCode = 0x80;
constexpr int64_t kNanCode = 0x7F;

/// Converts between an 8-bit float and f32 or f64. Codes and bits are held in signed integers of
/// the wide float's size. No step depends on subnormal wide floats, which a target may flush.
class Converter {
 public:
  Converter(ir::Builder& builder, DType narrow, DType wide)
      : builder_(builder),
        narrow_(narrow),
        wide_(wide),
        whole_(wide == DType::F64 ? DType::I64 : DType::I32),
        first_normal_code_(code_of(2) - code_of(1)),
        shift_(std::countr_zero(static_cast<uint64_t>(binade() / first_normal_code_))),
        rebias_((bits_of(1) >> shift_) - code_of(1)) {}

  Value* widen(Value* x) {
    Value* code = builder_.cast(builder_.bitcast(x, DType::U8), whole_);
    Value* size = with(And, code, kSignCode - 1);
    Value* normal = with(Shl, with(Add, size, rebias_), shift_);
    Value* subnormal = to_bits(op(Mul, builder_.cast(size, wide_), real(value_of(1))));
    Value* bits = select(with(Lt, size, first_normal_code_), subnormal, normal);
    const int64_t largest = code_of(HUGE_VAL);
    Value* special = integer(bits_of(NAN));
    if (std::isinf(value_of(largest + 1))) {
      special = select(with(Eq, size, largest + 1), integer(bits_of(HUGE_VAL)), special);
    }
    bits = select(with(Le, size, largest), bits, special);
    Value* sign = with(Shl, with(And, code, kSignCode), sign_distance());
    return builder_.bitcast(op(Or, bits, sign), wide_);
  }

  Value* narrow(Value* x) {
    Value* bits = to_bits(x);
    Value* size = with(And, bits, ~bits_of(-0.0));
    Value* clamped = with(Min, size, bits_of(value_of(code_of(HUGE_VAL))));
    Value* code = select(with(Lt, clamped, bits_of(value_of(first_normal_code_))),
                         subnormal_code(clamped), normal_code(clamped));
    code = op(Or, code, with(And, with(Shr, bits, sign_distance()), kSignCode));
    code = select(with(Le, size, bits_of(HUGE_VAL)), code, integer(kNanCode));
    return builder_.bitcast(builder_.cast(code, DType::U8), narrow_);
  }

 private:
  /// Adding just under half a step, and the last bit that is kept, rounds ties to even.
  Value* normal_code(Value* bits) {
    Value* is_odd = with(And, with(Shr, bits, shift_), 1);
    Value* rounded = op(Add, with(Add, bits, (int64_t{1} << (shift_ - 1)) - 1), is_odd);
    return with(Sub, with(Shr, rounded, shift_), rebias_);
  }

  /// The adder rounds, when the other term's last place is the step between subnormals.
  Value* subnormal_code(Value* bits) {
    const double anchor = value_of(1) * static_cast<double>(binade());
    Value* sum = op(Add, builder_.bitcast(bits, wide_), real(anchor));
    return with(Sub, to_bits(sum), bits_of(anchor));
  }

  int64_t code_of(double value) const { return ir::narrow_bits(narrow_, value); }
  double value_of(int64_t code) const {
    return ir::narrow_value(narrow_, static_cast<uint16_t>(code));
  }
  int64_t bits_of(double value) const {
    return std::get<int64_t>(ir::reinterpret(value, wide_, whole_));
  }
  /// How many wide floats lie between two powers of two.
  int64_t binade() const { return bits_of(2) - bits_of(1); }
  int64_t sign_distance() const { return int64_t{8} * (size_bytes(wide_) - 1); }

  Value* integer(int64_t number) { return builder_.kernel().constant(whole_, number); }
  Value* real(double number) { return builder_.kernel().constant(wide_, number); }
  Value* to_bits(Value* x) { return builder_.bitcast(x, whole_); }
  Value* op(ir::OpKind kind, Value* x, Value* y) { return builder_.pointwise(kind, {x, y}); }
  Value* with(ir::OpKind kind, Value* x, int64_t y) { return op(kind, x, integer(y)); }
  Value* select(Value* condition, Value* yes, Value* no) {
    return builder_.pointwise(Select, {condition, yes, no});
  }

  ir::Builder& builder_;
  DType narrow_;
  DType wide_;
  DType whole_;
  int64_t first_normal_code_;
  int shift_;       // How many more bits the wide fraction has.
  int64_t rebias_;  // What a normal code lacks to be the leading bits of the wide float.
};

Value* spell_cast(ir::Builder& builder, Value* x, DType to) {
  if (ir::is_fp8(x->dtype())) x = Converter(builder, x->dtype(), DType::F32).widen(x);
  if (!ir::is_fp8(to)) return builder.cast(x, to);
  const DType wide = x->dtype() == DType::F64 ? DType::F64 : DType::F32;  // To round only once.
  return Converter(builder, to, wide).narrow(builder.cast(x, wide));
}

}  // namespace

void expand_fp8_casts(ir::Kernel& kernel) {
  ir::rewrite(kernel, [](ir::Op* op, ir::Builder& builder, ir::ValueMap& map) {
    if (op->kind != Cast) return false;
    const ir::Type& type = op->result()->type;
    if (!ir::is_fp8(op->operands[0]->dtype()) && !ir::is_fp8(type.dtype)) return false;
    Value* result = spell_cast(builder, op->operands[0], type.dtype);
    if (result->type != type)
      result = builder.value(Broadcast, {result}, type, {{"dims", ir::Ints{}}});
    result->name = op->result()->name;
    map.set(op->result(), result);
    return true;
  });
}

}  // namespace deuteron
