// The masks that the IR does not know: those of merged, split and jagged axes.
#include <algorithm>
#include <numeric>
#include <set>

#include "frontend/tensors.h"

namespace deuteron::frontend {
namespace {

/// The number of valid lanes of an axis that the IR masks, or null if all are valid.
ir::Value* valid_count(Device& device, ir::Axis* axis) {
  if (!is_real(axis) || axis->block == 1) return nullptr;
  const ir::Range* range = device.loop_over(axis);
  return range == nullptr ? axis->length : device.emit(OpKind::Sub, {range->stop, range->position});
}

/// 0, 1, 2, ... along one dimension of `shape`.
Tensor lanes_of(Device& device, const Shape& shape, size_t dim) {
  Tensor lanes = splat(device.builder().iota(shape[dim], device.kernel.index_dtype), shape);
  lanes.dims[dim] = 0;
  return lanes;
}

std::optional<Tensor> lane_mask(Device& device, const Shape& shape, size_t dim) {
  ir::Value* count = valid_count(device, shape[dim]);
  if (count == nullptr) return std::nullopt;
  return map(device, OpKind::Lt, {lanes_of(device, shape, dim), splat(count, {})});
}

std::optional<Tensor> both(Device& device, const std::optional<Tensor>& a,
                           const std::optional<Tensor>& b) {
  if (!a || !b) return a ? a : b;
  return map(device, OpKind::And, {*a, *b});
}

/// A shape with its products spelled out.
class Factors {
 public:
  Factors(Device& device, const Shape& shape) : device_(device), shape_(shape) {
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      for (ir::Axis* factor : factors_of(shape[dim])) {
        axes_.push_back(factor);
        owners_.push_back(dim);
      }
    }
  }

  std::optional<Tensor> mask(const std::vector<bool>& chosen, bool may_lack_parents) {
    Shape wanted;
    for (size_t i = 0; i < axes_.size(); ++i) {
      if (chosen[owners_[i]]) wanted.push_back(axes_[i]);
    }
    std::optional<Tensor> valid;
    for (size_t i = 0; i < axes_.size(); ++i) {
      const bool is_chosen = chosen[owners_[i]];
      if (is_chosen && axes_[i] != shape_[owners_[i]]) {
        valid = both(device_, valid, lane_mask(device_, axes_, i));
      }
      if (is_chosen && device_.parts.contains(axes_[i])) valid = both(device_, valid, part_mask(i));
      if (!device_.jagged.contains(axes_[i])) continue;
      if (may_lack_parents && !has_parent(axes_, axes_[i])) continue;
      if (is_chosen || has_parent(wanted, axes_[i])) valid = both(device_, valid, jagged_mask(i));
    }
    return valid ? std::optional(merged(*valid)) : std::nullopt;
  }

  /// Whether it has a jagged axis within `dim`, and none of that axis's parents.
  bool lacks_parents(size_t dim) const {
    const Shape factors = factors_of(shape_[dim]);
    return std::any_of(factors.begin(), factors.end(), [&](const ir::Axis* axis) {
      return device_.jagged.contains(axis) && !has_parent(axes_, axis);
    });
  }

 private:
  bool has_parent(const Shape& axes, const ir::Axis* jagged) const {
    const Shape& parents = device_.jagged.at(jagged).shape;
    return std::find_first_of(axes.begin(), axes.end(), parents.begin(), parents.end()) !=
           axes.end();
  }

  /// The lanes that lie before the end of the tile. Parts that are gone count as their first lane.
  std::optional<Tensor> part_mask(size_t at) {
    ir::Axis* whole = device_.parts.at(axes_[at]).whole;
    ir::Value* count = valid_count(device_, whole);
    if (count == nullptr) return std::nullopt;
    Tensor lane = splat(device_.kernel.index(0), {});
    std::set<int64_t> strides;
    const auto add = [&](size_t i) {
      const auto part = device_.parts.find(axes_[i]);
      if (part == device_.parts.end() || part->second.whole != whole) return;
      if (!strides.insert(part->second.stride).second) return;
      const Tensor stride = splat(device_.kernel.index(part->second.stride), {});
      lane = map(device_, OpKind::Add,
                 {lane, map(device_, OpKind::Mul, {lanes_of(device_, axes_, i), stride})});
    };
    add(at);
    for (size_t i = 0; i < axes_.size(); ++i) add(i);
    return map(device_, OpKind::Lt, {lane, splat(count, {})});
  }

  Tensor jagged_mask(size_t at) {
    ir::Axis* axis = axes_[at];
    Tensor lengths = device_.jagged.at(axis);
    for (int i = lengths.rank(); i-- > 0;) {
      if (has_one_lane(lengths.shape[i])) lengths = squeeze(device_, lengths, i);
    }
    Tensor placed = splat(lengths.value, axes_);
    for (int i = 0; i < lengths.rank(); ++i) {
      if (std::count(axes_.begin(), axes_.end(), lengths.shape[i]) != 1) {
        throw device_.host
            .error(Code::Shape, fmt("a tensor of shape {} has the jagged axis {}, so it needs its "
                                    "parent axis {}, once",
                                    describe(shape_), axis->name, lengths.shape[i]->name))
            .help(fmt("each lane of {} has its own length; index with both, as in "
                      "starts[:, None] + {}.index[None, :]",
                      lengths.shape[i]->name, axis->name));
      }
      placed.dims[std::find(axes_.begin(), axes_.end(), lengths.shape[i]) - axes_.begin()] =
          lengths.dims[i];
    }
    const Tensor first = splat(device_.loop_over(axis)->position, {});
    return map(device_, OpKind::Lt,
               {map(device_, OpKind::Add, {first, lanes_of(device_, axes_, at)}), placed});
  }

  /// `x`, which has the factors as its shape, in the shape itself.
  Tensor merged(const Tensor& x) {
    std::vector<bool> varies(shape_.size());
    for (size_t i = 0; i < axes_.size(); ++i)
      varies[owners_[i]] = varies[owners_[i]] || x.dims[i] >= 0;
    std::vector<bool> wanted(axes_.size());
    for (size_t i = 0; i < axes_.size(); ++i) wanted[i] = varies[owners_[i]];
    Tensor result = splat(materialize(device_, x, wanted), shape_);
    Shape kept;
    for (size_t dim = 0; dim < shape_.size(); ++dim) {
      if (!varies[dim]) continue;
      result.dims[dim] = static_cast<int>(kept.size());
      kept.push_back(shape_[dim]);
    }
    if (kept != result.value->type.axes)
      result.value = device_.builder().reshape(result.value, kept);
    return result;
  }

  Device& device_;
  const Shape& shape_;
  Shape axes_;
  std::vector<size_t> owners_;  // The dimension of `shape_` that each of `axes_` belongs to.
};

std::vector<bool> only(const Shape& shape, int dim) {
  std::vector<bool> chosen(shape.size());
  chosen[dim] = true;
  return chosen;
}

Tensor filled(Device& device, const Tensor& x, const std::optional<Tensor>& valid,
              ir::Number filler) {
  if (!valid) return x;
  return map(device, OpKind::Select,
             {*valid, x, splat(device.kernel.constant(x.dtype(), filler), {})});
}

}  // namespace

int64_t valid_multiple(const Device& device, const ir::Axis* axis) {
  const ir::Range* range = device.loop_over(axis);
  if (range == nullptr) return axis->block;
  if (device.jagged.contains(axis)) return 1;
  const std::optional<int64_t> begin = range->begin->as_int();
  const std::optional<int64_t> end = range->end->as_int();
  if (begin && end) return std::gcd(axis->block, *end - *begin);
  for (const ir::Range& outer : device.loops) {
    if (outer.axis == nullptr || outer.axis->block == 0) continue;
    if (outer.position == range->begin && outer.stop == range->end) {
      return std::gcd(axis->block, valid_multiple(device, outer.axis));
    }
  }
  return std::gcd(axis->block, std::gcd(begin.value_or(range->begin->multiple_of),
                                        end.value_or(range->end->multiple_of)));
}

std::optional<Tensor> valid_lanes(Device& device, const Shape& shape, int dim) {
  const std::optional<Tensor> others = product_mask(device, shape, dim);
  return both(device, others, lane_mask(device, shape, dim));
}

std::optional<Tensor> product_mask(Device& device, const Shape& shape, int dim) {
  return access_mask(device, shape, only(shape, dim), false);
}

std::optional<Tensor> access_mask(Device& device, const Shape& shape,
                                  const std::vector<bool>& chosen, bool is_load) {
  return is_empty(shape) ? std::nullopt : Factors(device, shape).mask(chosen, is_load);
}

Tensor fill_masked(Device& device, const Tensor& x, int dim, ir::Number filler) {
  return filled(device, x, product_mask(device, x.shape, dim), filler);
}

void zero_inner_lanes(Device& device, Tensor& a, Tensor& b) {
  const int left = a.rank() - 1;
  const int right = b.rank() - 2;
  const bool one_has_parents = !Factors(device, a.shape).lacks_parents(left) ||
                               !Factors(device, b.shape).lacks_parents(right);
  const auto zeroed = [&](const Tensor& x, int dim) {
    return filled(device, x, access_mask(device, x.shape, only(x.shape, dim), one_has_parents),
                  int64_t{0});
  };
  a = zeroed(a, left);
  b = zeroed(b, right);
}

}  // namespace deuteron::frontend
