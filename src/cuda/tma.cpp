#include "cuda/tma.h"

#include <algorithm>

#include "cuda/ops.h"
#include "passes/access_facts.h"
#include "passes/integer_facts.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

constexpr size_t kMostDims = 5;
constexpr int64_t kMostStrideBytes = int64_t{1} << 40;

bool is_same_number(const Value* a, const Value* b) {
  return a == b || (a->constant && a->as_int() == b->as_int());
}

/// Whether a range that ends at `end` stops after a whole tile, or else at `size` or past it.
bool stops_cleanly(const Range& range, Value* end, const Value* size, int depth = 0) {
  if (is_at_least(end, size) || is_always_full({range.begin, end, range.axis})) return true;
  if (depth > 8) return false;
  const auto clean = [&](Value* other) { return stops_cleanly(range, other, size, depth + 1); };
  if (end->is(OpKind::Min) || end->is(OpKind::Max))
    return std::ranges::all_of(end->def->operands, clean);
  if (end->is(OpKind::Select)) return clean(end->def->operands[1]) && clean(end->def->operands[2]);
  if (end->owner == nullptr || is_combination(end->owner->kind)) return false;
  // The end of an outer loop's tile is its position plus its block, or that loop's end.
  return std::ranges::any_of(ranges(end->owner), [&](const Range& outer) {
    return outer.stop == end && outer.stride() % range.stride() == 0 && clean(outer.end) &&
           is_multiple_of(outer.begin, range.stride()) &&
           is_multiple_of(range.begin, range.stride());
  });
}

}  // namespace

std::optional<TmaAccess> match_tma(const Kernel& kernel, Access access) {
  const Tensor* tensor = access.tensor();
  const int fast_dim = contiguous_dim(access);
  const int rank = access.value()->type.rank();
  if (rank > 2 || fast_dim < 0 || tensor->alignment_bytes < kVectorBytes ||
      tensor->is_address_space)
    return std::nullopt;
  const std::vector<Index> indices = access.indices();
  if (std::ranges::count(indices, 1 - fast_dim, &Index::dim) != rank - 1) return std::nullopt;

  const int element_bytes = size_bytes(tensor->dtype);
  const int64_t unit = kVectorBytes / element_bytes;
  const auto number = std::ranges::find(kernel.tensors, tensor) - kernel.tensors.begin();
  TmaAccess tma{{static_cast<int>(number), tensor->dtype}, {}, fast_dim};
  for (const int dim : {fast_dim, 1 - fast_dim, -1}) {
    for (size_t i = indices.size(); i-- > 0;) {
      if (indices[i].dim != dim) continue;
      // The launch checks the limits of a size or a stride that comes at run time.
      const int64_t size = tensor->sizes[i]->as_int().value_or(2);
      const int64_t stride = tensor->strides[i]->as_int().value_or(1);
      if (dim < 0 && (size == 1 || stride == 0)) continue;
      const bool aligned =
          is_multiple_of(dim == fast_dim ? indices[i].base : tensor->strides[i], unit);
      if (!aligned || !indices[i].base->is_scalar() || (dim >= 0 && indices[i].step != 1) ||
          size <= 0 || size > INT32_MAX || stride <= 0 ||
          stride >= kMostStrideBytes / element_bytes) {
        return std::nullopt;
      }
      tma.map.sizes.push_back(host_int(kernel, tensor->sizes[i]));
      tma.map.strides.push_back(host_int(kernel, tensor->strides[i]));
      tma.map.box.push_back(dim == fast_dim ? panel_columns(tensor->dtype) : 1);
      tma.coordinates.push_back(indices[i].base);
    }
  }
  if (tma.coordinates.size() == 1) {
    tma.map.sizes.push_back({1});
    tma.map.strides.push_back({unit});
    tma.map.box.push_back(1);
    tma.coordinates.push_back(kernel.index(0));
  }
  if (tma.coordinates.size() > kMostDims) return std::nullopt;
  return tma;
}

bool ends_with_tensor(Access access, int dim, const std::optional<Range>& range, int64_t lanes) {
  const std::vector<Index> indices = access.indices();
  const auto index = std::ranges::find(indices, dim, &Index::dim);
  const Value* size = access.tensor()->sizes[index - indices.begin()];
  const int64_t block = access.value()->type.axes[dim]->block;
  if (lanes == block && (!range || is_always_full(*range))) return true;
  if (!range) return index->base->as_int() && *index->base->as_int() + block == size->as_int();
  const bool only_tile = known_length(*range).high <= block;
  if (index->base != range->position) return false;
  return lanes == block ? stops_cleanly(*range, range->end, size)
                        : only_tile && is_same_number(range->end, size);
}

}  // namespace deuteron::cuda
