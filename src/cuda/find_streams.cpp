#include <algorithm>
#include <cmath>
#include <map>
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

bool can_be_streamed(const Kernel& kernel, const Uses& uses, Op* load) {
  const Tensor* tensor = Access{load}.tensor();
  const Coordinates bases = Coordinates(load->operands).first(tensor->rank());
  const int64_t width = access_width({load});
  return !tensor->is_address_space && width > 1 &&
         width * size_bytes(tensor->dtype) >= kVectorBytes / 2 &&
         std::ranges::all_of(bases, &Value::is_scalar) && reads_anew(kernel, uses, load, bases);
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
    const double bytes = bytes_read(uses, load);
    if (!staying.contains(tensor->storage) && bytes >= least_bytes && bytes <= kMostStreamedBytes &&
        can_be_streamed(kernel, uses, load)) {
      load->attrs["streamed"] = int64_t{1};
    }
    if (uses.parent(load)->kind == OpKind::For) staying.insert(tensor->storage);
  }
}

/// Where the last of several loops over a large tensor is done with the cache, the first loops of
/// other blocks need it. Giving up what that loop loads and stores gains up to 12%.
void find_last_passes(const Kernel& kernel, const Uses& uses) {
  const std::set<int> written = storages_written(kernel.root);
  const auto is_constant = [](const Value* size) { return size->constant.has_value(); };
  std::map<int, std::vector<Op*>> loads;  // By storage.
  for (Op* load : ops_of_kind(kernel.root, OpKind::Load))
    loads[Access{load}.tensor()->storage].push_back(load);
  for (const auto& [storage, all] : loads) {
    Op* last = all.back();
    Op* loop = uses.parent(last);
    const Tensor* tensor = Access{last}.tensor();
    const auto is_in_earlier_loop = [&](const Op* load) {
      const Op* other = uses.parent(load);
      return other != loop && other->kind == OpKind::For && uses.parent(other) == uses.parent(loop);
    };
    if (loop->kind != OpKind::For || written.contains(storage) ||
        !std::ranges::all_of(tensor->sizes, is_constant) || bytes_of(tensor) < kLeastLoadedBytes ||
        std::ranges::none_of(all, is_in_earlier_loop) || !can_be_streamed(kernel, uses, last)) {
      continue;
    }
    last->attrs["streamed"] = int64_t{1};
    for (Op* store : ops_of_kind(loop, OpKind::Store)) {
      const Tensor* target = Access{store}.tensor();
      if (!loads.contains(target->storage) &&
          access_width({store}) * size_bytes(target->dtype) == kVectorBytes)
        store->attrs["streamed"] = int64_t{1};
    }
  }
}

}  // namespace

void find_streams(Kernel& kernel, Lowering& lowering) {
  if (!lowering.schedule.evict_first || !lowering.target.is_hopper()) return;
  const Uses uses(kernel);
  if (lowering.flat_loops.empty()) find_streamed_maps(kernel, uses, lowering);
  if (has_fence(kernel.root)) return;
  find_streamed_loads(kernel, uses);
  if (!lowering.schedule.tensor_cores) find_last_passes(kernel, uses);
}

}  // namespace deuteron::cuda
