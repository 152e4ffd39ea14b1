// Accesses that one thread makes for all that hold a copy: atomics, and loads that race with them.
#include <algorithm>
#include <map>

#include "cuda/emitter.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

bool has_instruction(const std::string& update, DType dtype) {
  return size_bytes(dtype) >= 4 && (is_int(dtype) || update == "add" || update == "xchg");
}

}  // namespace

/// The call that updates one element, and gives its old value.
Emitter::Text Emitter::atomic_call(Access access, const Text& address, const Text& slot) const {
  if (!access.is_atomic()) return fmt("atomic_get({})", address);
  const auto& update = access.op->get<std::string>("update");
  const DType dtype = access.tensor()->dtype;
  const Text type = c_type(dtype);
  const Text value = read(access.value(), slot);
  if (update == "cas") {
    const Value* expected = access.op->operands[access.op->operands.size() - 2];
    return fmt("compare_and_swap<{}>({}, {}, {})", type, address, read(expected, slot), value);
  }
  if (has_instruction(update, dtype)) {
    return fmt("atomic<Update::{}_, {}>({}, {})", update, type, address, value);
  }
  if (update == "add" && is_half(dtype) &&
      (dtype == DType::F16 || lowering_.target.capability >= 90)) {
    return fmt("atomic_add_half<Operands::{}>({}, {})", dtype, address, value);
  }
  const DType wide = is_narrow_float(dtype) ? DType::F32 : dtype;
  const auto convert = [](DType from, DType to, const Text& x) {
    return pointwise_text(OpKind::Cast, from, to, {x}, false);
  };
  const Text next =
      update == "xchg" ? value
                       : convert(wide, dtype,
                                 apply(*parse_op_kind(update), wide,
                                       {convert(dtype, wide, "old"), convert(dtype, wide, value)}));
  return fmt("atomic_apply({}, [&]({} old) -> {} { return {}; })", address, type, type, next);
}

/// Sums whose old values nobody wants go out a vector at a time. Gives whether this one did.
bool Emitter::emit_vector_sums(Access access, const Formula& address) {
  const Value* tile = access.value();
  const DType dtype = tile->dtype();
  const int64_t width = access_width(access);
  if (!access.is_atomic() || access.op->get<std::string>("update") != "add" || width == 1 ||
      !uses_.of(access.op->result()).empty() || lowering_.target.capability < 90 ||
      !(dtype == DType::F32 || is_half(dtype))) {
    return false;
  }
  const Text array = array_of(tile);
  const Text call = use(vector_sum_instruction(dtype, vector_length(tile, width)));
  guarded(owner_tests(tile), [&] {
    each(slot_count(tile), width, [&](const Text& i) {
      guarded(mask_tests(access, i),
              [&] { out_.line("{}({}, {});", call, address(i), vector_at(tile, array, i)); });
    });
  });
  return true;
}

void Emitter::emit_atomic(Access access) {
  const Value* result = access.op->result();
  const Text order = access.is_atomic() ? access.op->get<std::string>("order") : "relaxed";
  const Formula address = address_of(access);
  // `insert_barriers` joins the other threads to those that make the atomic.
  const auto fence = [&](const char* half) {
    if (order == half || order == "acq_rel")
      guarded(owner_tests(result), [&] { out_.line("fence_{}();", half); });
  };
  fence("release");
  const bool is_used = !uses_.of(result).empty();
  if (is_used)
    define(
        result, [](const Text&) { return "0"; }, false);
  if (!emit_vector_sums(access, address)) {
    guarded(owner_tests(result), [&] {
      each(slot_count(result), 1, [&](const Text& i) {
        const Text call = atomic_call(access, address(i), i);
        const std::vector<Text> mask = mask_tests(access, i);
        if (!is_used) return guarded(mask, [&] { out_.line("{};", call); });
        write(result, i,
              mask.empty() ? call : fmt("{} ? {} : {}(0)", mask[0], call, c_type(result->dtype())));
      });
    });
  }
  fence("acquire");
  if (access.op->has("shares")) share(result);
}

/// Hands the owners' values to the threads that hold copies.
void Emitter::share(const Value* tile) {
  int64_t place = slot_count(tile);
  const Text first =
      tile->is_scalar()
          ? "0"
          : digits_text(tile->type.layout->threads, "thread", [&](const Digit& digit) -> int64_t {
              return digit.dim == Digit::kCopies ? 0 : std::exchange(place, place * digit.size);
            });
  const Text type = c_type(tile->dtype());
  const auto cell = [&](const Text& i) {
    return fmt("smem + {} + ({}) * {}", lowering_.scratch_offset, sum_text({first, i}),
               size_bytes(tile->dtype()));
  };
  sync_tile_threads();
  guarded(owner_tests(tile), [&] {
    each(slot_count(tile), 1, [&](const Text& i) {
      out_.line("shared_put<{}>({}, {});", type, cell(i), read(tile, i));
    });
  });
  sync_tile_threads();
  each(slot_count(tile), 1,
       [&](const Text& i) { write(tile, i, fmt("shared_get<{}>({})", type, cell(i))); });
}

}  // namespace deuteron::cuda
