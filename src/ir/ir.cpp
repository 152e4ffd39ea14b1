#include "ir/ir.h"

#include <bit>
#include <unordered_map>
#include <utility>

#include "ir/evaluate.h"

namespace deuteron::ir {
namespace {

/// Copies one kernel's objects into another, each on first sight.
class Copier {
 public:
  explicit Copier(Kernel& to) : to_(to) {}

  Axis* copy(Axis* axis) { return axis == nullptr ? nullptr : axes.at(axis); }
  Tensor* copy(Tensor* tensor) { return tensors.at(tensor); }
  Value* copy(Value* value) {
    return value->constant ? to_.constant(value->dtype(), *value->constant) : values.at(value);
  }
  Type copy(const Type& type) { return {type.dtype, copy(type.axes), type.layout}; }

  template <typename T>
  std::vector<T*> copy(std::vector<T*> items) {
    for (T*& item : items) item = copy(item);
    return items;
  }

  Op* copy(Op* from) {
    Op* op = to_.new_op(from->kind, copy(from->operands), from->attrs, from->loc);
    for (auto& [name, attribute] : op->attrs) {
      if (auto* list = std::get_if<std::vector<Axis*>>(&attribute)) *list = copy(*list);
      if (auto* tensor = std::get_if<Tensor*>(&attribute)) *tensor = copy(*tensor);
    }
    op->regions.resize(from->regions.size());
    for (size_t i = 0; i < from->regions.size(); ++i) {
      const Region& region = from->regions[i];
      for (Value* arg : region.args) {
        values[arg] = to_.add_arg(op, static_cast<int>(i), copy(arg->type), arg->name);
      }
      op->regions[i].ops = copy(region.ops);
      op->regions[i].yields = copy(region.yields);
    }
    for (Value* result : from->results) {
      values[result] = to_.add_result(op, copy(result->type), result->name);
    }
    return op;
  }

  std::unordered_map<Axis*, Axis*> axes;
  std::unordered_map<Tensor*, Tensor*> tensors;
  std::unordered_map<Value*, Value*> values;

 private:
  Kernel& to_;
};

}  // namespace

bool Value::is(OpKind kind) const { return def != nullptr && def->kind == kind; }

std::optional<int64_t> Value::as_int() const {
  if (!constant || is_float(dtype())) return std::nullopt;
  return std::get<int64_t>(*constant);
}

std::optional<double> Value::as_float() const {
  if (!constant || !is_float(dtype())) return std::nullopt;
  return std::get<double>(*constant);
}

Kernel Kernel::clone() const {
  Kernel other;
  other.name = name;
  other.loc = loc;
  other.index_dtype = index_dtype;
  other.fast_math = fast_math;
  Copier copier(other);
  for (Axis* axis : axes) copier.axes[axis] = other.add_axis(*axis);
  for (Axis* axis : other.axes) axis->factors = copier.copy(axis->factors);
  for (Value* scalar : scalars) {
    *(copier.values[scalar] = other.add_scalar(scalar->name, scalar->dtype())) = *scalar;
  }
  for (Axis* axis : other.axes) {
    if (axis->length != nullptr) axis->length = copier.copy(axis->length);
  }
  for (Tensor* tensor : tensors) {
    Tensor* copy = copier.tensors[tensor] = other.add_tensor(*tensor);
    copy->sizes = copier.copy(tensor->sizes);
    copy->strides = copier.copy(tensor->strides);
  }
  other.root = copier.copy(root);
  return other;
}

Axis* Kernel::add_axis(Axis axis) {
  return axes.emplace_back(&axis_pool_.emplace_back(std::move(axis)));
}

Tensor* Kernel::add_tensor(Tensor tensor) {
  return tensors.emplace_back(&tensor_pool_.emplace_back(std::move(tensor)));
}

Value* Kernel::add_scalar(std::string name, DType dtype) {
  return scalars.emplace_back(&value_pool_.emplace_back(Value{{dtype}, std::move(name)}));
}

Value* Kernel::constant(DType dtype, Number number) const {
  int64_t bits = 0;
  if (is_float(dtype)) {
    const double real =
        round_to(dtype, std::visit([](auto n) { return static_cast<double>(n); }, number));
    bits = std::bit_cast<int64_t>(real);
    number = real;
  } else {
    const DType from = std::holds_alternative<double>(number) ? DType::F64 : DType::I64;
    bits = std::get<int64_t>(convert(number, from, dtype));
    number = bits;
  }
  return &constants_.try_emplace({dtype, bits}, Value{.type = {dtype}, .constant = number})
              .first->second;
}

Op* Kernel::new_op(OpKind kind, std::vector<Value*> operands, Attributes attrs, Loc loc) {
  return &op_pool_.emplace_back(
      Op{kind, std::move(operands), {}, {}, std::move(attrs), std::move(loc)});
}

Value* Kernel::add_result(Op* op, Type type, std::string name) {
  return op->results.emplace_back(
      &value_pool_.emplace_back(Value{std::move(type), std::move(name), op}));
}

Value* Kernel::add_arg(Op* op, int region, Type type, std::string name) {
  return op->regions.at(region).args.emplace_back(
      &value_pool_.emplace_back(Value{std::move(type), std::move(name), nullptr, op}));
}

}  // namespace deuteron::ir
