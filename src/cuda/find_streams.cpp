#include <algorithm>
#include <cmath>
#include <set>
#include <span>
#include <unordered_set>

#include "cuda/lowering.h"
#include "passes/effects.h"
#include "passes/integer_facts.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

// Sparing the L2 cache gains up to 5% on narrow weights with few rows, but costs 2% on the 2 GB of
// decoding_attention.
constexpr double kMostStreamedBytes = 256e6;

// The threads' own loads gain up to 8% in reductions. They gain nothing on what fits the cache, and
// lose 2% beside stores of as many bytes.
constexpr double kLeastLoadedBytes = 32e6;
constexpr double kLeastLoadsPerStore = 8;

using Coordinates = std::span<Value* const>;

double bytes_of(const Tensor* tensor) {
  double bytes = size_bytes(tensor->dtype);
  for (const Value* size : tensor->sizes)
    bytes *= static_cast<double>(size->as_int().value_or(Axis::kUnbounded));
  return bytes;
}

/// The most that a launch can read by a load that repeats nothing.
double bytes_read(const Uses& uses, Op* load) {
  const Type& tile = load->result()->type;
  auto bytes = static_cast<double>(element_count(tile) * size_bytes(tile.dtype));
  for (const Range& range : uses.ranges_around(load)) {
    bytes *= std::ceil(static_cast<double>(known_length(range).high) /
                       static_cast<double>(range.stride()));
  }
  return std::min(bytes, bytes_of(Access{load}.tensor()));
}

/// Whether a loop covers no more than one step of `outer`, as over the parts of a split sum.
bool stays_in_step(const Range& inner, const Range& outer) {
  return inner.begin == outer.position && known_length(inner).high <= outer.stride();
}

/// The scalars that tell the positions of a range apart. Several share a quotient, and the
/// iterations of loops whose bounds merely follow them. With `trusts_tables`, what a position looks
/// up is taken to differ too, as are the rows between two such bounds.
std::unordered_set<const Value*> told_by(const Kernel& kernel, const Range& range,
                                         bool trusts_tables) {
  using enum OpKind;
  std::unordered_set<const Value*> values{range.position};
  const auto is_told = [&](const Value* value) { return values.contains(value); };
  walk(kernel.root, [&](const Op* op) {
    const OpKind kind = op->kind;
    if (kind == For && (stays_in_step(ranges(op)[0], range) ||
                        (trusts_tables && is_told(op->operands[0]) && is_told(op->operands[1]))))
      values.insert(ranges(op)[0].position);
    const bool looks_up =
        kind == Load || kind == Min || kind == Max || kind == Select || kind == Mod;
    const bool keeps = kind == Add || kind == Mul || kind == Cast ||
                       (trusts_tables && looks_up && op->result()->is_scalar());
    if (keeps && std::ranges::any_of(op->operands, is_told)) values.insert(op->result());
  });
  return values;
}

/// Whether each run of `op` reads another tile. The items of a kernel with dots often look up the
/// same tiles, as those of block-sparse attention do.
bool reads_anew(const Kernel& kernel, const Uses& uses, const Op* op, Coordinates coordinates) {
  const bool is_ring = op->kind == OpKind::RingTake;
  return std::ranges::all_of(uses.ranges_around(op), [&](const Range& range) {
    if (known_length(range).high <= range.stride()) return true;
    const auto told = told_by(kernel, range, !is_ring || range.position->owner != kernel.root);
    return std::ranges::any_of(coordinates, [&](Value* x) { return told.contains(x); });
  });
}

void find_streamed_maps(const Kernel& kernel, const Uses& uses, Lowering& lowering) {
  for (const Op* take : ops_of_kind(kernel.root, OpKind::RingTake)) {
    if (!take->has("maps")) continue;
    Coordinates rest = take->operands;
    for (const int64_t map : take->get<Ints>("maps")) {
      const Coordinates coordinates = rest.first(lowering.maps[map].box.size());
      rest = rest.subspan(coordinates.size());
      if (bytes_of(kernel.tensors[lowering.maps[map].tensor]) <= kMostStreamedBytes &&
          reads_anew(kernel, uses, take, coordinates)) {
        lowering.streamed_maps.insert(map);
      }
    }
  }
}

/// A tensor that the kernel writes must stay, as must one that a later loop loads again.
void find_streamed_loads(const Kernel& kernel, const Uses& uses) {
  std::set<int> staying = storages_written(kernel.root);
  std::vector<Op*> loads = ops_of_kind(kernel.root, OpKind::Load);
  std::ranges::reverse(loads);
  double least_bytes = kLeastLoadedBytes;
  for (const Tensor* tensor : kernel.tensors) {
    if (staying.contains(tensor->storage))
      least_bytes = std::max(least_bytes, kLeastLoadsPerStore * bytes_of(tensor));
  }
  for (Op* load : loads) {
    const Tensor* tensor = Access{load}.tensor();
    const Coordinates bases = Coordinates(load->operands).first(tensor->rank());
    const double bytes = bytes_read(uses, load);
    const int64_t width = access_width({load});
    if (!staying.contains(tensor->storage) && !tensor->is_address_space && bytes >= least_bytes &&
        bytes <= kMostStreamedBytes && width > 1 &&
        width * size_bytes(tensor->dtype) >= kVectorBytes / 2 &&
        std::ranges::all_of(bases, &Value::is_scalar) && reads_anew(kernel, uses, load, bases)) {
      load->attrs["streamed"] = int64_t{1};
    }
    if (uses.parent(load)->kind == OpKind::For) staying.insert(tensor->storage);
  }
}

}  // namespace

void find_streams(Kernel& kernel, Lowering& lowering) {
  if (!lowering.schedule.evict_first || !lowering.target.is_hopper()) return;
  const Uses uses(kernel);
  if (lowering.flat_loops.empty()) find_streamed_maps(kernel, uses, lowering);
  if (!has_fence(kernel.root)) find_streamed_loads(kernel, uses);
}

}  // namespace deuteron::cuda
