#include "autodiff/partial_sums.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "autodiff/side_kernels.h"
#include "passes/access_facts.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

// The sums that a multiprocessor's registers hold, beside the tiles that it streams.
constexpr double kSumsOfProcessor = 16384;
constexpr double kMostChunksOfProcessor = 4;
// A chunk reads at least this many elements, and this many times as many as its part has.
constexpr double kLeastChunkElements = 8192;
constexpr double kLeastTermsOfSum = 8;
// With dots: the sums of a tile, and the terms that make a chunk worth its part. The schedule can
// split a loop this many ways by itself.
constexpr double kSumsOfTile = 128 * 256;
constexpr double kLeastTermsOfProduct = 1024;
constexpr double kScheduledSplits = 4;

constexpr int64_t kMostParts = 1 << 16;
// Up to this many are added one by one. As an axis, they would be dealt out to too many threads.
constexpr int64_t kFewParts = 8;

double slice_elements(const Value* value, const std::vector<Scope>& scopes) {
  double count = 1;
  for (const Axis* axis : value->type.axes) {
    const auto runs_over = [&](const Scope& scope) { return scope.range.axis == axis; };
    if (std::ranges::any_of(scopes, runs_over)) continue;
    count *= static_cast<double>(axis->length != nullptr ? std::max<int64_t>(axis->length->hint, 1)
                                                         : std::max<int64_t>(axis->block, 1));
  }
  return count;
}

/// The most chunks that load all processors alike. Where there are fewer than those, clusters
/// share a chunk, and cannot use every processor.
double in_whole_waves(double count, double processors) {
  const double unit = count < processors ? processors * 10 / 11 : processors;
  return unit * std::exp2(std::floor(std::log2(count / unit)));
}

// In these two, the first index of `place` is that of the part.

Value* sum_in_turn(Builder& builder, Place place, Tensor* parts, int64_t count) {
  Value* sum = place.load(builder, parts);
  for (int64_t i = 1; i < count; ++i) {
    place.indices[0].base = builder.kernel().index(i);
    sum = builder.pointwise(OpKind::Add, {sum, place.load(builder, parts)});
  }
  return sum;
}

Value* sum_along(Builder& builder, Place place, Tensor* parts, Axis* axis) {
  for (Index& index : place.indices) index.dim += index.dim >= 0 ? 1 : 0;
  place.indices[0].dim = 0;
  place.axes.insert(place.axes.begin(), axis);
  return builder.reduce(OpKind::Add, place.load(builder, parts), 0);
}

}  // namespace

int64_t chunk_count(const BoundKernel& bound, const Nest& nest, int processor_count) {
  double terms = 1;
  double copies = 1;
  int summed_ranges = 0;
  for (size_t i = 0; i < nest.parts.size(); ++i) {
    if (nest.scope(i).is_branch()) continue;
    (nest.parts[i] == Part::Summed ? terms : copies) *=
        static_cast<double>(likely_length(nest.scope(i).range));
    summed_ranges += nest.parts[i] == Part::Summed ? 1 : 0;
  }
  const Uses uses(bound.kernel);
  double sums = 0;
  for (Op* op : contributions_of(bound)) {
    const Nest own(reach_of(uses, {op}));
    if (own.has_sums()) sums += copies * slice_elements(Access{op}.value(), own.reach.scopes);
  }
  double widest = 1;  // The elements of one term.
  for (const Op* load : ops_of_kind(bound.kernel.root, OpKind::Load))
    widest = std::max(widest, slice_elements(load->result(), scopes_of(uses, load)));

  const auto processors = static_cast<double>(processor_count);
  double count = 0;
  if (ops_of_kind(bound.kernel.root, OpKind::Dot).empty()) {
    count = std::min(
        {processors * std::min(kSumsOfProcessor / sums, kMostChunksOfProcessor),
         terms * copies * widest / std::max(kLeastChunkElements, sums * kLeastTermsOfSum)});
    if (copies == 1) count = in_whole_waves(count, processors);
    if (copies == 1) count = std::max(count, std::min(processors / 8, terms / kLeastTermsOfSum));
    if (terms * copies * widest <= 2 * kLeastChunkElements) count = 1;
  } else {
    count = std::min(processors / std::ceil(sums / kSumsOfTile), terms / kLeastTermsOfProduct);
    const bool splits_itself = summed_ranges == 1 && !nest.innermost()->regions.empty() &&
                               nest.innermost()->kind == OpKind::For;
    if (splits_itself && count <= kScheduledSplits) count = 1;
  }
  return std::max<int64_t>(static_cast<int64_t>(count), 1);
}

std::optional<BoundKernel> add_parts_later(BoundKernel& bound, std::vector<Scratch>& scratch) {
  Kernel& kernel = bound.kernel;
  const Uses uses(kernel);
  const std::vector<Range> all = ranges(kernel.root);
  const int64_t chunks = all[0].end->as_int().value_or(0);
  if (all[0].axis != nullptr || all[0].begin->as_int() != 0 || chunks < 2 || chunks > kMostParts)
    return std::nullopt;
  std::vector<std::pair<Op*, Spill>> parts;
  for (Op* op : contributions_of(bound)) {
    const Reach reach = reach_of(uses, {op});
    if (uses.parent(op) != kernel.root || reach.parts[0] != Part::Summed ||
        std::ranges::count(reach.parts, Part::Summed) > 1 ||
        Cone(address_of({op})).follows(reach.scopes[0])) {
      continue;
    }
    const auto spill =
        Spill::make(bound, scratch, reach.scopes, Access{op}.value(), contiguous_dim({op}));
    if (spill) parts.emplace_back(op, *spill);
  }
  if (parts.empty()) return std::nullopt;

  BoundKernel total = side_kernel(bound, "total", [&] {
    ValueMap map;
    Builder builder = open_root(kernel, {all.begin() + 1, all.end()}, map);
    map.set(all[0].position, kernel.index(0));
    Axis* chunk =
        chunks > kFewParts ? kernel.add_axis({.name = "chunk", .block = chunks}) : nullptr;
    for (const auto& part : parts) {
      Value* value = Access{part.first}.value();
      const Place place{part.second.indices(builder, map), value->type.axes};
      for (Value* operand : address_of({part.first})) recompute(builder, operand, map);
      Tensor* tensor = part.second.tensor;
      map.set(value, chunk != nullptr ? sum_along(builder, place, tensor, chunk)
                                      : sum_in_turn(builder, place, tensor, chunks));
      clone(builder, part.first, map);
    }
  });
  spread_slices(total);
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap&) {
    const auto part = std::ranges::find(parts, op, &std::pair<Op*, Spill>::first);
    if (part == parts.end()) return false;
    builder.store(part->second.tensor, part->second.indices(builder, {}), Access{op}.value());
    return true;
  });
  return total;
}

}  // namespace deuteron::autodiff
