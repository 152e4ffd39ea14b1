#include "ir/spelling.h"

#include <algorithm>

namespace deuteron::ir {

std::optional<int> only_place_of(const Axis* axis, const std::vector<Axis*>& axes) {
  if (std::count(axes.begin(), axes.end(), axis) != 1) return std::nullopt;
  return static_cast<int>(std::find(axes.begin(), axes.end(), axis) - axes.begin());
}

std::optional<Ints> dims_by_identity(const std::vector<Axis*>& from, const std::vector<Axis*>& to) {
  Ints dims;
  for (const Axis* axis : from) {
    const auto place = only_place_of(axis, to);
    if (!place) return std::nullopt;
    dims.push_back(*place);
  }
  return dims;
}

std::optional<Ints> row_major_strides(const std::vector<Value*>& sizes) {
  Ints strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i > 1; --i) {
    const auto size = sizes[i - 1]->as_int();
    if (!size || __builtin_mul_overflow(strides[i - 1], *size, &strides[i - 2]))
      return std::nullopt;
  }
  return strides;
}

}  // namespace deuteron::ir
