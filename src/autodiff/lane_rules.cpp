// The derivatives of ops that move lanes.
#include <algorithm>
#include <bit>
#include <cstdlib>
#include <optional>
#include <utility>

#include "autodiff/rule_groups.h"

namespace deuteron::autodiff {
namespace {

using ir::Index;
using ir::Ints;
using ir::OpKind;
using Axes = std::vector<ir::Axis*>;

Term conjunction(const std::optional<Term>& all, const Term& test) {
  return all ? *all & test : test;
}

/// Up to this many lanes on one side, comparing all pairs is less work than sorting.
constexpr int64_t kMostComparedLanes = 32;

/// The lanes of `tile` that `lanes` names along one dimension.
Term gather(const Term& tile, const Term& lanes, int dim) {
  ir::Builder& builder = *tile.builder;
  const ir::Type& type = lanes.value->type;
  std::vector<Index> indices;
  for (int i = 0; i < type.rank(); ++i) indices.push_back({builder.kernel().index(0), i});
  indices[dim] = {lanes.value};
  return tile.with(builder.extract(tile.value, indices, type.axes));
}

/// For each lane of `bins`, which takes the place of `dim`, the sum of the lanes of `g` that have
/// its number as their key. It sorts, sums each run of equal keys, and searches for the runs' ends.
Term sums_by_key(const Term& g, const Term& unsorted, int dim, ir::Axis* bins, Sweep& sweep) {
  ir::Builder& builder = sweep.builder;
  const ir::Op* sort = builder.sort(unsorted.value, dim, false);
  const Term keys = g.with(sort->results[0]);
  const ir::Combination scan =
      builder.scan({keys.value, gather(g, g.with(sort->results[1]), dim).value}, dim, false);
  ir::Builder inside = builder.inside(scan.body());
  const Term key{&inside, scan.later(0)};
  const Term addend{&inside, scan.later(1)};
  const Term continues = key.equals(key.with(scan.earlier(0)));
  scan.body().yields = {key.value,
                        continues.select(key.with(scan.earlier(1)) + addend, addend).value};

  Axes axes = g.value->type.axes;
  ir::Axis* searched = std::exchange(axes[dim], bins);
  const Term wanted = lanes_along(builder, axes, dim);
  const Term last = lane_count(searched, sweep) - 1;
  Term end = g.with(builder.splat(builder.kernel().index(0), axes));
  for (uint64_t step = std::bit_floor<uint64_t>(searched->block - 1); step > 0; step /= 2) {
    const Term further = (end + static_cast<double>(step)).apply(OpKind::Min, last);
    end = (wanted < gather(keys, further, dim)).select(end, further);
  }
  const Term sums = gather(g.with(scan.op->results[1]), end, dim);
  return gather(keys, end, dim).equals(wanted).select(sums, g.number(0));
}

/// The transpose of an extract: adds each lane of a gradient to the lane that it was read from.
class Scatter {
 public:
  Scatter(const ir::Op* op, Sweep& sweep)
      : sweep_(sweep),
        builder_(sweep.builder),
        source_(op->operands.back()->type.axes),
        result_(op->result()->type.axes),
        indices_(ir::indices_of(op)),
        along_(result_.size(), -1) {
    for (size_t i = 0; i < indices_.size(); ++i) {
      Index& index = indices_[i];
      index.base = builder_.cast(sweep.primal(index.base), builder_.kernel().index_dtype);
      if (index.step == 0) index.dim = -1;
      if (index.dim >= 0 && index.base->is_scalar() && along_[index.dim] < 0) {
        along_[index.dim] = static_cast<int64_t>(i);
      }
    }
  }

  /// For each dimension of the result, the one of the source whose lanes it just repeats, or -1.
  Ints unchanged_dims() const {
    Ints dims = along_;
    for (int64_t& dim : dims) dim = dim >= 0 && is_unchanged(dim) ? dim : -1;
    return dims;
  }

  Term operator()(const Term& g) const {
    Ints gathered;
    for (size_t i = 0; i < indices_.size(); ++i) {
      if (!is_inverted(i) && !is_fixed(i)) gathered.push_back(static_cast<int64_t>(i));
    }
    if (gathered.size() == 1 && std::ranges::count(along_, -1) == 1) {
      const auto dim = static_cast<int>(std::ranges::find(along_, -1) - along_.begin());
      ir::Axis* bins = source_[gathered[0]];
      const bool is_long = std::min(result_[dim]->block, bins->block) > kMostComparedLanes;
      if (is_long && result_[dim]->block != ir::Axis::kUnbounded) {
        Ints places = along_;
        places[dim] = gathered[0];
        return place(sums_by_key(g, positions(gathered[0]), dim, bins, sweep_), places);
      }
    }
    return by_comparison(g, gathered);
  }

 private:
  int rank() const { return static_cast<int>(result_.size()); }

  bool is_inverted(size_t i) const {
    return indices_[i].dim >= 0 && std::cmp_equal(along_[indices_[i].dim], i);
  }
  bool is_fixed(size_t i) const { return indices_[i].dim < 0 && indices_[i].base->is_scalar(); }
  bool is_unchanged(size_t i) const {
    const Index& index = indices_[i];
    return is_inverted(i) && index.base->as_int() == 0 && index.step == 1 &&
           result_[index.dim] == source_[i];
  }

  /// The lane along the source's dimension `i` that each lane of the result reads.
  Term positions(size_t i) const {
    const Index& index = indices_[i];
    const Term base{&builder_, index.base};
    if (index.dim < 0) return base;
    return base + lanes_along(builder_, result_, index.dim) * static_cast<double>(index.step);
  }

  /// Compares each index with each lane of the source's dimensions `gathered`.
  Term by_comparison(Term g, const Ints& gathered) const {
    Axes axes = result_;
    for (const int64_t i : gathered) axes.push_back(source_[i]);
    const Ints own = ir::dims_without(rank(), -1);
    g = g.with(builder_.broadcast(g.value, axes, own));
    for (size_t k = 0; k < gathered.size(); ++k) {
      const Term wanted = g.with(builder_.broadcast(positions(gathered[k]).value, axes, own));
      const Term lanes = lanes_along(builder_, axes, rank() + static_cast<int>(k));
      g = wanted.equals(lanes).select(g, g.number(0));
    }
    Ints places = along_;
    places.insert(places.end(), gathered.begin(), gathered.end());
    for (int dim = rank() - 1; dim >= 0; --dim) {
      if (places[dim] < 0) g = g.reduce(OpKind::Add, dim);
    }
    std::erase(places, -1);
    return place(g, places);
  }

  /// Gives `g`, whose dimension `k` stands for the source's `places[k]`, the source's axes.
  Term place(Term g, const Ints& places) const {
    std::vector<Index> inverse;
    std::optional<Term> was_read;
    bool moves = false;
    for (const int64_t i : places) {
      inverse.push_back({builder_.kernel().index(0), static_cast<int>(i)});
      if (!is_inverted(i) || is_unchanged(i)) continue;
      moves = true;
      was_read = conjunction(was_read, invert(i, inverse.back()));
    }
    for (size_t i = 0; i < indices_.size(); ++i) {
      if (!is_fixed(i)) continue;
      const Term lanes = lanes_along(builder_, source_, static_cast<int>(i));
      was_read = conjunction(was_read, lanes.equals(positions(i)));
    }
    g = g.with(moves ? builder_.extract(g.value, inverse, source_)
                     : builder_.broadcast(g.value, source_, places));
    return was_read ? was_read->select(g, g.number(0)) : g;
  }

  /// Sets `inverse` to the lane of the result that read each lane along the source's dimension `i`,
  /// and gives whether there is one.
  Term invert(int64_t i, Index& inverse) const {
    const Index& index = indices_[i];
    const Term base{&builder_, index.base};
    const Term lanes = lanes_along(builder_, source_, static_cast<int>(i));
    const Term distance = index.step > 0 ? lanes - base : base - lanes;
    const Term stride = base.number(static_cast<double>(std::abs(index.step)));
    const Term reader = distance.apply(OpKind::FloorDiv, stride);
    const Term exists = (reader > -1) & (reader < lane_count(result_[index.dim], sweep_));
    if (std::abs(index.step) != 1) {
      inverse = {reader.value};
      return exists & distance.apply(OpKind::Mod, stride).equals(0);
    }
    inverse = {index.step > 0 ? (-base).value : index.base, static_cast<int>(i), index.step};
    return exists;
  }

  Sweep& sweep_;
  ir::Builder& builder_;
  Axes source_;
  Axes result_;
  std::vector<Index> indices_;
  Ints along_;  // For each dimension of the result, an affine index that runs along it, or -1.
};

}  // namespace

void pull_back_broadcast(const ir::Op* op, Sweep& sweep) {
  const MaskedGradient gradient = gradient_of(op->result(), sweep);
  sweep.add(op->operands[0], gradient.summed_to(op->get<Ints>("dims"), &sweep).whole().value);
}

void pull_back_reshape(const ir::Op* op, Sweep& sweep) {
  ir::Builder& builder = sweep.builder;
  const Axes& from = op->result()->type.axes;
  const Axes& to = op->operands[0]->type.axes;
  MaskedGradient gradient = gradient_of(op->result(), sweep);
  // Masked lanes may be valid ones of the operand's axes.
  for (int dim = 0; std::cmp_less(dim, from.size()); ++dim) {
    const bool keeps_mask =
        std::ranges::count(to, from[dim]) >= std::ranges::count(from, from[dim]);
    if (keeps_mask || sweep.valid_lanes(from[dim]) == nullptr ||
        sweep.counts_masked_lanes(from[dim]))
      continue;
    const Term is_valid = lanes_along(builder, {from[dim]}, 0) < lane_count(from[dim], sweep);
    gradient.conditions.push_back({is_valid.value, {dim}});
  }
  for (Condition& condition : gradient.conditions) {
    if (condition.value->is_scalar()) continue;
    condition = {builder.reshape(condition.met(builder, from).value, to),
                 ir::dims_without(static_cast<int>(to.size()), -1)};
  }
  gradient.inner.value = builder.reshape(gradient.inner.value, to);
  sweep.add(op->operands[0], gradient.whole().value);
}

void pull_back_extract(const ir::Op* op, Sweep& sweep) {
  const Scatter scatter(op, sweep);
  const MaskedGradient gradient = gradient_of(op->result(), sweep);
  sweep.add(op->operands.back(), gradient.moved(scatter.unchanged_dims(), scatter).whole().value);
}

void pull_back_sort(const ir::Op* op, Sweep& sweep) {
  ir::Builder& builder = sweep.builder;
  const ir::Type& type = op->result()->type;
  const auto dim = static_cast<int>(op->get("dim"));
  // Sorting a permutation inverts it.
  const Term ranks{&builder, builder.sort(sweep.primal(op->results[1]), dim, false)->results[1]};
  Ints dims = ir::dims_without(type.rank(), -1);
  dims[dim] = -1;
  const auto unsort = [&](const Term& g) { return gather(g, ranks, dim); };
  sweep.add(op->operands[0], gradient_of(op->result(), sweep).moved(dims, unsort).whole().value);
}

}  // namespace deuteron::autodiff
