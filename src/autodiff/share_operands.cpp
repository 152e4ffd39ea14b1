#include "autodiff/share_operands.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "autodiff/contributions.h"
#include "autodiff/side_kernels.h"
#include "passes/effects.h"
#include "passes/simplify.h"

namespace deuteron::autodiff {

using namespace ir;

namespace {

// Below this many uses of each element, a dot converts its operand for less than a launch does.
constexpr double kLeastReuse = 256;

Value* without_broadcasts(Value* value) {
  while (value->is(OpKind::Broadcast)) value = value->def->operands[0];
  return value;
}

bool is_costly(const Cone& cone) {
  using enum OpKind;
  return std::ranges::any_of(std::vector{Reduce, Dot, For, Scan, Fold, Sort, LogSumExp},
                             [&](OpKind kind) { return cone.has(kind); });
}

/// Beside dots of 16-bit floats, one of 8-bit floats would need its operands in both dtypes.
void widen_dots(Kernel& kernel, Op* loop) {
  const std::vector<Op*> dots = ops_of_kind(loop, OpKind::Dot);
  const auto wide =
      std::ranges::find_if(dots, [](const Op* dot) { return is_half(dot->operands[0]->dtype()); });
  if (wide == dots.end()) return;
  const DType dtype = (*wide)->operands[0]->dtype();
  rewrite(kernel, [&](Op* op, Builder& builder, ValueMap&) {
    if (std::ranges::count(dots, op) == 0 || !is_fp8(op->operands[0]->dtype())) return false;
    for (const int side : {0, 1}) op->operands[side] = builder.cast(op->operands[side], dtype);
    return false;
  });
}

class Sharer {
 public:
  Sharer(BoundKernel& bound, std::vector<Scratch>& scratch)
      : bound_(bound), kernel_(bound.kernel), scratch_(scratch), uses_(bound.kernel) {}

  void share_operands(Op* loop) {
    for (Op* dot : ops_of_kind(loop, OpKind::Dot)) {
      for (const int side : {0, 1}) {
        Value* operand = without_broadcasts(dot->operands[side]);
        if (operand->def == nullptr || operand->is(OpKind::Load) || shared_.contains(operand))
          continue;
        const Cone cone({operand});
        if (reuse(cone, scopes_of(uses_, dot)) >= kLeastReuse && !convert_tensor(operand))
          spill(operand, cone);
      }
    }
  }

  void share_statistics(Op* loop) {
    std::vector<Scope> scopes = scopes_of(uses_, loop);
    scopes.push_back({loop, Loop{loop}.range()});
    for (Value* input : free_values(loop)) {
      Value* value = without_broadcasts(input);
      if (value->def == nullptr || !is_float(value->dtype()) || shared_.contains(value)) continue;
      const Cone cone({value});
      if (is_costly(cone) && reuse(cone, scopes) > 1) spill(value, cone);
    }
  }

  /// Appends the kernels that compute the shared values, and makes this one load them.
  void finish(std::vector<BoundKernel>& kernels) {
    std::ranges::move(conversions_, std::back_inserter(kernels));
    for (const Group& group : groups_) {
      kernels.push_back(side_kernel(bound_, "operands", [&] { store_group(group); }));
    }
    rewrite(kernel_, [&](Op* op, Builder& builder, ValueMap& map) {
      builder.append(op);
      for (Value* result : op->results) {
        const auto found = shared_.find(result);
        if (found == shared_.end()) continue;
        map.set(result, found->second(builder));
        map(result)->name = result->name;
      }
      return true;
    });
    simplify(kernel_);
  }

 private:
  /// The values that follow the same ranges.
  struct Group {
    std::vector<Scope> scopes;
    std::vector<std::pair<Value*, Spill>> values;
  };

  static double reuse(const Cone& cone, const std::vector<Scope>& scopes) {
    double count = 1;
    for (const Scope& scope : scopes) {
      if (scope.is_tiled() && !cone.follows(scope))
        count *= static_cast<double>(likely_length(scope.range));
    }
    return count;
  }

  /// If a value is a load in another dtype, converts all of its tensor, in the order of its memory.
  bool convert_tensor(Value* value) {
    std::vector<DType> dtypes;
    Value* loaded = value;
    for (; loaded->is(OpKind::Cast); loaded = loaded->def->operands[0])
      dtypes.insert(dtypes.begin(), loaded->dtype());
    if (!loaded->is(OpKind::Load)) return false;
    const Access access{loaded->def};
    Tensor* source = access.tensor();
    const auto stride = [&](int dim) { return source->strides[dim]->as_int().value_or(INT64_MAX); };
    std::vector<int> order(source->rank());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), stride);
    if (order.empty() || stride(order.back()) == 0) return false;

    Tensor*& copy = copies_[{source, dtypes}];
    if (copy == nullptr) copy = add_conversion(source, order, dtypes);
    shared_[value] = [access, order, copy](Builder& builder) {
      std::vector<Index> indices;
      for (const int dim : order) indices.push_back(access.indices()[dim]);
      return builder.load(copy, indices, access.value()->type.axes, access.mask());
    };
    return true;
  }

  Tensor* add_conversion(Tensor* source, const std::vector<int>& order,
                         const std::vector<DType>& dtypes) {
    Scratch scratch{source->name + "_converted", dtypes.back()};
    for (const int dim : order) scratch.sizes.push_back(bound_.expr_of(source->sizes[dim]));
    Tensor* copy = add_scratch(bound_, scratch_, scratch);
    conversions_.push_back(side_kernel(bound_, "convert", [&] {
      const Place place = over_elements(bound_, copy->sizes);
      Builder builder(kernel_, kernel_.body().ops, kernel_.loc);
      Place from = place;
      for (size_t i = 0; i < order.size(); ++i) from.indices[order[i]] = place.indices[i];
      Value* tile = from.load(builder, source);
      for (const DType dtype : dtypes) tile = builder.cast(tile, dtype);
      builder.store(copy, place.indices, tile);
    }));
    return copy;
  }

  void spill(Value* value, const Cone& cone) {
    std::vector<Scope> scopes = scopes_of(uses_, value->def);
    if (cone.has_carries() || std::ranges::any_of(scopes, &Scope::is_branch)) return;
    std::erase_if(scopes,
                  [&](const Scope& scope) { return scope.is_root() && !cone.follows(scope); });
    // It takes no more memory than a tensor that it is computed from.
    const auto is_as_large = [&](Op* op) {
      if (op->kind != OpKind::Load) return false;
      const Cone loaded(op->results);
      return std::ranges::all_of(scopes, [&](const Scope& it) { return loaded.follows(it); }) &&
             std::ranges::all_of(value->type.axes,
                                 [&](const Axis* it) { return has_axis(op, it); });
    };
    if (std::ranges::none_of(cone.ops(), is_as_large)) return;
    const std::optional<Spill> made = Spill::make(bound_, scratch_, scopes, value);
    if (!made) return;
    const auto position_of = [](const Scope& scope) { return scope.range.position; };
    auto group = std::ranges::find_if(groups_, [&](const Group& it) {
      return std::ranges::equal(it.scopes, scopes, {}, position_of, position_of);
    });
    if (group == groups_.end()) group = groups_.insert(group, {scopes});
    group->values.emplace_back(value, *made);
    shared_[value] = [value, spill = *made](Builder& builder) {
      return builder.load(spill.tensor, spill.indices(builder, {}), value->type.axes);
    };
  }

  void store_group(const Group& group) {
    std::vector<Range> all;
    for (const Scope& scope : group.scopes) all.push_back(scope.range);
    ValueMap map;
    Builder builder = open_root(kernel_, all, map);
    std::vector<Value*> values;
    for (const auto& entry : group.values) values.push_back(recompute(builder, entry.first, map));
    for (size_t i = 0; i < values.size(); ++i) {
      const Spill& spill = group.values[i].second;
      builder.store(spill.tensor, spill.indices(builder, map), values[i]);
    }
    // A loop that gives one of them may add to gradients too, which the main kernel still does.
    remove_ops(kernel_, contributions_of(bound_));
  }

  BoundKernel& bound_;
  Kernel& kernel_;
  std::vector<Scratch>& scratch_;
  const Uses uses_;
  std::unordered_map<const Value*, std::function<Value*(Builder&)>> shared_;  // How each is loaded.
  std::map<std::pair<const Tensor*, std::vector<DType>>, Tensor*> copies_;
  std::vector<BoundKernel> conversions_;
  std::vector<Group> groups_;
};

}  // namespace

std::vector<BoundKernel> share_operands(BoundKernel& bound, std::vector<Scratch>& scratch,
                                        const std::vector<Op*>& loops) {
  for (Op* loop : loops) widen_dots(bound.kernel, loop);
  simplify(bound.kernel);
  std::vector<BoundKernel> kernels;
  for (const auto share : {&Sharer::share_operands, &Sharer::share_statistics}) {
    Sharer sharer(bound, scratch);
    for (Op* loop : loops) (sharer.*share)(loop);
    sharer.finish(kernels);
  }
  return kernels;
}

}  // namespace deuteron::autodiff
