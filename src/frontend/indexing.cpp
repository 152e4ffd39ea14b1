#include "frontend/indexing.h"

#include <algorithm>
#include <map>
#include <utility>

#include "frontend/arithmetic.h"
#include "frontend/host_views.h"

namespace deuteron::frontend {
namespace {

Slice full_slice() { return {{None{}, None{}, None{}}}; }

bool is_full_slice(const Value& value) { return value.is<Slice>() && same(value, full_slice()); }

/// One item for each of `rank` dimensions, with the Nones between them.
Values expand_subscript(Context& context, const Value& subscript, int rank) {
  Values items;
  for (const Value& item : context.one_or_more(subscript)) {
    for (const Value& part : context.one_or_more(item)) {
      if (item.is<Sequence>() && !part.is<Tile>()) {
        context.wrong_type("a sequence within a subscript", "a tuple of tiles", item);
      }
      items.push_back(part);
    }
  }
  auto dots =
      std::find_if(items.begin(), items.end(), [](const Value& x) { return x.is<Ellipsis>(); });
  if (dots != items.end()) dots = items.erase(dots);
  const auto used =
      std::count_if(items.begin(), items.end(), [](const Value& x) { return !x.is<None>(); });
  if (used > rank) {
    throw context.error(Code::Index,
                        fmt("{} indices are too many for a tensor of rank {}", used, rank));
  }
  items.insert(dots, rank - used, full_slice());
  return items;
}

bool is_wide_int(const ir::Value* value) {
  return value->dtype() == DType::I32 || value->dtype() == DType::I64;
}

/// Adds `factor * value` to a sum of single elements, whose constant term has the key null.
void add_terms(std::map<const ir::Value*, int64_t>& sum, const ir::Value* value, int64_t factor) {
  const auto operand = [&](int i) { return value->def->operands[i]; };
  if (const std::optional<int64_t> literal = value->as_int()) {
    sum[nullptr] += factor * *literal;
  } else if (value->is(OpKind::Add) || value->is(OpKind::Sub)) {
    add_terms(sum, operand(0), factor);
    add_terms(sum, operand(1), value->is(OpKind::Add) ? factor : -factor);
  } else if (value->is(OpKind::Mul) && (operand(0)->constant || operand(1)->constant)) {
    const int literal_at = operand(0)->constant ? 0 : 1;
    add_terms(sum, operand(1 - literal_at), factor * *operand(literal_at)->as_int());
  } else if (value->is(OpKind::Reshape) ||
             (value->is(OpKind::Cast) && is_wide_int(value) && is_wide_int(operand(0)))) {
    add_terms(sum, operand(0), factor);
  } else {
    sum[value] += factor;
  }
}

/// `value` as `base + step * lane` along one of its dimensions, if that is how it was computed.
std::optional<ir::Index> as_affine(Device& device, ir::Value* value) {
  if (value->is_scalar()) return ir::Index{device.cast(value, device.kernel.index_dtype), -1, 0};
  if (value->def == nullptr || !is_wide_int(value)) return std::nullopt;
  const ir::Op& op = *value->def;
  if (op.kind == OpKind::Iota) return ir::Index{device.kernel.index(0), 0, 1};
  const bool is_linear = op.kind == OpKind::Add || op.kind == OpKind::Sub || op.kind == OpKind::Mul;
  if (!is_linear && op.kind != OpKind::Cast && op.kind != OpKind::Broadcast) return std::nullopt;
  std::optional<ir::Index> a = as_affine(device, op.operands[0]);
  if (a && a->dim >= 0 && op.kind == OpKind::Broadcast) {
    a->dim = static_cast<int>(op.get<ir::Ints>("dims")[a->dim]);
  }
  if (!a || !is_linear) return a;
  std::optional<ir::Index> b = as_affine(device, op.operands[1]);
  if (!b || (a->dim >= 0 && b->dim >= 0 && a->dim != b->dim)) return std::nullopt;
  int64_t step = op.kind == OpKind::Add ? a->step + b->step : a->step - b->step;
  if (op.kind == OpKind::Mul) {
    if (a->dim < 0) std::swap(a, b);
    if (b->dim >= 0 || !b->base->constant) return std::nullopt;
    step = a->step * *b->base->as_int();
  }
  return ir::Index{device.emit(op.kind, {a->base, b->base}), std::max(a->dim, b->dim), step};
}

/// The index of one dimension of a tensor: `base + step * lane` along dimension `dim` of the
/// result, or else `gather`, whose dimensions are those of the result from `dim` on.
struct Position {
  ir::Value* base = nullptr;
  int dim = -1;
  int64_t step = 1;
  std::optional<Tensor> gather;
};

/// A subscript of a host tensor in device code.
class Access {
 public:
  Access(Context& context, const HostTensor& tensor, const Value& subscript, const Value& mask)
      : context_(context), device_(context.require_device("a load or store")), tensor_(tensor) {
    const Values items = expand_subscript(context, subscript, tensor.rank());
    for (size_t i = 0; i < items.size();) i += add(items, i);
    varies_.resize(shape_.size());
    for (Position& position : positions_) place(position);
    if (!mask.is<None>()) {
      const Tensor given = context.tensor(mask);
      if (given.dtype() != DType::Bool) context.wrong_type("extra_mask", "bool", mask);
      restrict(broadcast_to(device_, given, shape_));
    }
  }

  Tensor load() {
    if (is_empty(shape_)) return splat(device_.kernel.constant(tensor_.dtype, int64_t{0}), shape_);
    mask_products();
    Tensor result = splat(nullptr, shape_);
    Shape axes;
    for (int i = 0; i < result.rank(); ++i) {
      if (!varies_[i]) continue;
      result.dims[i] = static_cast<int>(axes.size());
      axes.push_back(shape_[i]);
    }
    const std::vector<ir::Index> all = indices();
    result.value = device_.builder().load(device_.tensor(tensor_), all, axes, mask());
    return result;
  }

  void store(const Value& value) {
    const Tensor x = broadcast_to(device_, context_.tensor(value, tensor_.dtype), shape_);
    if (is_empty(shape_)) return;
    std::transform(shape_.begin(), shape_.end(), varies_.begin(), is_real);
    mask_products();
    ir::Value* stored = materialize(device_, x);
    const std::vector<ir::Index> all = indices();
    device_.builder().store(device_.tensor(tensor_), all, stored, mask());
    context_.host.mark_written(tensor_);
  }

 private:
  const Expr& next_size() const { return tensor_.sizes[positions_.size()]; }
  bool next_size_is_one() {
    return context_.host.decide(equal(next_size(), integer(1))).value_or(false);
  }

  /// Takes in the item at `at` and any that go with it, and gives their number.
  size_t add(const Values& items, size_t at) {
    const Value& item = items[at];
    if (item.is<None>()) {
      shape_.push_back(nullptr);
    } else if (const auto* tile = item.as<Tile>()) {
      add_tile(*tile);
    } else if (const auto* slice = item.as<Slice>()) {
      add_slice(*slice);
    } else if (item.is<Tensor>() && item.get<Tensor>().rank() > 0) {
      return add_tensors(items, at);
    } else {
      add_scalar(item);
    }
    return 1;
  }

  void add_axis(ir::Value* base, ir::Axis* axis, int64_t step) {
    positions_.push_back({base, is_real(axis) ? static_cast<int>(shape_.size()) : -1, step});
    shape_.push_back(axis);
  }

  void add_tile(const Tile& tile) {
    const bool covers_one =
        tile.range.begin->as_int() == 0 && tile.range.end->as_int() == 1 && tile.offset == nullptr;
    if (covers_one || !next_size_is_one()) {
      add_axis(first_index(device_, tile), tile.range.axis, 1);
    } else {
      positions_.push_back({device_.kernel.index(0)});
      shape_.push_back(tile.range.axis);
    }
  }

  /// The length of a slice is a constant, so one constant bound makes the other one too.
  bool make_constant(Value& begin, Value& end) {
    const auto is_fixed = [&](const Value& bound) {
      return bound.is<None>() ||
             (bound.is<Expr>() && is_constant(context_.host.resolve(bound.get<Expr>())));
    };
    if (!is_fixed(begin) && !is_fixed(end)) return false;
    for (Value* bound : {&begin, &end}) {
      if (bound->is<Expr>())
        *bound = context_.host.specialize(bound->get<Expr>()).value_or(bound->get<Expr>());
    }
    return is_fixed(begin) && is_fixed(end);
  }

  void add_slice(Slice slice) {
    const bool is_static = make_constant(slice.bounds[0], slice.bounds[1]);
    const int64_t step =
        slice.bounds[2].is<None>() ? 1 : context_.static_int(slice.bounds[2], "a slice's step");
    if (step <= 0)
      throw context_.error(Code::Index, "the step of a tensor's slice must be positive");
    if (is_static) {
      slice.bounds[2] = integer(step);
      const Span span = clamp_slice(context_.host, slice, next_size());
      add_axis(context_.index(span.begin, "a slice's start"), context_.axis(span.length), step);
      return;
    }
    const Value begin = slice.bounds[0].is<None>() ? integer(0) : slice.bounds[0];
    const Value end = slice.bounds[1].is<None>() ? next_size() : slice.bounds[1];
    add_axis(context_.index(begin, "a slice's start"), range_axis(context_, begin, end, step),
             step);
  }

  void add_scalar(Value item) {
    const std::optional<int64_t> literal = item.is<Expr>() && item.get<Expr>().type == DType::I64
                                               ? as_int(item.get<Expr>())
                                               : std::nullopt;
    const std::optional<int64_t> size = as_int(next_size());
    if (literal && size && *size != 1 && *literal < -*size) {
      throw context_.error(Code::Index,
                           fmt("the index {} is outside a dimension of size {}", *literal, *size));
    }
    if (literal.value_or(0) < 0) item = item.get<Expr>() + next_size();
    ir::Value* base = context_.index(item, "an index");
    positions_.push_back({next_size_is_one() ? device_.kernel.index(0) : base});
  }

  /// Adjacent index tensors broadcast together if one has several dimensions.
  size_t add_tensors(const Values& items, size_t at) {
    Tensors group;
    bool broadcasts = false;
    for (; at < items.size() && items[at].is<Tensor>() && items[at].get<Tensor>().rank() > 0;
         ++at) {
      group.push_back(items[at].get<Tensor>());
      broadcasts = broadcasts || group.back().rank() > 1;
    }
    if (!broadcasts) group.resize(1);
    group = broadcast(device_, group);
    for (const Tensor& x : group) {
      if (!ir::is_int(x.dtype())) {
        throw context_
            .error(Code::Index,
                   fmt("an index tensor holds integers, not {}", torch_name(x.dtype())))
            .help("to pick lanes, use torch.where or the extra_mask of dl.load and dl.store");
      }
      positions_.push_back(next_size_is_one()
                               ? Position{device_.kernel.index(0)}
                               : Position{nullptr, static_cast<int>(shape_.size()), 1, x});
    }
    shape_.insert(shape_.end(), group[0].shape.begin(), group[0].shape.end());
    return group.size();
  }

  /// Once the result's shape is known: makes a gather affine, or else gives it that shape.
  void place(Position& position) {
    if (position.gather) {
      Tensor x = splat(position.gather->value, shape_);
      std::copy(position.gather->dims.begin(), position.gather->dims.end(),
                x.dims.begin() + position.dim);
      const std::optional<ir::Index> affine = as_affine(device_, x.value);
      if (affine && affine->step == 0) {
        position = {affine->base};
      } else if (affine && affine->step > 0) {
        const auto dim = std::find(x.dims.begin(), x.dims.end(), affine->dim) - x.dims.begin();
        position = {affine->base, static_cast<int>(dim), affine->step};
      } else {
        position = {.gather = cast(device_, x, device_.kernel.index_dtype)};
        vary_with(x);
      }
    }
    if (position.dim >= 0) varies_[position.dim] = true;
  }

  void vary_with(const Tensor& x) {
    for (int i = 0; i < x.rank(); ++i) varies_[i] = varies_[i] || x.dims[i] >= 0;
  }

  void restrict(const Tensor& mask) {
    mask_ = mask_ ? map(device_, OpKind::And, {*mask_, mask}) : mask;
    vary_with(mask);
  }

  void mask_products() {
    for (size_t i = 0; i < shape_.size(); ++i) {
      if (!varies_[i]) continue;
      if (const auto valid = product_mask(device_, shape_, static_cast<int>(i))) restrict(*valid);
    }
  }

  ir::Value* mask() {
    if (!mask_) return nullptr;
    return mask_->value->is_scalar() ? mask_->value : materialize(device_, *mask_, varies_);
  }

  std::vector<ir::Index> indices() {
    std::vector<ir::Index> all;
    for (const Position& position : positions_) {
      ir::Index index{position.gather ? materialize(device_, *position.gather, varies_)
                                      : position.base};
      if (position.dim >= 0) {
        index.dim =
            static_cast<int>(std::count(varies_.begin(), varies_.begin() + position.dim, true));
        index.step = position.step;
      }
      all.push_back(index);
    }
    return all;
  }

  Context& context_;
  Device& device_;
  const HostTensor& tensor_;
  Shape shape_;
  std::vector<Position> positions_;
  std::vector<bool> varies_;  // The dimensions of `shape_` that the IR's access has.
  std::optional<Tensor> mask_;
};

}  // namespace

Tensor load(Context& context, const HostTensor& tensor, const Value& subscript, const Value& mask) {
  return Access(context, tensor, subscript, mask).load();
}

void store(Context& context, const HostTensor& tensor, const Value& subscript, const Value& value,
           const Value& mask) {
  const auto* whole = value.as<HostTensor>();
  const Value stored = whole != nullptr ? load(context, *whole, Ellipsis{}) : value;
  Access(context, tensor, subscript, mask).store(stored);
}

Tensor subscript(Context& context, const Tensor& x, const Value& subscript) {
  Tensor result = x;
  int dim = 0;
  for (const Value& item : expand_subscript(context, subscript, x.rank())) {
    if (item.is<None>()) {
      result = unsqueeze(result, dim);
    } else if (!is_full_slice(item)) {
      throw context
          .error(Code::Index, fmt("a device tensor cannot be indexed by {}", describe(item)))
          .help("its subscripts are None and ':'; index the host tensor that it was loaded from");
    }
    ++dim;
  }
  return result;
}

HostTensor subscript_view(Context& context, HostTensor x, const Value& subscript) {
  if (subscript.is<Sequence>() && subscript.get<Sequence>().kind == Sequence::Kind::List) {
    context.require_device("indexing a tensor by a list");
  }
  int dim = 0;
  for (const Value& item : expand_subscript(context, subscript, x.rank())) {
    if (item.is<None>()) {
      x = unsqueeze(x, dim++);
    } else if (const auto* slice = item.as<Slice>()) {
      x = narrow(x, dim, clamp_slice(context.host, *slice, x.sizes[dim]));
      ++dim;
    } else if (item.is<Expr>() && item.get<Expr>().type == DType::I64) {
      x = select(context.host, x, dim, item.get<Expr>());
    } else {
      context.require_device(fmt("indexing a tensor by {}", describe(item)));
    }
  }
  return x;
}

ir::Axis* range_axis(Context& context, const Value& begin, const Value& end, int64_t step) {
  const auto slice_of = [&](int64_t distance) {
    return context.device->slice(*as_int(trip_count(integer(0), integer(distance), integer(step))));
  };
  if (begin.is<Expr>() && end.is<Expr>()) {
    const Expr distance = context.host_int(end, "a bound") - context.host_int(begin, "a bound");
    if (const auto known = context.host.specialize(distance)) return slice_of(*as_int(*known));
    if (step == 1) return context.axis(distance);
  }
  std::map<const ir::Value*, int64_t> sum;
  add_terms(sum, context.index(end, "a bound"), 1);
  add_terms(sum, context.index(begin, "a bound"), -1);
  std::erase_if(sum, [](const auto& term) { return term.second == 0; });
  if (step == 1 && sum.size() == 1 && sum.begin()->second > 0 && !sum.contains(nullptr) &&
      sum.begin()->first->is(OpKind::BlockSize)) {
    ir::Axis* axis = sum.begin()->first->def->get<Shape>("axis")[0];
    if (sum.begin()->second == 1) return axis;
    if (axis->block == 0) {
      Extent extent = extent_of({axis});
      extent.factor *= sum.begin()->second;
      return axis_of(*context.device, extent);
    }
  }
  for (const ir::Range& loop : context.device->loops) {
    const decltype(sum) valid_lanes{{loop.stop, 1}, {loop.position, -1}};
    if (step == 1 && loop.axis != nullptr && sum == valid_lanes) return loop.axis;
  }
  int64_t distance = 0;
  for (const auto& [value, factor] : sum) {
    const std::optional<ir::Number> number = value == nullptr ? int64_t{1} : fold(value);
    if (!number) {
      throw context.error(Code::Index, "the length of this range is not known at compile time")
          .help(
              "write its end as start + n, for a constant or block size n, or loop over it with "
              "dl.tile");
    }
    distance += factor * std::get<int64_t>(*number);
  }
  return slice_of(distance);
}

ir::Value* first_index(Device& device, const Tile& tile) {
  if (tile.offset == nullptr) return tile.range.position;
  return device.emit(OpKind::Add, {tile.range.position, tile.offset});
}

}  // namespace deuteron::frontend
