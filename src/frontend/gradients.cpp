#include "frontend/gradients.h"

#include <algorithm>
#include <utility>

namespace deuteron::frontend {
namespace {

using Tracking = HostTensor::Tracking;

/// Wider integers are indices, whose form matters to accesses.
bool may_have_gradient(const ir::Value* x) {
  const DType dtype = x->dtype();
  return !x->constant && dtype != DType::Bool && dtype != DType::F4x2 &&
         (ir::is_float(dtype) || ir::size_bytes(dtype) < 4);
}

ir::Value* straight_through(Device& device, ir::Value* value, ir::Value* like) {
  return device.builder().pointwise(OpKind::StraightThrough, {value, like});
}

ir::Value* detached(Device& device, ir::Value* x) {
  if (!may_have_gradient(x)) return x;
  return straight_through(device, x, device.kernel.constant(x->dtype(), int64_t{0}));
}

/// `value`, through which no gradient may pass, to itself or to `other`.
ir::Value* refusing(Device& device, ir::Value* value, ir::Value* other, std::string reason) {
  ir::Value* result = straight_through(device, value, other);
  result->def->attrs["refusal"] = std::move(reason);
  return result;
}

void add_tensors(const Values& values, Values& tensors) {
  for (const Value& value : values) {
    if (const auto* sequence = value.as<Sequence>()) {
      // An instance may hold itself.
      if (sequence->kind != Sequence::Kind::Instance) add_tensors(*sequence->items, tensors);
    } else if (value.is<Tensor>() || value.is<HostTensor>()) {
      tensors.push_back(value);
    }
  }
}

Value detach_new(Context& context, const Value& result, const Values& old) {
  const auto any_old = [&](auto test) { return std::ranges::any_of(old, test); };
  if (const auto* sequence = result.as<Sequence>()) {
    if (sequence->kind != Sequence::Kind::Tuple) return result;
    Sequence copy = *sequence;
    copy.items = std::make_shared<Values>(*copy.items);
    for (Value& item : *copy.items) item = detach_new(context, item, old);
    return copy;
  }
  if (any_old([&](const Value& x) { return same(x, result); })) return result;
  const auto* view = result.as<HostTensor>();
  const bool is_new_view = view != nullptr && any_old([&](const Value& x) {
                             return x.is<HostTensor>() && x.get<HostTensor>().base == view->base;
                           });
  return is_new_view || result.is<Tensor>() ? detach(context, result) : result;
}

}  // namespace

Value detach(Context& context, const Value& x) {
  if (const auto* tensor = x.as<HostTensor>()) {
    HostTensor view = *tensor;
    view.tracking = Tracking::Detached;
    return view;
  }
  Tensor result = context.tensor(x);
  if (!result.weak) result.value = detached(*context.device, result.value);
  return result;
}

Term with_gradient_of(const Term& value, const std::function<Term()>& like) {
  if (value.value.is_scalar() || !ir::is_float(value.dtype())) return value;
  return value.lift(map(*value.context->device, OpKind::StraightThrough,
                        {value.tensor(), like().to(value.dtype()).tensor()}));
}

Term with_slope(const Term& value, const Term& x, const Term& slope) {
  return with_gradient_of(value, [&] {
    return x * Term{x.context, detach(*x.context, slope.value)};
  });
}

Value computed_from(Context& context, const Values& operands,
                    const std::function<Value()>& compute) {
  if (!context.host.is_without_grad) return compute();
  Values old;
  add_tensors(operands, old);
  const Value result = compute();
  return old.empty() ? result : detach_new(context, result, old);
}

Value changed_in_place(Context& context, const Value& result, const Value& old) {
  if (!context.host.is_without_grad || !result.is<Tensor>()) return result;
  return with_gradient_of({&context, result}, [&] { return Term{&context, old}; }).value;
}

ir::Value* read_through(Device& device, const HostTensor& tensor, ir::Value* loaded) {
  if (device.host.is_without_grad) return detached(device, loaded);
  if (tensor.tracking == Tracking::Tracked || !may_have_gradient(loaded)) return loaded;
  if (tensor.tracking == Tracking::Mixed) {
    return refusing(device, loaded, loaded, "this tensor is detached on some paths only");
  }
  if (!device.host.written_while_detached.contains(tensor.base)) return detached(device, loaded);
  return refusing(device, loaded, loaded, "this detached tensor has been written to");
}

ir::Value* written_through(Device& device, const HostTensor& tensor, ir::Value* value,
                           const std::function<ir::Value*()>& old) {
  if (!may_have_gradient(value) && !ir::is_float(value->dtype())) return value;
  if (device.host.is_without_grad) return straight_through(device, value, old());
  if (tensor.tracking == Tracking::Tracked) return value;
  // In PyTorch the view and its base would now have different gradients for the same memory.
  device.host.written_while_detached.insert(tensor.base);
  return refusing(device, value, old(), "this writes to a detached tensor");
}

}  // namespace deuteron::frontend
