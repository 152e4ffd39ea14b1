// Tiles in registers, and the ops that need nothing but a thread's own slots.
#include <algorithm>

#include "cuda/emitter.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

// More slots than a thread has registers: unrolling would only slow the compiler down.
constexpr int64_t kMostUnrolled = 256;
// Longer formulas get an array, so that sharing cannot make the text grow without bound.
constexpr size_t kLongestFormula = 240;
constexpr size_t kLongestChain = 2000;  // The same for broadcasts, which are seldom worth an array.
constexpr int64_t kManySlots = 16;

/// Whether an op compares a thread's many lane numbers with a bound that comes at run time.
bool bounds_many_lanes(const Op* op) {
  if (op->kind != OpKind::Lt) return false;
  const Value* lanes = op->operands[0];
  const Value* bound = op->operands[1];
  return lanes->is(OpKind::Iota) && lanes->dtype() == DType::I32 && bound->is_scalar() &&
         !bound->constant && slot_count(lanes) >= kManySlots;
}

}  // namespace

bool Emitter::is_packed(const Value* value) {
  return is_half(value->dtype()) && slot_count(value) % 2 == 0;
}

Emitter::Text Emitter::read(const Value* value, const Text& slot) const {
  if (value->constant) return literal(value->dtype(), *value->constant);
  if (const auto formula = formulas_.find(value); formula != formulas_.end())
    return formula->second(slot);
  const Text& name = names_.at(value);
  if (value->is_scalar()) return name;
  if (is_packed(value)) return fmt("half({}[{} / 2], {} % 2)", name, atom(slot), atom(slot));
  return fmt("{}[{}]", name, slot);
}

void Emitter::write(const Value* value, const Text& slot, const Text& text) {
  if (is_packed(value)) {
    out_.line("set_half({}[{} / 2], {} % 2, {});", names_.at(value), atom(slot), atom(slot), text);
  } else {
    out_.line("{} = {};", read(value, slot), text);
  }
}

Emitter::Text Emitter::declare(const Type& type, const Text& hint, bool packed) {
  Text name = out_.fresh_name(hint);
  if (type.is_scalar()) {
    out_.line("{} {};", c_type(type.dtype), name);
  } else {
    if (const int64_t slots = type.layout->slot_count(); slots > kMostUnrolled) {
      lowering_.program.local_bytes += slots * size_bytes(type.dtype);
    }
    out_.line("{} {}[{}];", packed ? "u32" : c_type(type.dtype), name,
              type.layout->slot_count() / (packed ? 2 : 1));
  }
  return name;
}

Emitter::Text Emitter::declare(const Value* value) {
  return names_[value] = declare(value->type, value->name, is_packed(value));
}

void Emitter::define(const Value* value, const Formula& formula, bool is_final) {
  if (value->is_scalar() && is_final) {
    names_[value] = out_.fresh_name(value->name);
    out_.line("const {} {} = {};", c_type(value->dtype()), names_[value], formula("0"));
    return;
  }
  declare(value);
  each(slot_count(value), 1, [&](const Text& slot) { write(value, slot, formula(slot)); });
}

void Emitter::copy(const Text& array, const Value* value) {
  if (value->is_scalar()) return out_.line("{} = {};", array, scalar(value));
  const bool has_array = !formulas_.contains(value);
  each(has_array ? vector_length(value, slot_count(value)) : slot_count(value), 1,
       [&](const Text& i) {
         if (has_array) {
           out_.line("{}[{}] = {}[{}];", array, i, names_.at(value), i);
         } else if (is_packed(value)) {
           out_.line("set_half({}[{} / 2], {} % 2, {});", array, i, i, read(value, i));
         } else {
           out_.line("{}[{}] = {};", array, i, read(value, i));
         }
       });
}

Emitter::Text Emitter::array_of(const Value* value) {
  if (!formulas_.contains(value)) return names_.at(value);
  Text array = declare(value->type, value->name, is_packed(value));
  copy(array, value);
  return array;
}

Emitter::Text Emitter::vector_at(const Value* value, const Text& array, const Text& slot) {
  return fmt(is_packed(value) ? "&{}[{} / 2]" : "&{}[{}]", array, atom(slot));
}

int64_t Emitter::vector_length(const Value* value, int64_t width) {
  return is_packed(value) ? width / 2 : width;
}

void Emitter::each(int64_t count, int64_t step, const std::function<void(const Text&)>& body,
                   const Text& index) {
  if (count <= step) return body("0");
  out_.line(count / step <= kMostUnrolled ? "#pragma unroll" : "#pragma unroll 1");
  const Text advance = step == 1 ? "++" + index : fmt("{} += {}", index, step);
  out_.block(fmt("for (int {} = 0; {} < {}; {})", index, index, count, advance),
             [&] { body(index); });
}

void Emitter::guarded(const std::vector<Text>& conditions, const std::function<void()>& body) {
  if (conditions.empty()) return body();
  out_.block(fmt("if ({})", join(conditions, " && ")), body);
}

Emitter::Text Emitter::thread_coordinate(const Layout& layout, int dim) {
  const Text own = coordinate_text(layout.threads, dim, "thread");
  return sum_text(
      {own == "0" ? own : fmt("i32({})", own), coordinate_text(layout.blocks, dim, "rank")});
}

Emitter::Text Emitter::coordinate(const Value* tile, int dim, const Text& slot) {
  const Layout& layout = *tile->type.layout;
  return atom(sum_text({thread_coordinate(layout, dim), coordinate_text(layout.slots, dim, slot)}));
}

Emitter::Text Emitter::selected_slot(const Layout& layout, const Ints& dims, const Text& slot) {
  int64_t place = 1;
  return digits_text(layout.slots, slot, [&](const Digit& digit) -> int64_t {
    return std::ranges::count(dims, digit.dim) > 0 ? std::exchange(place, place * digit.size) : 0;
  });
}

Emitter::Text Emitter::copy_number(const Value* value) {
  if (value->is_scalar()) return "thread";
  int64_t place = 1;
  return digits_text(value->type.layout->threads, "thread", [&](const Digit& digit) {
    const int64_t weight = std::exchange(place, place * digit.size);
    return digit.dim == Digit::kCopies ? weight : 0;
  });
}

Emitter::Text Emitter::apply(OpKind kind, DType dtype, const std::vector<Text>& operands) const {
  return pointwise_text(kind, dtype, dtype, operands, kernel_.fast_math);
}

void Emitter::emit_pointwise(const Op* op) {
  const Value* result = op->result();
  const Formula formula = [this, op](const Text& slot) {
    if (bounds_many_lanes(op)) {
      // With the thread's part on the left, the compiler would keep a register for each lane.
      const Layout& layout = *op->operands[0]->type.layout;
      return fmt("(i32({}) < maximum({}, 0) - {})", coordinate_text(layout.slots, 0, slot),
                 scalar(op->operands[1]), atom(thread_coordinate(layout, 0)));
    }
    std::vector<Text> operands;
    for (const Value* operand : op->operands) operands.push_back(read(operand, slot));
    return pointwise_text(op->kind, op->operands.back()->dtype(), op->result()->dtype(), operands,
                          kernel_.fast_math);
  };
  if (!result->is_scalar() && !is_narrow_float(result->dtype()) &&
      formula("i").size() < kLongestFormula) {
    const bool is_index =
        !is_float(result->dtype()) && std::ranges::all_of(op->operands, [&](const Value* x) {
          return x->is_scalar() || from_indices_.contains(x);
        });
    const std::vector<Op*>& users = uses_.of(result);
    const bool is_step =
        result->name.empty() && users.size() == 1 && is_pointwise(users[0]->kind) &&
        uses_.parent(users[0]) == uses_.parent(op) && users[0]->loc.line == op->loc.line;
    if (is_index) from_indices_.insert(result);
    if (is_index || is_step) {
      formulas_[result] = formula;
      return;
    }
  }
  out_.quote(op->loc);
  if (!emit_paired_cast(op)) define(result, formula);
}

/// It moves nothing, in registers or in shared memory.
void Emitter::emit_reshape(const Op* op) {
  const Value* x = op->operands[0];
  if (from_indices_.contains(x)) from_indices_.insert(op->result());
  if (is_shared(x)) {
    names_[op->result()] = names_.at(x);
  } else {
    formulas_[op->result()] = [this, x](const Text& slot) { return read(x, slot); };
  }
}

void Emitter::emit_iota(const Op* op) {
  const Value* result = op->result();
  from_indices_.insert(result);
  formulas_[result] = [result](const Text& slot) {
    return pointwise_text(OpKind::Cast, DType::I32, result->dtype(), {coordinate(result, 0, slot)},
                          false);
  };
}

void Emitter::emit_broadcast(const Op* op) {
  const Value* x = op->operands[0];
  const Formula formula = [this, op, x](const Text& slot) {
    return read(x, selected_slot(*op->result()->type.layout, op->get<Ints>("dims"), slot));
  };
  // Each transposition repeats the text of the slot for every digit.
  if (formula("i").size() > kLongestChain) return define(op->result(), formula);
  if (x->is_scalar() || from_indices_.contains(x)) from_indices_.insert(op->result());
  formulas_[op->result()] = formula;
}

}  // namespace deuteron::cuda
