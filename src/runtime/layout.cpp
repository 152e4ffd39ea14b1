#include "runtime/layout.h"

#include <algorithm>

#include "runtime/dlpack.h"
#include "support/strides.h"

namespace deuteron {

Layout Layout::contiguous(std::span<const int64_t> sizes) {
  return {{sizes.begin(), sizes.end()}, dlpack::row_major_strides(sizes)};
}

bool Layout::is_empty() const { return std::find(sizes.begin(), sizes.end(), 0) != sizes.end(); }

int64_t Layout::span() const {
  int64_t last = 0;
  for (size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
  return is_empty() ? 0 : last + 1;
}

bool Layout::may_overlap_itself() const {
  return !is_empty() && strides_may_overlap(sizes, strides);
}

std::optional<ir::Ints> Layout::dense_order() const {
  ir::Ints order = slowest_first(strides);
  int64_t count = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    if (sizes[*dim] > 1 && strides[*dim] != count) return std::nullopt;
    count *= sizes[*dim];
  }
  return order;
}

bool Layout::matches(std::span<const int64_t> other_sizes,
                     std::span<const int64_t> other_strides) const {
  if (!std::equal(sizes.begin(), sizes.end(), other_sizes.begin(), other_sizes.end())) return false;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] > 1 && strides[i] != other_strides[i]) return is_empty();
  }
  return true;
}

}  // namespace deuteron
