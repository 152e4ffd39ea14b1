#include "cuda/reshape_layout.h"

#include <algorithm>
#include <array>
#include <utility>

namespace deuteron::cuda {

using namespace ir;

namespace {

/// Row-major strides over padded lanes, after one for the whole tile.
Ints strides_of(const std::vector<Axis*>& axes, const Mapping& mapping) {
  Ints strides(axes.size() + 1, 1);
  for (size_t i = axes.size(); i-- > 0;) strides[i] = strides[i + 1] * mapping.lanes(axes[i]);
  return strides;
}

/// Each padded dimension: the elements before it, its block and its lanes.
std::vector<std::array<int64_t, 3>> padding_of(const std::vector<Axis*>& axes,
                                               const Mapping& mapping) {
  std::vector<std::array<int64_t, 3>> padding;
  int64_t before = 1;
  for (const Axis* axis : axes) {
    if (mapping.lanes(axis) != axis->block)
      padding.push_back({before, axis->block, mapping.lanes(axis)});
    before *= axis->block;
  }
  return padding;
}

/// Cuts digits where they cross from one of the new dimensions to the next.
bool regroup(Digits& digits, const Ints& from, const Ints& to) {
  for (Digit digit : std::exchange(digits, {})) {
    if (digit.dim == Digit::kCopies) digits.push_back(digit);
    if (digit.dim == Digit::kCopies) continue;
    for (int64_t flat = digit.stride * from[digit.dim + 1]; digit.size > 1;) {
      const auto inner = std::ranges::find_if(to, [&](int64_t stride) { return stride <= flat; });
      const int64_t outer = *(inner - 1);
      const int64_t size = std::min(digit.size, outer / flat);
      if (flat % *inner != 0 || outer % flat != 0 || digit.size % size != 0) return false;
      digits.push_back({size, static_cast<int>(inner - to.begin()) - 1, flat / *inner});
      digit.size /= size;
      flat *= size;
    }
  }
  return true;
}

}  // namespace

std::optional<Layout> reshaped(const Layout& layout, const std::vector<Axis*>& from,
                               const std::vector<Axis*>& to, const Mapping& mapping) {
  const bool is_shared_out =
      std::ranges::any_of(layout.blocks, [](Digit digit) { return digit.dim >= 0; }) ||
      mapping.count_shared_out(to) > 0;
  if (is_shared_out || to.empty() || padding_of(from, mapping) != padding_of(to, mapping))
    return std::nullopt;
  Layout result = layout;
  const Ints old_strides = strides_of(from, mapping);
  const Ints new_strides = strides_of(to, mapping);
  if (!regroup(result.slots, old_strides, new_strides) ||
      !regroup(result.threads, old_strides, new_strides)) {
    return std::nullopt;
  }
  return result.canonical();
}

}  // namespace deuteron::cuda
