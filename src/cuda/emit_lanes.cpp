// Moves between the lanes of a tile: exchanges and extracts.
#include <algorithm>
#include <numeric>

#include "cuda/emitter.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

/// `index` with the binary digit of weight `place` flipped. Lower digits need not be binary.
std::string flipped(const std::string& index, int64_t place) {
  return fmt("({} / {} % 2 == 0 ? {} + {} : {} - {})", index, place, index, place, index, place);
}

}  // namespace

void Emitter::emit_exchange(const Op* op) {
  const Value* x = op->operands[0];
  const Value* result = op->result();
  const Partner partner = Partner::of(op);
  if (partner.slots > 0) {
    return define(result, [&](const Text& i) { return read(x, flipped(i, partner.slots)); });
  }
  declare(result);
  const Text type = c_type(x->dtype());
  const auto fetch = [&](const Text& first, const Text& source) {
    const Text other = out_.fresh_name("other");
    out_.line("const {} {} = {};", type, other, source);
    each(
        partner.run, 1,
        [&](const Text& j) {
          write(result, sum_text({first, j}), other);
        },
        "j");
  };
  if (partner.threads < kWarpThreads) {
    return each(slot_count(x), partner.run, [&](const Text& i) {
      fetch(i, fmt("shuffle_xor({}, {})", read(x, i), partner.threads));
    });
  }
  const int64_t threads = lowering_.schedule.threads;
  const auto cell = [&](const Text& i, const Text& thread) {
    return fmt("smem + {} + ({} / {} * {} + {}) * {}", lowering_.scratch_offset, i, partner.run,
               threads, thread, size_bytes(x->dtype()));
  };
  const auto round = [&](const Text& start) {
    sync_tile_threads();
    each(partner.slots_a_round, partner.run, [&](const Text& i) {
      out_.line("shared_put<{}>({}, {});", type, cell(i, "thread"), read(x, sum_text({start, i})));
    });
    sync_tile_threads();
    each(partner.slots_a_round, partner.run, [&](const Text& i) {
      fetch(sum_text({start, i}),
            fmt("shared_get<{}>({})", type, cell(i, flipped("thread", partner.threads))));
    });
  };
  each(slot_count(x), partner.slots_a_round, round, "k");
}

/// Indices are clamped, since a lane that is not used may hold any.
void Emitter::emit_extract(Extract extract) {
  const Value* result = extract.op->result();
  const Value* shared = extract.source();
  const std::vector<Index> indices = extract.indices();
  define(result, [&](const Text& slot) {
    std::vector<Text> coordinates;
    for (const Index& index : indices) {
      const Text base = index.base->as_int() == 0 ? "0" : fmt("u32({})", read(index.base, slot));
      const Text lane = index.dim < 0 ? "0" : coordinate(result, index.dim, slot);
      const int64_t extent = shared->type.layout->extent(static_cast<int>(coordinates.size()));
      coordinates.push_back(
          fmt("minimum<u32>({}, {})", sum_text({base, times_text(lane, index.step)}), extent - 1));
    }
    return fmt("shared_get<{}>({})", c_type(result->dtype()), shared_address(shared, coordinates));
  });
}

}  // namespace deuteron::cuda
