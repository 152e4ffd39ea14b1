#include "support/strides.h"

#include <algorithm>
#include <numeric>

namespace deuteron {

std::vector<int64_t> slowest_first(std::span<const int64_t> strides) {
  std::vector<int64_t> order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
    return strides[a] != strides[b] ? strides[a] > strides[b] : a < b;
  });
  return order;
}

bool strides_may_overlap(std::span<const int64_t> sizes, std::span<const int64_t> strides) {
  const std::vector<int64_t> order = slowest_first(strides);
  int64_t last = 0;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    if (sizes[*dim] > 1 && strides[*dim] <= last) return true;
    last += (sizes[*dim] - 1) * strides[*dim];
  }
  return false;
}

}  // namespace deuteron
