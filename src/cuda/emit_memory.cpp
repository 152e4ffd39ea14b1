// Accesses to global and shared memory by the threads themselves, and the dot that needs no more.
#include <algorithm>
#include <numeric>

#include "cuda/emitter.h"
#include "passes/access_facts.h"
#include "passes/effects.h"
#include "support/math.h"

namespace deuteron::cuda {

using namespace ir;

/// Declares a pointer to the thread's first element; the formula adds each slot's offset, which is
/// a constant unless the access gathers or its strides vary.
Emitter::Formula Emitter::address_of(Access access) {
  const Value* tile = access.value();
  const auto in_elements = [this, access](const Text& index, size_t dim) -> Text {
    const Value* stride = access.tensor()->strides[dim];
    if (index == "0" || index == "(0)" || stride->as_int() == 0) return "0";
    return stride->as_int() == 1 ? fmt("i64({})", index)
                                 : fmt("i64({}) * {}", index, scalar(stride));
  };
  const std::vector<Index> indices = access.indices();
  const auto in_steps = [](const Text& lane, const Index& index) {
    return index.step == 1 || lane == "0" ? lane : fmt("i64({}) * {}", lane, index.step);
  };
  std::vector<Text> terms{pointers_.at(access.tensor())};
  for (size_t i = 0; i < indices.size(); ++i) {
    const Index& index = indices[i];
    if (index.base->is_scalar() && index.base->as_int() != 0)
      terms.push_back(in_elements(scalar(index.base), i));
    if (index.dim < 0) continue;
    terms.push_back(
        in_elements(in_steps(thread_coordinate(*tile->type.layout, index.dim), index), i));
  }
  const Text first = out_.fresh_name(access.tensor()->name + "_at");
  // Unpinned, each instruction gets its address from the offset anew. Where registers are short,
  // ptxas 12.8 to 13.0 may then compute that offset again, from a register that it has reused.
  const bool is_pinned = access.op->has("streamed");
  out_.line(is_pinned ? "const auto {} = pinned_address({});" : "const auto {} = {};", first,
            sum_text(terms));

  return [=, this](const Text& slot) {
    std::vector<Text> offsets{first};
    for (size_t i = 0; i < indices.size(); ++i) {
      const Index& index = indices[i];
      if (!index.base->is_scalar()) offsets.push_back(in_elements(read(index.base, slot), i));
      if (index.dim < 0) continue;
      offsets.push_back(in_elements(
          in_steps(coordinate_text(tile->type.layout->slots, index.dim, slot), index), i));
    }
    return sum_text(offsets);
  };
}

std::vector<Emitter::Text> Emitter::mask_tests(Access access, const Text& slot) const {
  return access.has_mask() ? std::vector{read(access.mask(), slot)} : std::vector<Text>{};
}

std::vector<Emitter::Text> Emitter::owner_tests(const Value* value) const {
  std::vector<Text> tests;
  if (const Text copy = copy_number(value); copy != "0") tests.push_back(copy + " == 0");
  const bool in_all_blocks = lowering_.mapping.count_shared_out(value->type.axes) == 0;
  if (lowering_.schedule.cluster > 1 && in_all_blocks) tests.emplace_back("rank == 0");
  return tests;
}

void Emitter::emit_access(Access access) {
  if (access.op->has("copied")) return;
  if (access.is_atomic() || access.op->has("racy")) return emit_atomic(access);
  const Value* tile = access.value();
  const int64_t width = access_width(access);
  const Formula address = address_of(access);
  const auto mask = [&](const Text& slot) { return mask_tests(access, slot); };

  if (access.is_store()) {
    const Text array = width > 1 ? array_of(tile) : "";
    guarded(owner_tests(tile), [&] {
      each(slot_count(tile), width, [&](const Text& i) {
        guarded(mask(i), [&] {
          if (width == 1)
            return out_.line("global_put<{}>({}, {});", c_type(tile->dtype()), address(i),
                             read(tile, i));
          out_.line("global_store{}<{}>({}, {});", access.op->has("streamed") ? "_once" : "",
                    vector_length(tile, width), address(i), vector_at(tile, array, i));
        });
      });
    });
  } else if (width == 1) {
    define(tile, [&](const Text& i) {
      const Text element = fmt("global_get({})", address(i));
      return access.has_mask() ? fmt("{} ? {} : {}(0)", mask(i)[0], element, c_type(tile->dtype()))
                               : element;
    });
  } else {
    const Text array = declare(tile);
    if (access.has_mask()) {
      each(vector_length(tile, slot_count(tile)), 1,
           [&](const Text& i) { out_.line("{}[{}] = 0;", array, i); });
    }
    each(slot_count(tile), width, [&](const Text& i) {
      guarded(mask(i), [&] {
        out_.line("global_load{}<{}>({}, {});", access.op->has("streamed") ? "_once" : "",
                  vector_length(tile, width), vector_at(tile, array, i), address(i));
      });
    });
  }
}

Emitter::Formula Emitter::fetched_address(const Text& row, const Value* tile) {
  const Text first = out_.fresh_name("fetched_at");
  const int row_bytes = lowering_.schedule.threads * kVectorBytes;
  out_.line("const u32 {} = smem + {} + u32({}) * {} + thread * {};", first, lowering_.fetch_offset,
            row, row_bytes, kVectorBytes);
  const int bytes = size_bytes(tile->dtype());
  return [=](const Text& slot) {
    return fmt("{} + {} / {} * {} + {} % {} * {}", first, slot, kVectorBytes / bytes, row_bytes,
               slot, kVectorBytes / bytes, bytes);
  };
}

void Emitter::emit_fetch(const Op* op) {
  const Access access{op->operands[0]->def};
  const Value* tile = access.value();
  const Formula from = address_of(access);
  // Pinned, so that no loop steps the address itself: ptxas 13.0 may then take the stepped register
  // for the first address, in a later loop.
  const Text row = out_.fresh_name("row");
  out_.line("i32 {} = {};", row, scalar(op->operands[1]));
  out_.line("pin({});", row);
  const Formula to = fetched_address(row, tile);
  const int64_t width = access_width(access);
  const int64_t bytes = width * size_bytes(tile->dtype());
  const char* suffix = access.op->has("streamed") && bytes == kVectorBytes ? "_once" : "";
  each(slot_count(tile), width, [&](const Text& i) {
    out_.line("copy_async{}<{}>({}, {}, {} ? {} : 0);", suffix, bytes, to(i), from(i),
              read(access.mask(), i), bytes);
  });
}

void Emitter::emit_fetched(const Op* op) {
  const Value* tile = op->result();
  const Formula from = fetched_address(scalar(op->operands[0]), tile);
  const int64_t width = std::gcd(slot_count(tile), kVectorBytes / size_bytes(tile->dtype()));
  if (width == 1) {
    return define(tile, [&](const Text& i) {
      return fmt("shared_get<{}>({})", c_type(tile->dtype()), from(i));
    });
  }
  const Text array = declare(tile);
  each(slot_count(tile), width, [&](const Text& i) {
    out_.line("shared_load<{}>({}, {});", vector_length(tile, width), vector_at(tile, array, i),
              from(i));
  });
}

Emitter::Text Emitter::shared_offset(const Value* shared, const std::vector<Text>& coordinates) {
  const Layout& layout = *shared->type.layout;
  std::vector<Text> terms;
  int64_t place = size_bytes(shared->dtype());
  for (const Digit& digit : layout.slots) {
    Text value = fmt("u32({})", coordinates[digit.dim]);
    if (digit.stride > 1) value += fmt(" / {}", digit.stride);
    if (digit.stride * digit.size < layout.extent(digit.dim)) value += fmt(" % {}", digit.size);
    if (digit.size > 1) terms.push_back(fmt("{} * {}", value, place));
    place *= digit.size;
  }
  return sum_text(terms);
}

Emitter::Text Emitter::shared_address(const Value* shared,
                                      const std::vector<Text>& coordinates) const {
  return fmt("{} + swizzle({})", names_.at(shared), shared_offset(shared, coordinates));
}

/// Of a slot of a tile in registers. Where all is in powers of two, the thread's part of the
/// address and the slot's are worked out apart.
Emitter::Text Emitter::shared_address(const Value* shared, const Value* tile,
                                      const Text& slot) const {
  const Layout& layout = *tile->type.layout;
  const auto is_binary = [](const Digit& digit) {
    return digit.dim < 0 || is_power_of_two(digit.stride);
  };
  const Digits& panels = shared->type.layout->slots;
  const bool is_apart = std::ranges::all_of(layout.slots, is_binary) &&
                        std::ranges::all_of(layout.threads, is_binary) &&
                        std::all_of(panels.begin(), panels.end() - 1,
                                    [](const Digit& digit) { return is_power_of_two(digit.size); });
  std::vector<Text> own;
  std::vector<Text> fixed;
  for (int dim = 0; dim < tile->type.rank(); ++dim) {
    own.push_back(is_apart ? thread_coordinate(layout, dim) : coordinate(tile, dim, slot));
    fixed.push_back(coordinate_text(layout.slots, dim, slot));
  }
  if (const Op* read = tile->def;
      tile->is(OpKind::FromShared) && read->operands[0] == shared && read->operands.size() > 1) {
    Text& column = own[panels[0].dim];
    column = sum_text({column, scalar(read->operands[1])});
  }
  if (!is_apart) return shared_address(shared, own);
  // The columns of an accumulator need two registers for addresses this way, and eight the other.
  const bool is_near = tile->type.rank() == 1 && tile->dtype() == DType::F32 &&
                       layout.extent(0) == 4 * layout.slot_count() &&
                       layout.threads[0] == Digit{4, 0, 2} &&
                       own[0] == thread_coordinate(layout, 0);
  return fmt("{} + swizzle{}({}, {})", names_.at(shared), is_near ? "_near" : "",
             shared_offset(shared, own), shared_offset(shared, fixed));
}

/// Loads vectors whose elements go to slots that lie apart, if they are longer than those of
/// neighbouring slots. Gives whether it did.
bool Emitter::gather_shared(const Value* tile, const Value* shared) {
  const Layout& layout = *tile->type.layout;
  const Digit& row = shared->type.layout->slots[0];
  const Ints slots =
      neighbours(layout, row.dim, std::gcd(row.size, kVectorBytes / size_bytes(tile->dtype())));
  if (std::ssize(slots) <= layout.run_length(row.dim)) return false;
  for (int dim = 0; dim < tile->type.rank(); ++dim) {
    if (layout.extent(dim) > shared->type.layout->extent(dim)) return false;
  }
  // Setting the low half of a packed word clears the high one.
  for (size_t j = 1; j < slots.size() && is_packed(tile); ++j) {
    if (slots[j] % 2 != 0 && slots[j - 1] != slots[j] - 1) return false;
  }
  declare(tile);
  each(slot_count(tile), 1, [&](const Text& i) {
    out_.line("if (({}) % {} != 0) continue;", coordinate_text(layout.slots, row.dim, i),
              slots.size());

    out_.line("{} vector[{}];", c_type(tile->dtype()), slots.size());
    out_.line("shared_load<{}>(vector, {});", slots.size(), shared_address(shared, tile, i));
    for (size_t j = 0; j < slots.size(); ++j)
      write(tile, fmt("{} + {}", i, slots[j]), fmt("vector[{}]", j));
  });
  return true;
}

/// A shared tile may leave out the padding that registers have; those lanes read as zeros.
void Emitter::move_shared(const Value* tile, const Value* shared, bool is_store) {
  if (!is_store && gather_shared(tile, shared)) return;
  const Layout& layout = *tile->type.layout;
  const Digit& row = shared->type.layout->slots[0];
  const int64_t width = std::gcd(std::gcd(layout.run_length(row.dim), row.size),
                                 kVectorBytes / size_bytes(tile->dtype()));
  const Text type = c_type(tile->dtype());
  const Text array = !is_store ? declare(tile) : width > 1 ? array_of(tile) : "";
  each(slot_count(tile), width, [&](const Text& i) {
    std::vector<Text> inside;
    for (int dim = 0; dim < tile->type.rank(); ++dim) {
      const int64_t extent = shared->type.layout->extent(dim);
      if (layout.extent(dim) > extent)
        inside.push_back(fmt("{} < {}", coordinate(tile, dim, i), extent));
    }
    const Text address = shared_address(shared, tile, i);
    const int64_t length = vector_length(tile, width);
    if (is_store) {
      guarded(inside, [&] {
        if (width == 1) return out_.line("shared_put<{}>({}, {});", type, address, read(tile, i));
        out_.line("shared_store<{}>({}, {});", length, address, vector_at(tile, array, i));
      });
    } else if (width == 1) {
      const Text element = fmt("shared_get<{}>({})", type, address);
      write(tile, i,
            inside.empty() ? element : fmt("{} ? {} : {}(0)", join(inside, " && "), element, type));
    } else {
      const Text start = vector_at(tile, array, i);
      if (!inside.empty())
        each(
            length, 1, [&](const Text& j) { out_.line("({})[{}] = 0;", start, j); }, "j");
      guarded(inside, [&] { out_.line("shared_load<{}>({}, {});", length, start, address); });
    }
  });
}

/// Stores 16 x 16 lanes of an accumulator of 16-bit floats at a time, if its columns lie along the
/// panels. Gives whether it did.
bool Emitter::store_fragments(const Value* tile, const Value* shared) {
  const Layout& layout = *tile->type.layout;
  const int column = shared->type.layout->slots[0].dim;
  const int row = 1 - column;
  if (!is_half(tile->dtype()) || !Mapping::is_accumulator(layout) || layout.slots.size() < 3 ||
      layout.slots[1] != Digit{2, row, 8} || layout.slots[2].dim != column ||
      layout.slots[2].size % 2 != 0) {
    return false;
  }
  const Text array = array_of(tile);
  std::vector<Text> own(2);
  for (const int dim : {0, 1}) {
    own[dim] = sum_text({coordinate_text(layout.threads, dim, "(thread & ~31u)"),
                         dim == row ? "thread % 16" : "thread / 16 % 2 * 8"});
  }
  each(slot_count(tile), 8, [&](const Text& i) {
    const std::vector fixed{coordinate_text(layout.slots, 0, i),
                            coordinate_text(layout.slots, 1, i)};
    out_.line("store_matrices({} + swizzle({}, {}), {});", names_.at(shared),
              shared_offset(shared, own), shared_offset(shared, fixed), vector_at(tile, array, i));
  });
  return true;
}

void Emitter::emit_to_shared(const Op* op) {
  const Text name = names_[op->result()] = out_.fresh_name(op->operands[0]->name + "_shared");
  if (op->has("alternates")) {
    out_.line("{} ^= {};", buffers_.at(op), shared_bytes(op->result()->type));
    out_.line("const u32 {} = smem + {} + {};", name, op->get("offset"), buffers_.at(op));
    if (!store_fragments(op->operands[0], op->result()))
      move_shared(op->operands[0], op->result(), true);
    return;
  }
  out_.line("const u32 {} = smem + {};", name, op->get("offset"));
  sync_tile_threads();
  move_shared(op->operands[0], op->result(), true);
  if (op->has("async")) fence_async_proxy();
  sync_tile_threads();
}

/// Multiply-adds from shared memory: for any dtype, any size and any GPU.
void Emitter::emit_dot(const Op* op) {
  const Value* result = op->result();
  const DType dtype = result->dtype();
  const int rank = result->type.rank();
  copy(declare(result), op->operands[2]);
  const auto element = [&](int operand, const Text& slot) {
    std::vector<Text> coordinates;
    for (int dim = 0; dim < rank; ++dim) coordinates.push_back(coordinate(result, dim, slot));
    coordinates[rank - 1 - operand] = "k";
    const Value* shared = op->operands[operand];
    const Text bits =
        fmt("shared_get<{}>({})", c_type(shared->dtype()), shared_address(shared, coordinates));
    return pointwise_text(OpKind::Cast, shared->dtype(), dtype, {bits}, false);
  };
  out_.line("#pragma unroll 2");
  out_.block(fmt("for (int k = 0; k < {}; ++k)", op->operands[0]->type.axes.back()->block), [&] {
    each(slot_count(result), 1, [&](const Text& i) {
      const Text product = apply(OpKind::Mul, dtype, {element(0, i), element(1, i)});
      write(result, i, apply(OpKind::Add, dtype, {read(result, i), product}));
    });
  });
}

}  // namespace deuteron::cuda
