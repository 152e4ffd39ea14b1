// Reductions: through a thread's registers, a warp's shuffles, shared memory and the cluster.
#include <algorithm>
#include <numbers>
#include <numeric>
#include <utility>

#include "cuda/emitter.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

/// A thread's number among those that `runs` span; with `in_place`, its digits keep their places.
std::string number_in(const std::vector<Spread::Run>& runs, bool in_place) {
  std::vector<std::string> terms;
  int64_t place = 1;
  for (const Spread::Run& run : runs) {
    const std::string shifted = run.stride > 1 ? fmt("thread / {}", run.stride) : "thread";
    terms.push_back(times_text(fmt("{} % {}", shifted, run.size), in_place ? run.stride : place));
    place *= run.size;
  }
  return atom(sum_text(terms));
}

}  // namespace

void Emitter::emit_reduce_slots(const Op* op) {
  const Value* x = op->operands[0];
  const Value* result = op->result();
  const Layout& layout = *x->type.layout;
  const int dim = static_cast<int>(op->get("dim"));
  declare(result);
  if (!op->has("combiner")) {
    return each(slot_count(x), 1, [&](const Text& i) {
      guarded({selected_slot(layout, {dim}, i) + " == 0"}, [&] {
        write(result, selected_slot(layout, dims_without(x->type.rank(), dim), i), read(x, i));
      });
    });
  }
  each(slot_count(x), 1, [&](const Text& i) {
    const Text slot = selected_slot(layout, dims_without(x->type.rank(), dim), i);
    const Text combined = apply(combiner_of(op), x->dtype(), {read(result, slot), read(x, i)});
    write(result, slot,
          fmt("{} == 0 ? {} : {}", selected_slot(layout, {dim}, i), read(x, i), combined));
  });
}

/// Combines another part into a slot of the op's results.
void Emitter::combine(const Op* op, const Text& slot, const std::vector<Text>& others) {
  const Value* first = op->results[0];
  if (op->has("combiner")) {
    return write(first, slot,
                 apply(combiner_of(op), first->dtype(), {read(first, slot), others[0]}));
  }
  const double gain = round_to(first->dtype(), op->get<double>("gain") * std::numbers::log2e);
  out_.line("merge_totals({}, {}, {}, {});", read(first, slot), read(op->results[1], slot),
            join(others), literal(first->dtype(), gain));
}

/// A butterfly over the first `lanes` of the lanes that hold parts.
void Emitter::combine_lanes(const Op* op, int64_t lanes) {
  Ints distances;
  for (const Spread::Run& run : Spread::of(op).lanes) {
    for (int64_t step = 1; step < run.size && lanes > 1; step *= 2, lanes /= 2) {
      distances.push_back(step * run.stride);
    }
  }
  if (distances.empty()) return;
  each(slot_count(op->results[0]), 1, [&](const Text& i) {
    for (const int64_t distance : distances) {
      std::vector<Text> others;
      for (const Value* result : op->results)
        others.push_back(fmt("shuffle_xor({}, {})", read(result, i), distance));
      combine(op, i, others);
    }
  });
}

/// No block may send before all have set up their barriers.
void Emitter::await_cluster() {
  if (!std::exchange(cluster_is_ready_, true)) out_.line("cluster_wait();");
}

void Emitter::emit_handover(const Op* op) {
  const Value* x = op->operands[0];
  const Value* result = op->result();
  const int64_t distance = op->get("distance");
  const int64_t width = handover_width(x);
  const Text barrier = fmt("smem + {}", op->get("barrier"));
  const Text type = c_type(x->dtype());
  const int64_t threads = handover_threads(x, lowering_.schedule.threads);
  const Text takes_part =
      threads < lowering_.schedule.threads ? fmt(" && thread < {}", threads) : "";
  const auto cell = [&](const Text& i) {
    return fmt("smem + {} + ({} * {} + thread * {}) * {}", op->get("offset"), i, threads, width,
               exchange_bytes(x->dtype()));
  };
  await_cluster();
  const Text array = declare(result);
  copy(array, x);
  out_.block(fmt("if (rank % {} == {}{})", 2 * distance, distance, takes_part), [&] {
    each(slot_count(x), width, [&](const Text& i) {
      const Text source = width > 1 ? vector_at(result, array, i) : read(result, i);
      out_.line("send{}<{}>({}, {}, {}, rank - {});", width > 1 ? "_vector" : "", type, cell(i),
                source, barrier, distance);
    });
  });
  out_.block(fmt("else if (rank % {} == 0{})", 2 * distance, takes_part), [&] {
    out_.line("barrier_wait({}, 0);", barrier);
    each(slot_count(x), width, [&](const Text& i) {
      if (width == 1) return write(result, i, fmt("shared_get<{}>({})", type, cell(i)));
      out_.line("shared_load<{}>({}, {});", width, vector_at(result, array, i), cell(i));
    });
  });
}

/// A block can be only one round ahead of another, so two sets of cells and barriers are enough.
void Emitter::await_parts(const Op* op, const Text& barrier) {
  if (!op->has("repeats")) return out_.line("barrier_wait({}, 0);", barrier);
  out_.line("barrier_wait({}, {} / 2 % 2);", barrier, rounds_.at(op));
  out_.line("if (thread == 0) barrier_expect({}, {});", barrier, op->get("bytes"));
}

/// Each warp posts its parts to every block; then the lanes of each warp share out the reading.
void Emitter::exchange(const Op* op) {
  const Spread spread = Spread::of(op);
  const Value* first = op->results[0];
  const int64_t parts = spread.warp_count();
  const int64_t lanes = spread.lane_count();
  const Text lane = number_in(spread.lanes, false);
  const Text type = c_type(first->dtype());
  const int64_t bytes = exchange_bytes(first->dtype());
  const auto in_turn = [&](int64_t offset, int64_t set_bytes) {
    return op->has("repeats") ? fmt("smem + {} + {} % 2 * {}", offset, rounds_.at(op), set_bytes)
                              : fmt("smem + {}", offset);
  };
  // Threads with other elements use neighbouring cells, and so different banks.
  int64_t holders = 1;
  const auto place_of = [&](const Digit& digit) -> int64_t {
    return digit.dim == Digit::kCopies ? 0 : std::exchange(holders, holders * digit.size);
  };
  const Text holder =
      first->is_scalar() ? "0" : digits_text(first->type.layout->threads, "thread", place_of);
  const auto cell = [&](const Text& slot, const Text& part, size_t operand) {
    const Text number =
        sum_text({times_text(sum_text({times_text(slot, parts), part}), holders), holder});
    return fmt("{} + {}",
               in_turn(op->get("offset") + bytes * static_cast<int64_t>(operand), op->get("bytes")),
               times_text(number, bytes * std::ssize(op->results)));
  };

  const bool is_remote = spread.cluster > 1;
  const Text barrier = is_remote ? in_turn(op->get("barrier"), kBarrierBytes) : "";
  if (is_remote) await_cluster();
  if (uses_.parent(op) != kernel_.root) sync_tile_threads();
  const Text own_part = sum_text({number_in(spread.warps, false),
                                  times_text(is_remote ? "rank" : "0", parts / spread.cluster)});
  const Text is_original =
      fmt("{} == {}", copy_number(first),
          sum_text({number_in(spread.lanes, true), number_in(spread.warps, true)}));
  const Text head = is_remote ? fmt("for (u32 to = {}; {} && to < {}; to += {})", lane, is_original,
                                    spread.cluster, lanes)
                              : fmt("if ({} && {} == 0)", is_original, lane);
  out_.block(head, [&] {
    each(slot_count(first), 1, [&](const Text& i) {
      for (size_t n = 0; n < op->results.size(); ++n) {
        const Text post = fmt("<{}>({}, {}", type, cell(i, own_part, n), read(op->results[n], i));
        if (is_remote) {
          out_.line("send{}, {}, to);", post, barrier);
        } else {
          out_.line("shared_put{});", post);
        }
      }
    });
  });
  if (is_remote) {
    await_parts(op, barrier);
  } else {
    sync_tile_threads();
  }

  const int64_t readers = std::gcd(lanes, parts);
  const Text reader = fmt("{} % {}", lane, readers);
  each(slot_count(first), 1, [&](const Text& i) {
    const auto parts_at = [&](const Text& part) {
      std::vector<Text> loads;
      for (size_t n = 0; n < op->results.size(); ++n)
        loads.push_back(fmt("shared_get<{}>({})", type, cell(i, part, n)));
      return loads;
    };
    const std::vector<Text> own = parts_at(reader);
    for (size_t n = 0; n < own.size(); ++n) write(op->results[n], i, own[n]);
    if (parts == readers) return;
    each(
        parts - readers, readers,
        [&](const Text& j) { combine(op, i, parts_at(fmt("{} + {} + {}", reader, readers, j))); },
        "j");
  });
  combine_lanes(op, readers);
  if (op->has("repeats")) out_.line("++{};", rounds_.at(op));
}

void Emitter::emit_reduce_threads(const Op* op) {
  const Spread spread = Spread::of(op);
  for (size_t i = 0; i < op->results.size(); ++i) copy(declare(op->results[i]), op->operands[i]);
  combine_lanes(op, spread.lane_count());
  if (spread.warp_count() > 1) exchange(op);
}

void Emitter::emit_is_first_part(const Op* op) {
  const Spread spread = Spread::of(op);
  const Text part = sum_text({number_in(spread.lanes, true), number_in(spread.warps, true),
                              spread.cluster > 1 ? "rank" : "0"});
  define(op->result(), [&](const Text&) { return part + " == 0"; });
}

}  // namespace deuteron::cuda
