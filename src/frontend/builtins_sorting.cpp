// Sorting device tensors, and taking their largest elements.
#include <algorithm>

#include "frontend/combinations.h"
#include "frontend/device_builtins.h"
#include "frontend/reductions.h"

namespace deuteron::frontend {
namespace {

/// Keys along one dimension, and the lanes that they came from.
struct Sorted {
  Tensor keys;
  Tensor lanes;

  Sorted at(Device& device, int dim, const Tensor& places) const {
    return {gather(device, keys, dim, places), gather(device, lanes, dim, places)};
  }
};

/// Knows only the IR's own masks.
Sorted sort_lanes(Device& device, const Tensor& keys, int dim, bool descending) {
  const Shape& shape = keys.shape;
  if (!is_real(shape[dim]) || is_empty(shape)) return {keys, splat(device.kernel.index(0), shape)};
  const auto inner = static_cast<int>(std::count_if(shape.begin(), shape.begin() + dim, is_real));
  const ir::Op* op = device.builder().sort(materialize(device, keys), inner, descending);
  return {dense(op->results[0], shape), dense(op->results[1], shape)};
}

/// One call's input and dimension.
class Ordering {
 public:
  Ordering(Call& call, const Value& input, const Value& dim)
      : context_(call.context), device_(*context_.device), input_(input_of(call, input).tensor()) {
    keys_ = cast(device_, input_,
                 input_.dtype() == DType::Bool ? DType::U8 : compute_type(input_.dtype()));
    if (keys_.rank() == 0) keys_ = unsqueeze(keys_, 0);
    dim_ = context_.dim(dim.is<None>() ? integer(-1) : dim, keys_.rank());
  }

  /// The valid keys in order, in the valid lanes.
  Value sort(bool descending) const {
    const Sorted sorted = valid_first(descending);
    const std::optional<Tensor> valid = product_mask(device_, keys_.shape, dim_);
    if (!valid) return result(sorted);
    const Tensors ranks = scan(device_, {cast(device_, *valid, DType::I32)}, dim_, false,
                               [&](const Tensors& earlier, const Tensors& later) {
                                 return Tensors{map(device_, OpKind::Add, {earlier[0], later[0]})};
                               });
    return result(sorted.at(device_, dim_, (Term{&context_, ranks[0]} - 1).tensor()));
  }

  /// Where a tile has fewer than `count` valid lanes, the rest hold the worst value and the index
  /// 0.
  Value first(int64_t count, bool descending) const {
    require_lanes(count);
    const Sorted sorted = valid_first(descending);
    Shape shape = keys_.shape;
    shape[dim_] = device_.slice(count);
    const std::optional<Tensor> valid = valid_lanes(device_, keys_.shape, dim_);
    if (!valid) {
      return result({extract(device_, sorted.keys, dim_, 0, shape[dim_]),
                     extract(device_, sorted.lanes, dim_, 0, shape[dim_])});
    }
    const Term places{&context_, lanes_along(device_, shape, dim_)};
    const Term exists =
        places < reduce(device_, OpKind::Add, cast(device_, *valid, DType::I32), {dim_});
    const Sorted taken = sorted.at(device_, dim_, places.tensor());
    const DType dtype = keys_.dtype();
    const Tensor worst =
        splat(device_.kernel.constant(
                  dtype, ir::identity_of(descending ? OpKind::Max : OpKind::Min, dtype)),
              {});
    return result(
        {exists.select(taken.keys, worst).tensor(), exists.select(taken.lanes, 0).tensor()});
  }

 private:
  /// The valid keys in order, and then the others.
  Sorted valid_first(bool descending) const {
    Sorted sorted = sort_lanes(device_, keys_, dim_, descending);
    const std::optional<Tensor> valid = product_mask(device_, keys_.shape, dim_);
    if (!valid) return sorted;
    const Tensor flags = gather(device_, cast(device_, *valid, DType::I32), dim_, sorted.lanes);
    return sorted.at(device_, dim_, sort_lanes(device_, flags, dim_, true).lanes);
  }

  void require_lanes(int64_t count) const {
    ir::Axis* axis = keys_.shape[dim_];
    context_.pin(axis);
    const int64_t size = axis == nullptr ? 1 : is_slice(axis) ? axis->block : count;
    if (count >= 0 && count <= size) return;
    throw context_
        .error(Code::Shape, fmt("the dimension {} of the shape {} has no {} elements to take", dim_,
                                describe(keys_.shape), count))
        .help("k must be from 0 to the size of the dimension");
  }

  Value result(const Sorted& sorted) const {
    const auto finish = [&](const Tensor& x, DType dtype) {
      return cast(device_, input_.rank() == 0 ? squeeze(device_, x, 0) : x, dtype);
    };
    return make_record({{"values", finish(sorted.keys, input_.dtype())},
                        {"indices", finish(sorted.lanes, DType::I64)}});
  }

  Context& context_;
  Device& device_;
  Tensor input_;
  Tensor keys_;
  int dim_ = 0;
};

Value sort(Call& call) {
  const Values a = call.bind("input dim|axis? descending? stable?");
  return Ordering(call, a[0], a[1]).sort(call.context.static_bool(a[2], "descending"));
}

Value top_k(Call& call) {
  const Values a = call.bind("input k dim? largest? sorted?");
  const bool largest = a[3].is<None>() || call.context.static_bool(a[3], "largest");
  return Ordering(call, a[0], a[2]).first(call.context.static_int(a[1], "k"), largest);
}

}  // namespace

void add_sorting_builtins(BuiltinTable& table) {
  table.add("sort", on_device(sort));
  table.add("argsort", on_device([](Call& call) { return call.context.items(sort(call))[1]; }));
  table.add("topk", on_device(top_k));
}

}  // namespace deuteron::frontend
