#include "cpu/nest.h"

#include <algorithm>
#include <cmath>

#include "cpu/storage.h"
#include "ir/views.h"
#include "passes/integer_facts.h"
#include "support/math.h"

namespace deuteron::cpu {

using namespace ir;

Place Place::in_buffer(const Ints& strides, const Ints& dims) {
  Place place;
  for (size_t i = 0; i < dims.size(); ++i) {
    place.steps.push_back({static_cast<int>(dims[i]), strides[i]});
  }
  return place;
}

Ints row_major_strides(const std::vector<Axis*>& axes) {
  Ints strides(axes.size(), 1);
  for (size_t i = axes.size(); i-- > 1;) strides[i - 1] = strides[i] * axes[i]->block;
  return strides;
}

bool Node::varies_along(int dim) const { return std::count(dims.begin(), dims.end(), dim) > 0; }

int Nest::add(const Value* value) { return add(value, dims_without(value->type.rank(), -1)); }

Place Nest::add_store(Op* store) {
  return place_of(store, dims_without(static_cast<int>(axes_.size()), -1));
}

int Nest::add(const Value* value, const Ints& dims) {
  Node node{value, nullptr, value->is_scalar() ? Ints{} : dims};
  if (const auto found = known_.find({value, node.dims}); found != known_.end()) {
    return found->second;
  }
  if (is_at_hand_(value)) {
    if (!value->is_scalar())
      node.place = Place::in_buffer(row_major_strides(value->type.axes), dims);
  } else if (value->is(OpKind::Broadcast)) {
    Ints inner = value->def->get<Ints>("dims");
    for (int64_t& dim : inner) dim = dims[dim];
    return add(value->def->operands[0], inner);
  } else if (value->is(OpKind::Load)) {
    node.op = value->def;
    node.place = place_of(value->def, dims);
  } else if (value->is(OpKind::Extract)) {
    node.op = value->def;
    node.place = place_in_source(value->def, dims);
  } else {
    node.op = value->def;
    for (const Value* operand : node.op->operands) node.operands.push_back(add(operand, dims));
  }
  nodes_.push_back(node);
  return known_[{value, node.dims}] = static_cast<int>(nodes_.size()) - 1;
}

Place Nest::place_of(Op* op, const Ints& dims) {
  const Access access{op};
  const std::vector<Index> indices = access.indices();
  Place place;
  for (size_t i = 0; i < indices.size(); ++i) {
    const auto& [base, dim, step] = indices[i];
    const Value* stride = access.tensor()->strides[i];
    if (stride->as_int() == 0) continue;
    if (base->as_int() != 0) place.bases.push_back({add(base, dims), 1, stride});
    if (dim >= 0) place.steps.push_back({static_cast<int>(dims[dim]), step, stride});
  }
  if (access.has_mask()) place.mask = add(access.mask(), dims);
  return place;
}

Place Nest::place_in_source(Op* extract, const Ints& dims) {
  const Type& source = Extract{extract}.source()->type;
  const Ints strides = row_major_strides(source.axes);
  const std::vector<Index> indices = indices_of(extract);
  Place place;
  for (size_t i = 0; i < indices.size(); ++i) {
    const auto& [base, dim, step] = indices[i];
    if (base->as_int() != 0) place.bases.push_back({add(base, dims), strides[i]});
    if (dim >= 0) place.steps.push_back({static_cast<int>(dims[dim]), step * strides[i]});
    const int64_t span = dim < 0 ? 0 : step * (axes_[dims[dim]]->block - 1);
    const auto [low, high] = known_bounds(base);
    const bool stays_inside = low >= -std::min<int64_t>(span, 0) &&
                              high < source.axes[i]->block - std::max<int64_t>(span, 0);
    if (!stays_inside) place.limit = element_count(source);
  }
  return place;
}

bool Nest::is_scattered(const Place& place, int dim) const {
  for (const Place::Base& base : place.bases) {
    if (nodes_[base.node].varies_along(dim)) return true;
  }
  int64_t likely_stride = 0;
  for (const auto& [along, factor, stride] : place.steps) {
    if (along != dim) continue;
    likely_stride += factor * (stride != nullptr ? stride->as_int().value_or(stride->hint) : 1);
  }
  return likely_stride != 0 && likely_stride != 1;
}

int Nest::best_dim(const Target& target, const std::vector<Place>& outputs) const {
  int best = 0;
  double best_cost = HUGE_VAL;
  for (int dim = 0; dim < std::ssize(axes_); ++dim) {
    const int width = lanes(target, dim, DType::F32);
    const int64_t block = axes_[dim]->block;
    const int64_t moves = std::min<int64_t>(width, block);
    int64_t per_vector = 1 + cycles(dim);
    for (const Node& node : nodes_) {
      if (!node.place || !is_scattered(*node.place, dim)) continue;
      per_vector += crosswise_dim(node, dim, width) >= 0 ? width / 2 : moves;
    }
    for (const Place& place : outputs) per_vector += is_scattered(place, dim) ? 2 * moves : 0;
    const auto per_row = static_cast<double>(per_vector * ceil_div(block, width));
    const double cost = per_row / static_cast<double>(block);
    if (cost <= best_cost) {
      best = dim;
      best_cost = cost;
    }
  }
  return best;
}

int Nest::lanes(const Target& target, int dim, DType output) const {
  int widest = std::max(4, size_bytes(output));
  for (const Node& node : nodes_) {
    if (!node.varies_along(dim)) continue;
    widest = std::max(widest, size_bytes(node.value->dtype()));
    for (const int operand : node.operands) {
      widest = std::max(widest, size_bytes(nodes_[operand].value->dtype()));
    }
  }
  return target.vector_bytes() / widest;
}

int Nest::crosswise_dim(const Node& node, int dim, int lanes) const {
  if (!node.place || node.place->mask >= 0 || node.place->limit > 0 ||
      !is_scattered(*node.place, dim))
    return -1;
  for (const Place::Base& base : node.place->bases) {
    if (!nodes_[base.node].value->is_scalar()) return -1;
  }
  const std::vector<Place::Step>& steps = node.place->steps;
  for (const Place::Step& step : steps) {
    const auto shares_dim = [&](const Place::Step& other) { return other.dim == step.dim; };
    const bool is_unit = step.factor == 1 && (step.stride == nullptr || step.stride->as_int() == 1);
    if (is_unit && std::count_if(steps.begin(), steps.end(), shares_dim) == 1 &&
        std::min(axes_[step.dim]->block, axes_[dim]->block) >= lanes) {
      return step.dim;
    }
  }
  return -1;
}

int Nest::cycles(int dim) const {
  int total = 0;
  for (const Node& node : nodes_) {
    if (node.op != nullptr && node.varies_along(dim)) total += cycles_of(node.op);
  }
  return total;
}

}  // namespace deuteron::cpu
