// Narrow numbers, several to a word: their conversions, and the left operands of `wgmma`.
#include <algorithm>
#include <bit>
#include <cmath>

#include "cuda/emitter.h"
#include "passes/integer_facts.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

/// Whether every lane of an f32 value is also a number of `dtype`.
bool is_exact(const Value* value, DType dtype) {
  while (value->is(OpKind::Broadcast) || value->is(OpKind::Reshape))
    value = value->def->operands[0];
  if (const auto constant = value->as_float()) return round_to(dtype, *constant) == *constant;
  return value->is(OpKind::Cast) && value->def->operands[0]->dtype() == dtype;
}

constexpr int kMostDepth = 12;
constexpr int kBf16StepBits = 133;  // The least bf16 is 2^-133.

/// A word with `bits` in both halves.
std::string twice(int64_t bits) { return fmt("{}u", (bits & 0xFFFF) * 0x10001); }

}  // namespace

/// Where the low `bits` bits of an integer tile come from, if each even slot and the next take them
/// from one byte. `is_shared` says that the two slots have become one on the way here.
std::optional<Emitter::Field> Emitter::field_of(const Value* x, int64_t bits, bool is_shared,
                                                int depth) const {
  const Op* op = x->def;
  if (op == nullptr || x->is_scalar() || !is_int(x->dtype()) || bits > 8 || depth > kMostDepth)
    return std::nullopt;
  const auto inner = [&](int i, int64_t more = 0) {
    return field_of(op->operands[i], bits + more, is_shared, depth + 1);
  };
  const auto constant = op->operands.size() == 2 ? op->operands[1]->as_int() : std::nullopt;
  std::optional<Field> field;
  if (op->kind == OpKind::Cast || op->kind == OpKind::Bitcast || op->kind == OpKind::Reshape ||
      (op->kind == OpKind::And && constant && (~*constant & ((1 << bits) - 1)) == 0)) {
    field = inner(0);
  } else if (op->kind == OpKind::Broadcast) {
    const Ints& dims = op->get<Ints>("dims");
    const Digits& slots = x->type.layout->slots;
    is_shared |=
        !slots.empty() && slots[0].size % 2 == 0 && std::ranges::count(dims, slots[0].dim) == 0;
    if (const auto source = inner(0)) {
      const auto at = [=](const Text& i) { return selected_slot(*x->type.layout, dims, i); };
      field = {[=](const Text& i) { return source->byte(at(i)); },
               [=](const Text& i) { return source->shift(at(i)); }};
    }
  } else if (op->kind == OpKind::Select) {
    const auto a = inner(1);
    const auto b = inner(2);
    if (a && b && a->byte("i") == b->byte("i")) {
      field = {a->byte, [=, this](const Text& i) {
                 return fmt("({} ? {} : {})", read(op->operands[0], i), a->shift(i), b->shift(i));
               }};
    }
  } else if (op->kind == OpKind::Shr) {
    // (x << left) >> right, as a signed field is taken, or with no left shift.
    const Value* source = op->operands[0];
    const Bounds right = known_bounds(op->operands[1]);
    const int64_t left =
        source->is(OpKind::Shl) ? source->def->operands[1]->as_int().value_or(0) : 0;
    if (left != 0) source = source->def->operands[0];
    const bool is_inside =
        left >= 0 && right.low >= left && right.high <= 8 * size_bytes(x->dtype()) - bits;
    if (const auto whole = is_inside
                               ? field_of(source, bits + right.high - left, is_shared, depth + 1)
                               : std::nullopt) {
      field = {whole->byte, [=, this](const Text& i) {
                 return fmt("({} + {} - {})", whole->shift(i), read(op->operands[1], i), left);
               }};
    }
  }
  if (field || !is_shared) return field;
  return Field{[=, this](const Text& i) { return fmt("u32(u8({}))", read(x, i)); },
               [](const Text&) { return "0"; }};
}

/// For a tile of integers that were cast to floats, and are few enough bits to be put straight into
/// the fraction of `dtype`: the word for a slot and the next. Else nothing.
Emitter::Formula Emitter::small_integer_pairs(const Value* value, DType dtype) const {
  if (value->is_scalar() || !value->is(OpKind::Cast)) return nullptr;
  const Value* x = value->def->operands[0];
  if (x->dtype() == DType::F32 || x->dtype() == dtype) return small_integer_pairs(x, dtype);
  const int64_t unit = dtype == DType::F16 ? 1024 : 128;  // From here on, floats are 1 apart.
  Bounds bounds = is_int(x->dtype()) ? known_bounds(x) : Bounds{};
  if (bounds.low < -unit / 2 || bounds.high >= unit / 2) return nullptr;

  // An offset joins the one that is taken off anyway.
  int64_t offset = 0;
  while (x->is(OpKind::Reshape)) x = x->def->operands[0];
  if ((x->is(OpKind::Add) || x->is(OpKind::Sub)) && x->def->operands[1]->constant) {
    const Bounds codes = known_bounds(x->def->operands[0]);
    const int64_t amount = *x->def->operands[1]->as_int();
    const bool wraps = bounds.low != (x->is(OpKind::Add) ? amount : -amount);
    if (!wraps && codes.low == 0 && codes.high == bounds.high - bounds.low) {
      offset = bounds.low;
      bounds = codes;
      x = x->def->operands[0];
    }
  }
  const int64_t bits =
      std::bit_width(static_cast<uint64_t>(std::max(bounds.high, ~bounds.low) | 1)) +
      (bounds.low < 0 ? 1 : 0);
  const int64_t sign = bounds.low < 0 ? 1 << (bits - 1) : 0;
  const std::optional<Field> field = field_of(x, bits, false, 0);
  const auto number = [=](int64_t n) { return narrow_bits(dtype, static_cast<double>(n)); };
  if (field && dtype == DType::BF16 && bits <= 2) {
    // One multiplication takes both fields to the top of a byte. Up to there a bf16 counts in even
    // steps from 0, and the gain that makes those steps 1 is a bf16 too.
    const int64_t place = 8 - bits;
    const int64_t gain = narrow_bits(dtype, std::ldexp(1, kBf16StepBits - static_cast<int>(place)));
    return [=](const Text& i) {
      const Text word = fmt("{} * (({}u >> {}) + ({}u >> {}))", field->byte(i), 1 << place,
                            field->shift(i), 65536 << place, field->shift(i + " + 1"));
      return fmt("fma_pairs<Operands::bf16>(mask_and_flip({}, {}, {}), {}, {})", word,
                 twice(((1 << bits) - 1) << place), twice(sign << place), twice(gain),
                 twice(number(offset - sign)));
    };
  }
  return [=, this](const Text& i) {
    const Text next = i + " + 1";
    const Text word = field ? fmt("({} >> {}) + {} * (65536u >> {})", field->byte(i),
                                  field->shift(i), field->byte(i), field->shift(next))
                            : fmt("u16({}) | u32({}) << 16", read(x, i), read(x, next));
    return fmt("fma_pairs<Operands::{}>(mask_and_flip({}, {}, {}), {}, {})", dtype, word,
               twice((1 << bits) - 1), twice(number(unit + sign)), twice(number(1)),
               twice(number(offset - unit - sign)));
  };
}

/// The word for a slot and the next of a cast to a 16-bit float, or nothing. Small integers, and
/// their products with such floats, never become f32: that is how narrow weights are expanded.
Emitter::Formula Emitter::cast_pairs(const Value* result) const {
  const DType dtype = result->dtype();
  if (Formula pairs = small_integer_pairs(result, dtype)) return pairs;
  const Value* x = result->def->operands[0];
  if (x->dtype() != DType::F32 && !is_int(x->dtype())) return nullptr;
  const auto packed = [=, this](const Value* value, const Text& i) {
    const auto single = [&](const Text& slot) {
      return pointwise_text(OpKind::Cast, value->dtype(), DType::F32, {read(value, slot)}, false);
    };
    return fmt("pack_{}({}, {})", dtype, single(i), single(i + " + 1"));
  };
  const Value* product = x;
  const Value* addend = kernel_.constant(DType::F32, -0.0);
  if (x->is(OpKind::Add)) {
    const int side = x->def->operands[0]->is(OpKind::Mul) ? 0 : 1;
    product = x->def->operands[side];
    addend = x->def->operands[1 - side];
  }
  for (int side = 0; side < 2 && x->dtype() == DType::F32 && product->is(OpKind::Mul); ++side) {
    const Formula integers = small_integer_pairs(product->def->operands[side], dtype);
    const Value* factor = product->def->operands[1 - side];
    if (!integers || !is_exact(factor, dtype) || !is_exact(addend, dtype)) continue;
    return [=](const Text& i) {
      return fmt("fma_pairs<Operands::{}>({}, {}, {})", dtype, integers(i), packed(factor, i),
                 packed(addend, i));
    };
  }
  return [=](const Text& i) { return packed(x, i); };
}

bool Emitter::emit_paired_cast(const Op* op) {
  const Value* result = op->result();
  const Value* x = op->operands[0];
  if (op->kind != OpKind::Cast || slot_count(result) % 2 != 0) return false;
  if (is_fp8(result->dtype()) && x->dtype() == DType::F32) {
    const Text name = declare(result);
    each(slot_count(result), 2, [&](const Text& i) {
      out_.line("set_bytes(&{}[{}], pack_{}({}, {}));", name, i, result->dtype(), read(x, i),
                read(x, i + " + 1"));
    });
    return true;
  }
  const Formula pairs = is_half(result->dtype()) ? cast_pairs(result) : nullptr;
  if (!pairs) return false;
  const Text name = declare(result);
  each(slot_count(result), 2,
       [&](const Text& i) { out_.line("{}[{} / 2] = {};", name, i, pairs(i)); });
  return true;
}

void Emitter::emit_pack(const Op* op) {
  const Value* x = op->operands[0];
  define(op->result(), [&](const Text& i) {
    if (size_bytes(x->dtype()) == 4) return fmt("bit_cast<u32>({})", read(x, i));
    // Taking converted pairs apart and joining their bytes again costs more than converting them.
    if (is_fp8(x->dtype()) && x->is(OpKind::Cast) && x->def->operands[0]->dtype() == DType::F32) {
      const auto pair = [&](int j) {
        const Value* wide = x->def->operands[0];
        return fmt("pack_{}({}, {})", x->dtype(), read(wide, fmt("4 * {} + {}", i, j)),
                   read(wide, fmt("4 * {} + {}", i, j + 1)));
      };
      return fmt("pack_pairs({}, {})", pair(0), pair(2));
    }
    return fmt("pack_bytes({})", join(Ints{0, 1, 2, 3}, ", ", [&](int64_t j) {
                 return read(x, fmt("4 * {} + {}", i, j));
               }));
  });
  if (!op->has("regroup")) return;
  each(slot_count(op->result()), 2, [&](const Text& i) {
    out_.line("regroup_bytes(&{}[{}], thread);", names_.at(op->result()), i);
  });
}

}  // namespace deuteron::cuda
