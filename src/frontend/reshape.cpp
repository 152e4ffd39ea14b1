// Reshaping device tensors. Every axis of the result must still say which of its lanes are valid:
// merged axes become products, and a tile that is split becomes parts.
#include <algorithm>
#include <deque>
#include <utility>

#include "frontend/tensors.h"

namespace deuteron::frontend {
namespace {

bool is_constant_size(const ir::Axis* axis) { return is_slice(axis) && axis->length == nullptr; }

bool remove_one(Shape& axes, const ir::Axis* axis) {
  const auto found = std::find(axes.begin(), axes.end(), axis);
  if (found == axes.end()) return false;
  axes.erase(found);
  return true;
}

/// Takes the axes of the result from those of a tensor, front to back.
class Reshaper {
 public:
  Reshaper(Device& device, const Shape& shape)
      : device_(device), shape_(shape), tiles_(extent_of(shape).tiles) {
    for (ir::Axis* axis : real_axes(shape)) {
      for (ir::Axis* factor : factors_of(axis)) {
        if (!is_constant_size(factor)) {
          if (factor->block != 1) runs_.push_back({factor, fixed_lanes(factor)});
        } else if (!runs_.empty() && runs_.back().axis == nullptr) {
          runs_.back().lanes *= factor->block;
        } else {
          runs_.push_back({nullptr, factor->block});
        }
      }
    }
  }

  Shape take_all(std::vector<Extent> extents) {
    infer(extents);
    Shape result;
    for (const Extent& extent : extents) result.push_back(take(extent));
    return result;
  }

 private:
  /// What is left of a tile's axis, or, without an axis, of adjacent constant sizes.
  struct Run {
    ir::Axis* axis = nullptr;
    int64_t lanes = 0;  // 0 if the schedule picks them.
  };

  [[noreturn]] void refuse(std::string_view why) const {
    throw device_.host
        .error(Code::Shape,
               fmt("a tensor of shape {} cannot take this shape: {}", describe(shape_), why))
        .help(
            "a reshape may merge tile axes and split them again, and regroup constant sizes; to "
            "split a tile, give its dl.tile a block_size that the new sizes divide");
  }

  /// Checks the number of lanes, and works out the extent whose factor is -1, if there is one.
  void infer(std::vector<Extent>& extents) const {
    Extent rest = extent_of(shape_);
    Extent* open = nullptr;
    int64_t taken = 1;
    for (Extent& extent : extents) {
      if (extent.factor == -1 && open == nullptr) {
        open = &extent;
        continue;
      }
      bool overflows = __builtin_mul_overflow(taken, extent.factor, &taken);
      for (const ir::Axis* tile : extent.tiles) {
        if (remove_one(rest.tiles, tile)) continue;
        if (fixed_lanes(tile) == 0) refuse(fmt("it has no axis {}", tile->name));
        overflows = __builtin_mul_overflow(taken, tile->block, &taken) || overflows;
      }
      if (overflows || taken <= 0) refuse("the sizes do not match");
    }
    std::erase_if(rest.tiles, [&](const ir::Axis* tile) {
      rest.factor *= std::max<int64_t>(fixed_lanes(tile), 1);
      return fixed_lanes(tile) > 0;
    });
    // Splitting a tile needs its block size. Without a -1 the sizes would be right only by luck.
    if (open != nullptr && rest.factor % taken != 0 && !rest.tiles.empty())
      device_.pin(rest.tiles.back());
    if (rest.factor % taken != 0) refuse("the sizes do not match");
    rest.factor /= taken;
    if (open != nullptr) {
      *open = rest;
    } else if (rest.factor != 1 || !rest.tiles.empty()) {
      refuse("the sizes do not match");
    }
  }

  ir::Axis* take(const Extent& extent) {
    int64_t lanes = extent.factor;
    Shape named;
    for (ir::Axis* tile : extent.tiles) {
      if (tile->block != 1 && std::find(tiles_.begin(), tiles_.end(), tile) != tiles_.end()) {
        named.push_back(tile);
      } else {
        lanes *= tile->block;
      }
    }
    const bool renames = named.empty() && extent.factor == 1 && extent.tiles.size() == 1;
    Shape factors;
    while (lanes > 1 || !named.empty()) {
      if (runs_.empty()) refuse("its axes are in another order");
      Run& run = runs_.front();
      if (run.axis != nullptr && run.lanes == fixed_lanes(run.axis) &&
          remove_one(named, run.axis)) {
        factors.push_back(run.axis);
        runs_.pop_front();
        continue;
      }
      const int64_t length = std::min(run.lanes, lanes);
      if (length <= 1 || run.lanes % length != 0 || lanes % length != 0) {
        refuse("its axes are in another order");
      }
      lanes /= length;
      run.lanes /= length;
      append(factors, part_of(run.axis, length, run.lanes));
      if (run.lanes == 1) runs_.pop_front();
    }
    return renames ? renamed(factors, extent.tiles[0]) : joined(factors);
  }

  void append(Shape& factors, ir::Axis* axis) const {
    if (!factors.empty() && is_constant_size(factors.back()) && is_constant_size(axis)) {
      factors.back() = device_.slice(factors.back()->block * axis->block);
    } else {
      factors.push_back(axis);
    }
  }

  TilePart origin(ir::Axis* axis) const {
    const auto found = device_.parts.find(axis);
    return found == device_.parts.end() ? TilePart{axis, 1} : found->second;
  }

  /// The axis of `length` lanes of `axis` that lie `stride` apart.
  ir::Axis* part_of(ir::Axis* axis, int64_t length, int64_t stride) const {
    if (axis == nullptr) return device_.slice(length);
    if (length == axis->block) return axis;
    const TilePart part{origin(axis).whole, origin(axis).stride * stride};
    if (device_.jagged.contains(part.whole)) refuse("a jagged axis cannot be split");
    if (valid_multiple(device_, part.whole) % (part.stride * length) == 0)
      return device_.slice(length);
    for (ir::Axis* known : device_.kernel.axes) {
      if (known->block != length || !device_.parts.contains(known)) continue;
      if (origin(known).whole == part.whole && origin(known).stride == part.stride) return known;
    }
    ir::Axis* made =
        device_.kernel.add_axis({.name = fmt("{}_by_{}", part.whole->name, part.stride),
                                 .block = length,
                                 .size_hint = length});
    device_.parts.emplace(made, part);
    return made;
  }

  bool lie_within(const Shape& factors, const ir::Axis* whole) const {
    return std::all_of(factors.begin(), factors.end(), [&](ir::Axis* factor) {
      return is_constant_size(factor) || origin(factor).whole == whole;
    });
  }

  /// Parts that make up a tile again give that tile.
  ir::Axis* joined(const Shape& factors) const {
    if (factors.size() < 2 || !device_.parts.contains(factors[0])) return device_.product(factors);
    const TilePart first = origin(factors[0]);
    int64_t stride = first.stride;
    for (size_t i = 1; i < factors.size(); ++i) {
      const int64_t lanes = fixed_lanes(factors[i]);
      if (lanes == 0 || stride % lanes != 0) return device_.product(factors);
      stride /= lanes;
      const bool is_in_place = is_constant_size(factors[i]) || origin(factors[i]).stride == stride;
      if (!is_in_place) return device_.product(factors);
    }
    const bool is_whole = stride == 1 && first.stride * factors[0]->block == first.whole->block;
    return is_whole && lie_within(factors, first.whole) ? first.whole : device_.product(factors);
  }

  /// `tile` in the place of other axes of as many lanes, which must not lose a mask by it.
  ir::Axis* renamed(const Shape& factors, ir::Axis* tile) const {
    const auto is_full = [&](ir::Axis* factor) {
      return is_constant_size(factor) ||
             (!device_.parts.contains(factor) && valid_multiple(device_, factor) == factor->block);
    };
    if (joined(factors) == tile || std::all_of(factors.begin(), factors.end(), is_full))
      return tile;
    refuse(fmt("it has no axis {}", tile->name));
  }

  Device& device_;
  const Shape& shape_;
  Shape tiles_;
  std::deque<Run> runs_;
};

/// Whether `extents` name the dimensions of `shape`, but for those of size 1; -1 names any.
std::optional<Shape> same_axes(const Shape& shape, const std::vector<Extent>& extents) {
  const Shape axes = real_axes(shape);
  Shape result;
  size_t next = 0;
  bool has_open = false;
  for (const Extent& extent : extents) {
    if (extent.factor == 1 && extent.tiles.empty()) {
      result.push_back(nullptr);
      continue;
    }
    if (next == axes.size()) return std::nullopt;
    const Extent own = extent_of({axes[next]});
    const bool is_open = extent.factor == -1 && !std::exchange(has_open, true);
    if (!is_open && (own.factor != extent.factor || own.tiles != extent.tiles)) return std::nullopt;
    result.push_back(axes[next++]);
  }
  return next == axes.size() ? std::optional(result) : std::nullopt;
}

Shape reshaped_axes(Device& device, const Shape& shape, std::vector<Extent> extents) {
  if (is_empty(shape)) {
    throw device.host
        .error(Code::Shape,
               fmt("a tensor of shape {} cannot take this shape: it is empty", describe(shape)))
        .help("test the size first");
  }
  if (std::optional<Shape> axes = same_axes(shape, extents)) return *axes;
  for (const ir::Axis* axis : real_axes(shape)) {
    if (axis->length != nullptr) device.pin(axis);
  }
  return Reshaper(device, shape).take_all(std::move(extents));
}

}  // namespace

Shape factors_of(ir::Axis* axis) {
  if (axis == nullptr || axis->factors.empty()) return {axis};
  Shape all;
  for (ir::Axis* factor : axis->factors) {
    const Shape inner = factors_of(factor);
    all.insert(all.end(), inner.begin(), inner.end());
  }
  return all;
}

Extent extent_of(const Shape& shape) {
  Extent extent{is_empty(shape) ? 0 : 1};
  for (ir::Axis* axis : real_axes(shape)) {
    for (ir::Axis* factor : factors_of(axis)) {
      if (is_constant_size(factor)) {
        extent.factor *= factor->block;
      } else {
        extent.tiles.push_back(factor);
      }
    }
  }
  return extent;
}

ir::Axis* axis_of(Device& device, const Extent& extent) {
  ir::Axis* constant = device.slice(extent.factor);
  if (extent.tiles.empty() || constant == empty_axis()) return constant;
  Shape factors = extent.tiles;
  if (constant != nullptr) factors.push_back(constant);
  return device.product(factors);
}

Tensor reshape(Device& device, const Tensor& x, std::vector<Extent> extents) {
  const Shape shape = reshaped_axes(device, x.shape, std::move(extents));
  if (x.value->is_scalar()) return splat(x.value, shape);
  if (real_axes(shape) != real_axes(x.shape)) {
    return dense(device.builder().reshape(materialize(device, x), real_axes(shape)), shape);
  }
  Tensor result = splat(x.value, shape);
  for (int from = 0, to = 0; from < x.rank(); ++from) {
    if (x.shape[from] == nullptr) continue;
    while (shape[to] == nullptr) ++to;
    result.dims[to++] = x.dims[from];
  }
  return result;
}

}  // namespace deuteron::frontend
