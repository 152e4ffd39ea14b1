#include "frontend/callbacks.h"

#include <algorithm>
#include <utility>

#include "frontend/host_views.h"

namespace deuteron::frontend {
namespace {

using Kind = Object::Kind;

/// Sizes that are unknown until the plan runs are traced as numbers from here up, by which they are
/// recognised in the result. The plan checks each result's shape, so a coincidence is not silent.
constexpr int64_t kFirstStandIn = 100003;

/// Describes the operands of one call back.
class Tracer {
 public:
  explicit Tracer(Host& host) : host_(host) {}

  std::vector<HostTensor> tensors;

  std::optional<Object> describe(const Value& value) {
    if (value.is<None>()) return Object{};
    if (const auto* text = value.as<std::string>())
      return Object{.kind = Kind::Text, .text = *text};
    if (const auto* dtype = value.as<DType>()) return Object{.kind = Kind::DType, .dtype = *dtype};
    if (const auto* device = value.as<DeviceName>()) return describe(device->text);
    if (const auto* expr = value.as<Expr>()) return describe_scalar(*expr);
    if (const auto* tensor = value.as<HostTensor>()) return describe_tensor(*tensor);
    const auto* sequence = value.as<Sequence>();
    if (sequence == nullptr || sequence->kind == Sequence::Kind::Dict) return std::nullopt;
    Object object{sequence->kind == Sequence::Kind::List ? Kind::List : Kind::Tuple};
    for (const Value& item : *sequence->items) {
      std::optional<Object> described = describe(item);
      if (!described) return std::nullopt;
      object.items.push_back(std::move(*described));
    }
    return object;
  }

  Expr size_for(int64_t traced) const {
    const auto index = static_cast<size_t>(traced - kFirstStandIn);
    return index < unknown_.size() ? unknown_[index] : integer(traced);
  }

 private:
  int64_t trace_size(const Expr& size) {
    if (const auto known = host_.specialize(size)) return *as_int(*known);
    const auto index = std::find(unknown_.begin(), unknown_.end(), size) - unknown_.begin();
    if (std::cmp_equal(index, unknown_.size())) unknown_.push_back(size);
    return kFirstStandIn + index;
  }

  /// Any int may shape the result, so it is treated as a size.
  Object describe_scalar(const Expr& expr) {
    if (expr.type == DType::I64) return {.kind = Kind::Int, .number = trace_size(expr)};
    if (expr.type == DType::F64) {
      return {.kind = Kind::Float, .number = is_constant(expr) ? expr.constant : 1.0};
    }
    return {.kind = Kind::Bool, .number = host_.example(host_.specialize(expr).value_or(expr))};
  }

  Object describe_tensor(const HostTensor& tensor) {
    tensors.push_back(tensor);
    Object object{.kind = Kind::Tensor, .dtype = tensor.dtype};
    for (int i = 0; i < tensor.rank(); ++i) {
      object.sizes.push_back(trace_size(tensor.sizes[i]));
      object.strides.push_back(host_.example(tensor.strides[i]));
    }
    return object;
  }

  Host& host_;
  std::vector<Expr> unknown_;
};

/// Makes a place for the result of `callback`.
Value receive(Host& host, const Tracer& tracer, const Object& result, plan::Callback& callback) {
  if (result.kind != Kind::Tensor) {
    const DType type = result.kind == Kind::Bool  ? DType::Bool
                       : result.kind == Kind::Int ? DType::I64
                                                  : DType::F64;
    const Expr scalar = host.variable(constant(type, result.number), "item");
    callback.result = {plan::Yield::Kind::Scalar, scalar.slot, type};
    return scalar;
  }
  Sizes sizes;
  for (const int64_t size : result.sizes) sizes.push_back(tracer.size_for(size));
  const HostTensor tensor = host.adopt(result.dtype, sizes, contiguous_strides(sizes));
  callback.result = {plan::Yield::Kind::Tensor, tensor.base, result.dtype, sizes};
  return tensor;
}

}  // namespace

std::optional<Value> call_python(Context& context, Environment& environment,
                                 const PythonCode& code) {
  Host& host = context.host;
  Tracer tracer(host);
  plan::Callback callback{code.expression};
  std::vector<Object> objects;
  for (const Value& operand : code.operands) {
    std::optional<Object> object = tracer.describe(operand);
    if (!object) return std::nullopt;
    callback.operands.push_back(host.result_of(operand));
    objects.push_back(std::move(*object));
  }
  Value result;
  if (code.is_in_place) host.mark_written(code.operands[0].get<HostTensor>());
  if (!code.is_discarded) {
    const std::optional<Object> traced = environment.trace(code.expression, objects, host.loc);
    if (!traced || traced->kind == Kind::None || traced->kind > Kind::Tensor ||
        (traced->kind == Kind::Tensor && traced->storage >= 0) ||
        std::count(traced->sizes.begin(), traced->sizes.end(), -1) > 0)
      return std::nullopt;
    result = receive(host, tracer, *traced, callback);
  }
  if (!tracer.tensors.empty() || result.is<HostTensor>()) {
    host.warn("TensorOperationInWrapper",
              "PyTorch runs this on every call, outside the compiled kernel; move it into a "
              "dl.tile loop");
  }
  host.emit(std::move(callback));
  return result;
}

}  // namespace deuteron::frontend
