// Warp roles, rings, TMA and wgmma.
#include <algorithm>

#include "cuda/emitter.h"
#include "support/math.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

/// A shared tile as `Mapping::shared` cuts it.
struct Panels {
  explicit Panels(const Type& type)
      : fast_dim(type.layout->slots[0].dim),
        columns(panel_columns(type.dtype)),
        count(type.layout->extent(fast_dim) / columns),
        bytes(type.layout->extent(1 - fast_dim) * kPanelRowBytes) {}

  /// How far the element at `lane` of `dim` is from the first, where `wgmma` may start.
  std::string offset(int dim, const std::string& lane) const {
    if (dim != fast_dim || lane == "0") return times_text(lane, kPanelRowBytes);
    return fmt("{} / {} * {} + {} % {} * {}", atom(lane), columns, bytes, atom(lane), columns,
               kPanelRowBytes / columns);
  }

  int fast_dim;
  int64_t columns;
  int64_t count;
  int64_t bytes;
};

std::string full_barrier(const Ring& ring, const std::string& cursor) {
  return fmt("smem + {} + 8 * {}.slot", ring.barriers, cursor);
}

std::string empty_barrier(const Ring& ring, const std::string& cursor) {
  return fmt("smem + {} + 8 * {}.slot", ring.barriers + int64_t{8} * ring.stages, cursor);
}

std::string slot_address(const Ring& ring, const std::string& cursor, int64_t offset) {
  return fmt("smem + {} + {} * {}.slot", ring.offset + offset, ring.slot_bytes(), cursor);
}

}  // namespace

Emitter::Text Emitter::use(const Instruction& instruction) {
  if (instructions_.insert(instruction.name).second) {
    lowering_.program.instructions += instruction.definition;
  }
  return instruction.name;
}

void Emitter::fence_async_proxy() {
  if (lowering_.target.is_hopper()) out_.line("fence_async_proxy();");
}

void Emitter::init_rings() {
  const bool is_paired = !lowering_.multicast_maps.empty();
  out_.block("if (thread_index() == 0)", [&] {
    for (const Ring& ring : lowering_.rings) {
      each(ring.stages, 1, [&](const Text& i) {
        out_.line("barrier_init(smem + {} + 8 * {}, {});", ring.barriers, i,
                  !ring.has_maps                 ? lowering_.schedule.threads
                  : lowering_.target.is_hopper() ? 1
                                                 : kWarpgroupThreads);
        out_.line("barrier_init(smem + {} + 8 * ({} + {}), {});", ring.barriers, ring.stages, i,
                  lowering_.schedule.threads / kWarpThreads * (ring.is_paired ? kPairedBlocks : 1));
      });
    }
    fence_async_proxy();
    if (is_paired) out_.line("fence_barrier_init();");
  });
  out_.line("named_sync({}, {});", kBlockBarrier, lowering_.program.threads);
  if (is_paired) {
    out_.line("cluster_arrive();");
    await_cluster();
  }
  for (const Ring& ring : lowering_.rings) {
    next_slots_.push_back(out_.fresh_name(ring.name + "_next"));
    oldest_slots_.push_back(out_.fresh_name(ring.name + "_oldest"));
    free_slots_.push_back(out_.fresh_name(ring.name + "_free"));
    out_.line("RingCursor<{}> {}, {}, {};", ring.stages, free_slots_.back(), next_slots_.back(),
              oldest_slots_.back());
  }
}

bool Emitter::has_shuffles() const {
  // Only the walk over groups has any, so other kernels need no search.
  return !lowering_.flat_loops.empty() && !ops_of_kind(kernel_.root, OpKind::Shuffle).empty();
}

void Emitter::emit_roles(const Op* op) {
  // Producers hand most of their registers to the others, where those have too few to start with.
  const int warpgroups = lowering_.schedule.warpgroups();
  const int start = lowering_.schedule.first_registers();
  const int consumer = lowering_.schedule.tile_registers();
  const int producer = start * (warpgroups + 1) - consumer * warpgroups;
  const bool trades = consumer > start && lowering_.target.is_hopper();

  out_.line("const i32 warp = warp_uniform(thread_index() / {});", kWarpThreads);
  out_.block(fmt("if (warp < {})", kWarpgroupThreads / kWarpThreads), [&] {
    if (trades) out_.line("shrink_registers<{}>();", producer);
    if (!lowering_.target.is_hopper()) return emit(op->regions[1]);
    const Text one_thread = has_shuffles() ? "" : fmt(" && thread_index() % {} == 0", kWarpThreads);
    for (size_t i = 1; i < op->regions.size(); ++i) {
      out_.block(fmt("if (warp == {}{})", i - 1, one_thread), [&] {
        emit(op->regions[i]);
        for (size_t ring = i - 1; ring < lowering_.rings.size(); ring += op->regions.size() - 1)
          drain_ring(ring);
      });
    }
  });
  out_.block("else", [&] {
    if (trades) out_.line("grow_registers<{}>();", consumer);
    declare_thread(kWarpgroupThreads);
    emit(op->regions[0]);
    finish_thread();
  });
}

/// A block must outlast its partner's arrivals at its barriers.
void Emitter::drain_ring(size_t number) {
  const Ring& ring = lowering_.rings[number];
  if (!ring.is_paired) return;
  const Text& cursor = free_slots_[number];
  each(ring.stages, 1, [&](const Text&) {
    out_.line("barrier_wait({}, {}.phase ^ 1);", empty_barrier(ring, cursor), cursor);
    out_.line("advance({});", cursor);
  });
}

void Emitter::emit_ring_fill(const Op* op) {
  const Ring& ring = lowering_.rings[op->get("ring")];
  const Text& cursor = free_slots_[op->get("ring")];
  const auto fill = [&] {
    out_.line("barrier_wait({}, {}.phase ^ 1);", empty_barrier(ring, cursor), cursor);
    if (ring.has_maps) return fetch_tiles(op, ring, cursor);
    names_[op->result()] = out_.fresh_name(ring.name + "_slot");
    out_.line("const u32 {} = {};", names_[op->result()], slot_address(ring, cursor, 0));
    copy_load({op->operands[0]->def}, op->result());
    out_.line("arrive_after_copies({});", full_barrier(ring, cursor));
  };
  const auto fill_if = [&](const Text& is_chosen_thread) {
    out_.block(fmt("if ({})", is_chosen_thread), fill);
    out_.line("sync_warp();");
  };
  if (ring.has_maps && !lowering_.schedule.producers) {
    // The warps take a ring each, so that the first tiles start side by side.
    fill_if(fmt("thread == {}", op->get("ring") * kWarpThreads % kWarpgroupThreads));
  } else if (ring.has_maps && lowering_.target.is_hopper() && has_shuffles()) {
    fill_if(fmt("thread_index() % {} == 0", kWarpThreads));
  } else {
    fill();
  }
  out_.line("advance({});", cursor);
}

void Emitter::fetch_tiles(const Op* op, const Ring& ring, const Text& cursor) {
  const bool has_tma = lowering_.target.is_hopper();
  if (has_tma)
    out_.line("barrier_expect({}, {});", full_barrier(ring, cursor), ring.filled_bytes());
  auto operand = op->operands.begin();
  int64_t offset = 0;
  auto map = op->get<Ints>("maps").begin();
  for (const Type& tile : ring.tiles) {
    std::vector<Text> at(lowering_.maps[*map].box.size());
    for (Text& coordinate : at) coordinate = scalar(*operand++);
    const Panels panels(tile);
    if (has_tma) {
      const bool is_multicast = lowering_.multicast_maps.contains(*map);
      const auto alone =
          lowering_.streamed_maps.contains(*map) ? tma_load_once_instruction : tma_load_instruction;
      const Text load =
          use((is_multicast ? tma_multicast_instruction : alone)(static_cast<int>(at.size())));
      const Text row = is_multicast ? times_text("rank", lowering_.maps[*map].box[1]) : "0";
      at[1] = sum_text({at[1], row});
      each(panels.count, 1, [&](const Text& i) {
        at[0] = sum_text({at[0], times_text(i, panels.columns)});
        out_.line("{}({}, {}, {}, {{}});", load,
                  sum_text({slot_address(ring, cursor, offset), times_text(i, panels.bytes),
                            times_text(row, kPanelRowBytes)}),
                  maps_[*map], full_barrier(ring, cursor), join(at));
      });
    } else {
      copy_tile(tile, lowering_.maps[*map], slot_address(ring, cursor, offset), at);
    }
    offset += shared_bytes(tile);
    ++map;
  }
  if (!has_tma) out_.line("arrive_after_copies({});", full_barrier(ring, cursor));
}

void Emitter::emit_ring_lead(const Op* op) {
  const Ring& ring = lowering_.rings[op->get("ring")];
  define(op->result(),
         [lead = ring.stages - ring.min_stages](const Text&) { return fmt("{}", lead); });
}

void Emitter::emit_ring_take(const Op* op) {
  if (op->has("ahead"))
    out_.block(fmt("if ({})", scalar(op->operands.back())), [&] { emit_ring_fill(op); });
  const Ring& ring = lowering_.rings[op->get("ring")];
  const Text& cursor = next_slots_[op->get("ring")];
  out_.line("barrier_wait({}, {}.phase);", full_barrier(ring, cursor), cursor);
  if (!ring.has_maps && lowering_.schedule.wgmma) fence_async_proxy();
  int64_t offset = 0;
  for (const Value* tile : op->results) {
    names_[tile] = out_.fresh_name(tile->name);
    out_.line("const u32 {} = {};", names_[tile], slot_address(ring, cursor, offset));
    offset += shared_bytes(tile->type);
  }
  out_.line("advance({});", cursor);
}

void Emitter::emit_ring_release(const Op* op) {
  const Text& cursor = oldest_slots_[op->get("ring")];
  const Ring& ring = lowering_.rings[op->get("ring")];
  if ((ring.is_read_by_threads && !op->has("fenced")) || !lowering_.schedule.wgmma) {
    // Without the fence, the arrival can overtake loads, and TMA then overwrites what they want.
    fence_async_proxy();
    out_.line("sync_warp();");
  }
  if (ring.is_paired) {
    out_.line("if (thread % {} < {}) barrier_arrive_in({}, thread % {});", kWarpThreads,
              kPairedBlocks, empty_barrier(ring, cursor), kWarpThreads);
  } else {
    out_.line("if (thread % {} == 0) barrier_arrive({});", kWarpThreads,
              empty_barrier(ring, cursor));
  }
  out_.line("advance({});", cursor);
}

/// Each warpgroup writes all the zeros, so that none waits for another.
void Emitter::emit_clear_tail(const Op* op) {
  const Value* tile = op->operands[0];
  const int dim = static_cast<int>(op->get("dim"));
  const Text valid = scalar(op->operands[1]);
  const int64_t lanes = lowering_.mapping.lanes(tile->type.axes[dim]);
  const int64_t across = lowering_.mapping.lanes(tile->type.axes[1 - dim]);
  // Whole rows are cleared a vector at a time.
  const int64_t width =
      dim == Panels(tile->type).fast_dim ? 1 : kVectorBytes / size_bytes(tile->dtype());
  const int64_t steps = across / width;
  out_.block(fmt("if ({} < {})", valid, lanes), [&] {
    std::vector<Text> coordinates{fmt("i / {}", steps), times_text(fmt("i % {}", steps), width)};
    if (dim == 1) std::swap(coordinates[0], coordinates[1]);
    out_.line("const {} zeros[{}] = {{}};", c_type(tile->dtype()), width, "");
    out_.line("#pragma unroll 1");
    out_.block(fmt("for (u32 i = {} * {} + thread % {}; i < {}; i += {})", valid, steps,
                   kWarpgroupThreads, lanes * steps, kWarpgroupThreads),
               [&] {
                 out_.line("shared_store<{}>({}, zeros);", width,
                           shared_address(tile, coordinates));
               });
    fence_async_proxy();
    out_.line("named_sync({} + group, {});", kGroupBarrier, kWarpgroupThreads);
  });
}

void Emitter::pin(const Value* tile, const Text& array) {
  each(vector_length(tile, slot_count(tile)), 1,
       [&](const Text& i) { out_.line("pin({}[{}]);", array, i); });
}

Emitter::Text Emitter::descriptor_of(const Op* dot, const Value* shared, int k,
                                     const Text& first_row) {
  const Panels panels(shared->type);
  Text name = out_.fresh_name(names_.at(shared) + "_matrix");
  // The compiler would work out all the descriptors before the loop, and keep them in registers.
  const bool is_pinned = dot->has("chained") && uses_.parent(shared->def) != uses_.parent(dot);
  const Text start = is_pinned ? fmt("pinned({})", names_.at(shared)) : names_.at(shared);
  // With k contiguous, an instruction stays within one panel.
  out_.line("const u64 {} = matrix_descriptor({}, {});", name,
            sum_text({start, panels.offset(1 - k, first_row)}),
            k == panels.fast_dim ? 16 : panels.bytes);
  return name;
}

void Emitter::emit_wgmma(const Op* op) {
  const Value* a = op->operands[0];
  const Value* b = op->operands[1];
  const Value* acc = op->operands[2];
  const Value* result = op->result();
  const auto a_k = static_cast<int>(op->get("a_k"));
  const auto b_k = static_cast<int>(op->get("b_k"));
  const int64_t parts = lowering_.mapping.column_parts(result->type.axes);
  const int64_t columns = result->type.layout->extent(1 - lowering_.mapping.row_dim()) / parts;
  const int64_t depth = lowering_.mapping.lanes(b->type.axes[b_k]);
  const int64_t step_depth = wgmma_depth(b->dtype());
  const int64_t row_blocks = slot_count(result) / (columns / 2);

  // Registers in flight must not be copied, so the dot takes over an accumulator that ends here.
  const Op* scope = acc->def != nullptr ? uses_.parent(acc->def) : acc->owner;
  if (names_.contains(acc) && !acc->is_scalar() && uses_.of(acc).size() == 1 &&
      scope == uses_.parent(op)) {
    names_[result] = names_.at(acc);
  } else if (const Text array = declare(result); !acc->is_scalar()) {
    copy(array, acc);
  }
  const Text sum = names_.at(result);
  const bool in_registers = !is_shared(a);
  const Text left =
      in_registers ? array_of(a)
                   : descriptor_of(op, a, a_k,
                                   parts > 1 ? "0" : times_text("group", row_blocks * kWgmmaRows));
  const Text right = descriptor_of(op, b, b_k, parts > 1 ? times_text("group", columns) : "0");
  if (in_registers) pin(a, left);
  if (!acc->is_scalar()) pin(result, sum);

  const bool transpose_a = !in_registers && Panels(a->type).fast_dim != a_k;
  const Text wgmma = use(wgmma_instruction(b->dtype(), columns, in_registers, transpose_a,
                                           Panels(b->type).fast_dim != b_k));
  const auto moved = [](const Text& descriptor, const Text& bytes) {
    return bytes == "0" ? descriptor : fmt("{} + {} / 16", descriptor, atom(bytes));
  };
  const auto step = [&](const Text& k, const Text& i) {
    const Text rows =
        in_registers
            ? fmt("&{}[({}) / {} * 4]", left, sum_text({times_text(i, depth), k}), step_depth)
            : moved(left, sum_text({Panels(a->type).offset(a_k, k),
                                    Panels(a->type).offset(1 - a_k, times_text(i, kWgmmaRows))}));
    out_.line("{}(&{}[{}], {}, {}, {});", wgmma, sum, times_text(i, columns / 2), rows,
              moved(right, Panels(b->type).offset(b_k, k)), acc->is_scalar() ? k + " > 0" : "true");
  };
  out_.line("wgmma_fence();");
  each(
      depth, step_depth,
      [&](const Text& k) { each(row_blocks, 1, [&](const Text& i) { step(k, i); }); }, "k");
  out_.line("wgmma_commit();");
}

void Emitter::emit_wgmma_wait(const Op* op) {
  out_.line("wgmma_wait<{}>();", op->get("pending"));
  for (size_t i = 0; i < op->results.size(); ++i) {
    pin(op->results[i], names_[op->results[i]] = names_.at(op->operands[i]));
  }
}

/// The turn goes round the warpgroups. The last gives it to the first at the start, and the first
/// takes it back at the end.
void Emitter::emit_turn(const Op* op) {
  const int warpgroups = lowering_.schedule.warpgroups();
  const int pair = 2 * kWarpgroupThreads;
  switch (static_cast<TurnStep>(op->get("step"))) {
    case TurnStep::Start:
      return out_.line("if (group == {}) named_arrive({}, {});", warpgroups - 1, kTurnBarrier,
                       pair);
    case TurnStep::Wait:
      return out_.line("named_sync({} + group, {});", kTurnBarrier, pair);
    case TurnStep::Pass:
      return out_.line("named_arrive({} + (group + 1) % {}, {});", kTurnBarrier, warpgroups, pair);
    case TurnStep::Finish:
      return out_.line("if (group == 0) named_sync({}, {});", kTurnBarrier, pair);
  }
}

/// Writes a warp's 16 rows, from `column` on, to the panel at the address `panel`.
void Emitter::stage_panel(const Value* tile, const Text& array, const Text& row,
                          const Text& column) {
  const int64_t columns =
      tile->type.layout->extent(1) / lowering_.mapping.column_parts(tile->type.axes);
  const auto stage = [&](const Text& j) {
    const Text slot = fmt("({} * {} + {} + {}) / 2", row, columns, column, j);
    if (is_half(tile->dtype())) {
      return out_.line(
          "if ({} + {} < {}) store_matrices(panel + swizzle(thread % 16 * {} + thread / 16 % 2 "
          "* 16 + 2 * {}), {});",
          column, j, columns, kPanelRowBytes, j, vector_at(tile, array, slot));
    }
    each(
        4, 1,
        [&](const Text& k) {
          out_.line(
              "if ({} + {} < {}) shared_store<2>(panel + swizzle(thread % 32 / 4 * {} + thread % 4 "
              "* 8, {} % 2 * {} + {} / 2 * 32 + 4 * {}), &{}[{} + 2 * {}]);",
              column, j, columns, kPanelRowBytes, k, 8 * kPanelRowBytes, k, j, array, slot, k);
        },
        "k");
  };
  each(panel_columns(tile->dtype()), 16, stage, "j");
}

/// Each warp stages and sends its own rows, so no warp waits for another.
void Emitter::emit_tma_store(const Op* op) {
  const Value* tile = op->operands.back();
  const Layout& layout = *tile->type.layout;
  const Text array = array_of(tile);
  const int64_t parts = lowering_.mapping.column_parts(tile->type.axes);
  const int64_t columns = layout.extent(1) / parts;
  const int buffers = lowering_.staging_buffers;
  const int width = panel_columns(tile->dtype());
  std::vector<Text> at;
  for (size_t i = 0; i + 1 < op->operands.size(); ++i) at.push_back(scalar(op->operands[i]));
  const Text store = use(tma_store_instruction(static_cast<int>(at.size()), op->has("adds")));

  const auto panel = [&](const Text& row, const Text& column) {
    out_.line("const u32 panel = smem + {} + {} * (thread / 32 * {} + staged++ % {});",
              lowering_.staging_offset, kStagingBytes, buffers, buffers);
    out_.line("if (thread % 32 == 0) tma_store_wait<{}>();", buffers - 1);
    out_.line("sync_warp();");
    stage_panel(tile, array, row, column);
    out_.line("fence_async_proxy();");
    out_.line("sync_warp();");
    at[0] = sum_text({at[0], column, parts > 1 ? thread_coordinate(layout, 1) : "0"});
    at[1] = sum_text({at[1], thread_coordinate(layout, 0), times_text(row, kWgmmaRows)});
    out_.block("if (thread % 32 == 0)", [&] {
      out_.line("{}({}, panel, {{}});", store, maps_[op->get("map")], join(at));
      out_.line("tma_store_commit();");
    });
  };
  out_.block("", [&] {
    each(slot_count(tile) / (columns / 2), 1, [&](const Text& row) {
      each(
          columns, width, [&](const Text& column) { panel(row, column); }, "column");
    });
  });
}

}  // namespace deuteron::cuda
