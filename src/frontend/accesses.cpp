// Loads, stores and atomics: what a subscript of a host tensor means in device code.
#include <algorithm>
#include <utility>

#include "frontend/gradients.h"
#include "frontend/host_views.h"
#include "frontend/indexing.h"
#include "frontend/polynomial.h"

namespace deuteron::frontend {
namespace {

/// `value` as `base + step * lane` along one of its dimensions, if that is how it was computed.
std::optional<ir::Index> as_affine(Device& device, ir::Value* value) {
  if (value->is_scalar()) return ir::Index{device.cast(value, device.kernel.index_dtype), -1, 0};
  if (value->def == nullptr || !is_wide_int(value->dtype())) return std::nullopt;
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

const HostTensor& layout_of(Context& context, const Value& tensor) {
  if (const auto* stack = tensor.as<StackTensor>()) return stack->example;
  if (const auto* x = tensor.as<HostTensor>()) return *x;
  throw context
      .error(Code::Type, fmt("what is accessed must be a host tensor, not {}", describe(tensor)))
      .help("pass the tensor itself, and its indices in a list");
}

/// The indices from `begin` up to `end`.
struct Interval {
  Expr begin;
  Expr end;
};

/// What the index of `loop` covers in the whole launch, if the host knows.
std::optional<Interval> interval_of(const Device& device, const ir::Range& loop) {
  for (const ir::Range& outer : device.loops) {
    if (outer.position == loop.begin && outer.stop == loop.end) return interval_of(device, outer);
  }
  const auto on_host = [&](const ir::Value* bound) {
    return bound->constant ? integer(*bound->as_int()) : device.source_of(bound);
  };
  const std::optional<Expr> begin = on_host(loop.begin);
  const std::optional<Expr> end = on_host(loop.end);
  return begin && end && loop.step == 1 ? std::optional(Interval{*begin, *end}) : std::nullopt;
}

/// Whether `inner` is `ops`, or lies within them under no branch.
bool is_unconditional(const std::vector<ir::Op*>& ops, const std::vector<ir::Op*>* inner) {
  if (&ops == inner) return true;
  if (ops.empty() || ops.back()->kind == OpKind::If || ops.back()->regions.empty()) return false;
  return is_unconditional(ops.back()->regions[0].ops, inner);
}

class Access {
 public:
  Access(Context& context, const Value& tensor, const Value& subscript, const Value& mask)
      : context_(context),
        device_(context.require_device("a load or store")),
        tensor_(layout_of(context, tensor)),
        has_extra_mask_(!mask.is<None>()) {
    if (const auto* stack = tensor.as<StackTensor>()) {
      pointers_ = stack->pointers;
      shape_ = stack->pointers.shape;
    }
    const Values items = expand_subscript(context, subscript, tensor_.rank());
    for (size_t i = 0; i < items.size();) i += add(items, i);
    varies_.resize(shape_.size());
    for (Position& position : positions_) place(position);
    if (pointers_) address();
    if (has_extra_mask_) {
      const Tensor given = context.tensor(mask);
      if (given.dtype() != DType::Bool) context.wrong_type("extra_mask", "bool", mask);
      restrict(broadcast_to(device_, given, shape_));
    }
  }

  Tensor load() {
    if (is_empty(shape_)) return zeros();
    apply_masks(true);
    Tensor result = splat(nullptr, shape_);
    Shape axes;
    for (int i = 0; i < result.rank(); ++i) {
      if (!varies_[i]) continue;
      result.dims[i] = static_cast<int>(axes.size());
      axes.push_back(shape_[i]);
    }
    const std::vector<ir::Index> all = indices();
    result.value =
        read_through(device_, tensor_, device_.builder().load(memory(), all, axes, mask()));
    return result;
  }

  void store(const Value& value) {
    const std::vector<ir::Value*> stored = prepare_write({value});
    if (stored.empty()) return;
    const std::vector<ir::Index> all = indices();
    ir::Tensor* target = memory();
    ir::Value* allowed = mask();
    ir::Value* tile = written_through(device_, tensor_, stored[0], [&] {
      return device_.builder().load(target, all, stored[0]->type.axes, allowed);
    });
    device_.builder().store(target, all, tile, allowed);
  }

  Tensor atomic(const Values& values, const std::string& update, const std::string& order) {
    std::vector<ir::Value*> operands = prepare_write(values);
    if (operands.empty()) return zeros();
    operands.back() =
        written_through(device_, tensor_, operands.back(), [&] { return zeros().value; });
    const std::vector<ir::Index> all = indices();
    return dense(device_.builder().atomic(memory(), all, operands, update, order, mask()), shape_);
  }

 private:
  Tensor zeros() { return splat(device_.kernel.constant(tensor_.dtype, int64_t{0}), shape_); }

  ir::Tensor* memory() {
    return pointers_ ? device_.address_space(tensor_.dtype) : device_.tensor(tensor_);
  }

  /// The values in every lane of the access; none if it has no lanes.
  std::vector<ir::Value*> prepare_write(const Values& values) {
    Tensors fitted;
    for (const Value& value : values) fitted.push_back(fit(value));
    if (is_empty(shape_)) return {};
    std::transform(shape_.begin(), shape_.end(), varies_.begin(), is_real);
    apply_masks(false);
    if (!pointers_) context_.host.mark_written(tensor_);
    std::vector<ir::Value*> written;
    for (const Tensor& x : fitted) written.push_back(materialize(device_, x));
    return written;
  }

  Tensor fit(Value value) {
    if (value.is<HostTensor>()) value = frontend::load(context_, value, Ellipsis{});
    Tensor x = context_.tensor(value, tensor_.dtype);
    if (x.shape.size() == shape_.size()) adopt_axes(x);
    return broadcast_to(device_, x, shape_);
  }

  /// An axis of fixed size may be written to another of that size. The subscript has the masks,
  /// except that a reshaped tile keeps its own: no subscript can name it.
  void adopt_axes(Tensor& x) {
    Tensors kept;
    std::vector<int> renamed;
    for (int i = 0; i < x.rank(); ++i) {
      ir::Axis* own = x.shape[i];
      const int64_t lanes = fixed_lanes(own);
      if (own == shape_[i] || lanes <= 1 || lanes != fixed_lanes(shape_[i])) continue;
      const bool is_reshaped = !own->factors.empty() || device_.parts.contains(own);
      if (is_reshaped || is_slice(shape_[i])) renamed.push_back(i);
      if (const auto valid = is_reshaped ? product_mask(device_, x.shape, i) : std::nullopt) {
        kept.push_back(*valid);
      }
    }
    for (const int dim : renamed) {
      retag(device_, x, dim, shape_[dim]);
      for (Tensor& valid : kept) retag(device_, valid, dim, shape_[dim]);
    }
    for (const Tensor& valid : kept) restrict(broadcast_to(device_, valid, shape_));
  }

  const Expr& next_size() const { return tensor_.sizes[positions_.size()]; }

  /// A size that is 1 only in some runs cannot ignore its index, which would make every access a
  /// gather. So the plan checks that it need not, if it knows what the index covers.
  bool next_size_is_one(const std::optional<Interval>& covered = std::nullopt) {
    Host& host = context_.host;
    const Expr one = integer(1);
    const Expr is_one = equal(next_size(), one);
    if (const std::optional<bool> known = host.decide(is_one)) return *known;
    if (covered && covered->end == host.resolve(larger(covered->begin, next_size()))) return false;
    if (is_at_most_one(next_size())) return true;
    if (covered && !has_extra_mask_ && is_unconditional(device_.kernel.body().ops, device_.ops)) {
      host.check(
          negation(both(is_one, both(less(one, covered->end), less(covered->begin, covered->end)))),
          Code::Shape,
          {{fmt("dimension {} of '{}' has the size 1 only at run time, so it does not broadcast",
                positions_.size(), tensor_.name)}},
          "index it with 0, or give it the constant size 1, as with view or narrow");
    }
    return false;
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

  void add_broadcast(ir::Axis* axis) {
    positions_.push_back({device_.kernel.index(0)});
    shape_.push_back(axis);
  }

  void add_tile(const Tile& tile) {
    const bool covers_one =
        tile.range.begin->as_int() == 0 && tile.range.end->as_int() == 1 && tile.offset == nullptr;
    const auto covered = tile.offset == nullptr ? interval_of(device_, tile.range) : std::nullopt;
    if (!covers_one && next_size_is_one(covered)) return add_broadcast(tile.range.axis);
    add_axis(first_index(device_, tile), tile.range.axis, 1);
  }

  void add_slice(const Slice& slice) {
    const SliceLanes lanes = slice_lanes(context_, slice, next_size());
    const bool is_whole = lanes.axis == nullptr && lanes.begin->as_int() == 0;
    if (!is_whole && next_size_is_one()) return add_broadcast(lanes.axis);
    add_axis(lanes.begin, lanes.axis, lanes.step);
  }

  void add_scalar(Value item) {
    if (item.is<Tensor>() || item.is<HostTensor>()) item = index_tensor(context_, item);
    const bool is_on_host = item.is<Expr>() && item.get<Expr>().type == DType::I64;
    const std::optional<int64_t> literal = is_on_host ? as_int(item.get<Expr>()) : std::nullopt;
    const std::optional<int64_t> size = as_int(next_size());
    if (literal && size && *size != 1 && *literal < -*size) {
      throw context_
          .error(Code::Index,
                 fmt("the index {} is outside a dimension of size {}", *literal, *size))
          .help("a negative index counts from the end, which is -1");
    }
    if (is_on_host) {
      const Expr index = item.get<Expr>();
      const Expr is_negative = less(index, integer(0));
      item = choose(context_.host.specialize(is_negative).value_or(is_negative),
                    index + next_size(), index);
    }
    ir::Value* base = context_.index(item, "an index");
    std::optional<Interval> covered;
    if (is_on_host) covered = {item.get<Expr>(), item.get<Expr>() + integer(1)};
    for (const ir::Range& loop : device_.loops) {
      if (loop.axis == nullptr && loop.position == base) covered = interval_of(device_, loop);
    }
    positions_.push_back({next_size_is_one(covered) ? device_.kernel.index(0) : base});
  }

  /// Adjacent index tensors broadcast together if one has several dimensions.
  size_t add_tensors(const Values& items, size_t at) {
    Tensors group;
    bool broadcasts = false;
    for (; at < items.size() && items[at].is<Tensor>() && !items[at].is_scalar(); ++at) {
      group.push_back(index_tensor(context_, items[at]));
      broadcasts = broadcasts || group.back().rank() > 1;
    }
    if (!broadcasts) group.resize(1);
    group = broadcast(device_, group);
    for (const Tensor& x : group) {
      positions_.push_back(next_size_is_one()
                               ? Position{device_.kernel.index(0)}
                               : Position{nullptr, static_cast<int>(shape_.size()), 1, x});
    }
    shape_.insert(shape_.end(), group[0].shape.begin(), group[0].shape.end());
    return group.size();
  }

  /// `x` as the dimensions of the result from `first` on.
  Tensor placed(const Tensor& x, int first) const {
    Tensor result = splat(x.value, shape_);
    std::copy(x.dims.begin(), x.dims.end(), result.dims.begin() + first);
    return result;
  }

  /// Once the result's shape is known: makes a gather affine, or else gives it that shape.
  void place(Position& position) {
    if (position.gather) {
      const Tensor x = placed(*position.gather, position.dim);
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

  /// Turns the positions in a stack of tensors into one in the address space.
  void address() {
    const auto wide = [&](const Tensor& x) { return cast(device_, x, DType::I64); };
    const auto number = [&](const Expr& x) { return splat(device_.scalar(x, DType::I64), {}); };
    Tensor sum = map(device_, OpKind::FloorDiv,
                     {wide(placed(*pointers_, 0)), number(integer(ir::size_bytes(tensor_.dtype)))});
    Position flat;
    for (size_t i = positions_.size(); i-- > 0;) {
      const Position& position = positions_[i];
      Tensor index = wide(position.gather ? *position.gather : splat(position.base, {}));
      const std::optional<int64_t> stride = as_int(tensor_.strides[i]);
      if (position.dim >= 0 && flat.dim < 0 && stride > 0) {
        flat.dim = position.dim;
        flat.step = position.step * *stride;
      } else if (position.dim >= 0) {
        const Tensor lanes = placed(iota(device_, shape_[position.dim], DType::I64), position.dim);
        index = map(device_, OpKind::Add,
                    {index, map(device_, OpKind::Mul, {lanes, number(integer(position.step))})});
      }
      sum = map(device_, OpKind::Add,
                {sum, map(device_, OpKind::Mul, {index, number(tensor_.strides[i])})});
    }
    vary_with(sum);
    flat.gather = sum;
    positions_ = {flat};
  }

  void vary_with(const Tensor& x) {
    for (int i = 0; i < x.rank(); ++i) varies_[i] = varies_[i] || x.dims[i] >= 0;
  }

  void restrict(const Tensor& mask) {
    mask_ = mask_ ? map(device_, OpKind::And, {*mask_, mask}) : mask;
    vary_with(mask);
  }

  void apply_masks(bool is_load) {
    if (const auto valid = access_mask(device_, shape_, varies_, is_load)) restrict(*valid);
  }

  /// `x` with the axes of the access, unless it is a scalar.
  ir::Value* operand(const Tensor& x) {
    return x.value->is_scalar() ? x.value : materialize(device_, x, varies_);
  }

  ir::Value* mask() { return mask_ ? operand(*mask_) : nullptr; }

  std::vector<ir::Index> indices() {
    std::vector<ir::Index> all;
    for (const Position& position : positions_) {
      ir::Index index{position.gather ? operand(*position.gather) : position.base};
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
  const bool has_extra_mask_;
  std::optional<Tensor> pointers_;  // Of a stack of tensors.
  Shape shape_;
  std::vector<Position> positions_;
  std::vector<bool> varies_;  // The dimensions of `shape_` that the IR's access has.
  std::optional<Tensor> mask_;
};

}  // namespace

Tensor load(Context& context, const Value& tensor, const Value& subscript, const Value& mask) {
  return Access(context, tensor, subscript, mask).load();
}

void store(Context& context, const Value& tensor, const Value& subscript, const Value& value,
           const Value& mask) {
  Access(context, tensor, subscript, mask).store(value);
}

Tensor atomic(Context& context, const Value& tensor, const Value& subscript, const Values& values,
              const std::string& update, const std::string& order) {
  const DType dtype = layout_of(context, tensor).dtype;
  const bool is_bitwise = update == "and" || update == "or" || update == "xor";
  if (!ir::is_int(dtype) && (is_bitwise || !ir::is_float(dtype) || ir::is_fp8(dtype))) {
    throw context.error(Code::Type, fmt("dl.atomic_{} cannot update {}", update, torch_name(dtype)))
        .help(is_bitwise ? "use an integer tensor"
                         : "use a tensor of integers, or of floats of 16 bits or more");
  }
  return Access(context, tensor, subscript, None{}).atomic(values, update, order);
}

}  // namespace deuteron::frontend
