#include "triton/hidden_masks.h"

#include <algorithm>
#include <bit>

#include "passes/integer_facts.h"

namespace deuteron::triton {
namespace {

using Bit = HiddenMask::Bit;

int bits_of(int64_t size) { return std::countr_zero(static_cast<uint64_t>(size)); }

void add(std::vector<HiddenMask>& all, const HiddenMask& mask) {
  if (!mask.bits.empty() && std::ranges::count(all, mask) == 0) all.push_back(mask);
}

/// The same masks for a value that has `dims` of an op's dimensions.
std::vector<HiddenMask> seen_along(std::vector<HiddenMask> masks, const Ints& dims) {
  std::vector<HiddenMask> seen;
  for (HiddenMask& mask : masks) {
    for (Bit& bit : mask.bits) bit.dim = std::ranges::find(dims, bit.dim) - dims.begin();
    std::erase_if(mask.bits, [&](const Bit& bit) { return bit.dim == std::ssize(dims); });
    add(seen, mask);
  }
  return seen;
}

void regroup(Bit& bit, const Ints& from, const Ints& to) {
  for (int64_t dim = bit.dim + 1; dim < std::ssize(from); ++dim) bit.place += bits_of(from[dim]);
  for (bit.dim = std::ssize(to) - 1; bit.dim > 0 && bit.place >= bits_of(to[bit.dim]); --bit.dim)
    bit.place -= bits_of(to[bit.dim]);
}

}  // namespace

bool HiddenMask::varies_along(int64_t dim) const {
  return std::ranges::count(bits, dim, &Bit::dim) > 0;
}

HiddenMasks::HiddenMasks(const Function& function, Dimensions& dimensions,
                         const std::map<ir::Axis*, ir::Value*>& valid_lanes)
    : function_(function),
      dimensions_(dimensions),
      valid_lanes_(valid_lanes),
      masks_(function.values.size()) {
  if (valid_lanes.empty() || find_first(function, Form::Reshape) == nullptr) return;
  for (const Op& op : function.body().ops) visit(op);
}

std::vector<HiddenMask> HiddenMasks::of(const Op& op, const Relation& relation) const {
  std::vector<HiddenMask> all;
  collect(op.operands, relation.operands, all);
  return all;
}

void HiddenMasks::collect(const Ids& ids, const std::vector<Ints>& dims,
                          std::vector<HiddenMask>& all) const {
  for (size_t i = 0; i < dims.size(); ++i) {
    for (HiddenMask mask : masks_[ids[i]]) {
      for (Bit& bit : mask.bits) bit.dim = dims[i][bit.dim];
      add(all, mask);
    }
  }
}

void HiddenMasks::visit(const Op& op) {
  const Relation relation = relate(function_, op);
  if (op.form() == Form::Reshape) return reshape(op, relation);
  std::vector<HiddenMask> all = of(op, relation);
  const auto define = [&](const Ids& ids, const std::vector<Ints>& dims) {
    for (size_t i = 0; i < dims.size(); ++i) masks_[ids[i]] = seen_along(all, dims[i]);
  };
  // What a loop yields comes round again.
  for (bool grows = true; grows;) {
    const size_t known = all.size();
    for (size_t i = 0; i < op.regions.size(); ++i) {
      define(op.regions[i].args, relation.args[i]);
      for (const Op& inner : op.regions[i].ops) visit(inner);
      collect(op.regions[i].yields, relation.yields[i], all);
    }
    grows = all.size() > known && op.form() != Form::If;
  }
  define(op.results, relation.results);
}

void HiddenMasks::reshape(const Op& op, const Relation& relation) {
  const Ints from = real_sizes(function_.type(op.operands[0]).shape);
  const Ints to = real_sizes(function_.type(op.results[0]).shape);
  const Axes axes = dimensions_.of(op);
  std::vector<HiddenMask> masks = masks_[op.operands[0]];
  for (int64_t dim = 0; dim < std::ssize(from); ++dim) {
    const int64_t own = relation.operands[0][dim];
    const auto count = valid_lanes_.find(axes[own]);
    if (count == valid_lanes_.end() || std::ranges::count(relation.results[0], own) > 0) continue;
    HiddenMask mask{axes[own]};
    for (int bit = bits_of(known_multiple(count->second)); bit < bits_of(from[dim]); ++bit)
      mask.bits.push_back({dim, bit, bit});
    add(masks, mask);
  }
  for (HiddenMask& mask : masks) {
    for (Bit& bit : mask.bits) regroup(bit, from, to);
  }
  masks_[op.results[0]] = std::move(masks);
}

}  // namespace deuteron::triton
