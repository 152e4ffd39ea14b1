// How a tensor's elements lie in memory.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ir/ir.h"

namespace deuteron {

constexpr int kVectorBytes = 16;  // What a new tensor's address is a multiple of.

struct Layout {
  ir::Ints sizes;
  ir::Ints strides;  // In elements.

  static Layout contiguous(std::span<const int64_t> sizes);

  bool is_empty() const;

  /// The elements from the first to the last, with those that it steps over.
  int64_t span() const;

  /// False only if no two elements share an address, as those of an expanded tensor do.
  bool may_overlap_itself() const;

  /// The dimensions from the slowest to the fastest, if the elements lie without gaps or overlaps.
  std::optional<ir::Ints> dense_order() const;

  /// Whether each index has the same offset in both.
  bool matches(std::span<const int64_t> other_sizes, std::span<const int64_t> other_strides) const;
};

}  // namespace deuteron
