#include "frontend/triton_import.h"

#include <algorithm>
#include <utility>

#include "frontend/device_builtins.h"
#include "frontend/evaluator.h"
#include "frontend/gradients.h"
#include "frontend/size_classes.h"
#include "ir/rewrite.h"
#include "passes/integer_facts.h"
#include "triton/flatten.h"
#include "triton/flow.h"
#include "triton/parser.h"

namespace deuteron::frontend {
namespace {

constexpr int64_t kTritonMultiple = 16;

class Memory : public triton::Caller {
 public:
  Memory(Device& device, const std::vector<TritonOperand>& operands)
      : device_(device), operands_(operands) {}

  ir::Tensor* memory(int parameter, DType dtype) override {
    HostTensor all = device_.host.memory_of(tensor(parameter));
    all.dtype = dtype;
    return device_.tensor(all);
  }

  ir::Value* address(int parameter) override {
    return device_.address_of(device_.host.memory_of(tensor(parameter)));
  }

  ir::Tensor* address_space(DType dtype) override { return device_.address_space(dtype); }

  ir::Value* read(int parameter, const ir::Builder& builder, ir::Value* loaded) override {
    const Override inside(device_.ops, builder.ops());
    return read_through(device_, tensor(parameter), loaded);
  }

  ir::Value* write(int parameter, const ir::Builder& builder, ir::Value* value,
                   const std::function<ir::Value*()>& old) override {
    device_.host.mark_written(tensor(parameter));
    const Override inside(device_.ops, builder.ops());
    return written_through(device_, tensor(parameter), value, old);
  }

  ir::Tensor* failure() override { return device_.failure(); }

  int64_t add_assertion(const std::string& message, const Loc& loc) override {
    device_.assertions.push_back({message, loc});
    return std::ssize(device_.assertions);
  }

 private:
  const HostTensor& tensor(int parameter) const {
    return operands_[parameter].value.get<HostTensor>();
  }

  Device& device_;
  const std::vector<TritonOperand>& operands_;
};

}  // namespace

TritonImport::TritonImport(Context& context, const TritonFunction& function,
                           TritonArguments arguments, bool debug)
    : context_(context),
      arguments_(std::move(arguments)),
      code_(context.triton->lower(*function.value.get<Foreign>().object, arguments_.arguments,
                                  debug, context.host.loc)),
      function_(triton::flatten(triton::parse_module(code_.ttir, code_.origins))) {
  expect(function_.body().args.size() == arguments_.operands.size(),
         "a Triton function has other parameters than it was lowered for");
}

bool TritonImport::specialize(bool pins) {
  Host& host = context_.host;
  if (triton::needs_wide_indices(function_)) host.require_wide_indices("this Triton code");
  pins = pins && triton::find_first(function_, triton::Form::Dot) != nullptr;
  const std::vector<bool> shapes = triton::find_shaping_parameters(function_);
  for (size_t i = 0; i < shapes.size(); ++i) {
    TritonOperand& operand = arguments_.operands[i];
    if (operand.value.is<HostTensor>()) host.learn_alignment(operand.value.get<HostTensor>());
    const Expr* expr = operand.value.as<Expr>();
    if (expr == nullptr || expr->type != DType::I64 || !shapes[i] || !operand.specializes) continue;
    if (pins) host.specialize(*expr);
    if (host.decide(equal(*expr, integer(1))) == true) {
      operand.value = integer(1);
    } else if (host.decide(divides(kTritonMultiple, *expr)) == true) {
      operand.value =
          apply(OpKind::FloorDiv, {*expr, integer(kTritonMultiple)}) * integer(kTritonMultiple);
    }
  }
  return pins;
}

/// The IR knows nothing of the masks of jagged and reshaped axes.
void TritonImport::check_masks(const TritonOperand& operand) const {
  const triton::Op* user = triton::find_lane_user(function_);
  const Tensor& x = operand.value.get<Tensor>();
  for (int dim = 0; user != nullptr && dim < x.rank(); ++dim) {
    if (!product_mask(*context_.device, x.shape, dim)) continue;
    throw context_
        .error(Code::Shape,
               fmt("'{}' is jagged or reshaped, so Triton code would count its masked lanes",
                   operand.name))
        .note(user->loc, fmt("{} works on all lanes", user->name()))
        .help("do that step in the kernel's own code");
  }
}

ir::Value* TritonImport::argument(const TritonOperand& operand, triton::Invocation& invocation) {
  Device& device = *context_.device;
  if (operand.value.is<HostTensor>())
    return device.kernel.constant(DType::Bool, int64_t{operand.pads_with_nan});
  if (const auto* expr = operand.value.as<Expr>()) {
    if (expr->type != DType::I64 || !ir::is_int(operand.dtype) ||
        context_.host.block_size_of(*expr))
      return device.scalar(*expr, operand.dtype);
    return device.parameter(*expr, operand.dtype == DType::I32 ? DType::I32 : DType::I64);
  }
  check_masks(operand);
  ir::Value* tile = materialize(device, operand.value.get<Tensor>());
  for (ir::Axis* axis : tile->type.axes) {
    const ir::Range* range = device.loop_over(axis);
    if (range != nullptr && !is_always_full(*range))
      invocation.valid_lanes[axis] = device.emit(OpKind::Sub, {range->stop, range->position});
  }
  return tile;
}

Value TritonImport::run(triton::Invocation invocation) {
  Device& device = *context_.device;
  for (size_t i = 0; i < arguments_.operands.size(); ++i) {
    ir::Value* value = argument(arguments_.operands[i], invocation);
    const triton::Type& type = function_.type(function_.body().args[i]);
    invocation.arguments.push_back(type.is_number() ? device.cast(value, type.dtype) : value);
  }
  for (const auto& [axis, size] : arguments_.stand_ins) invocation.stand_ins[size] = axis;
  device.has_triton_code = true;
  const size_t own_axes = device.kernel.axes.size();
  const size_t first = device.ops->size();
  Memory memory(device, arguments_.operands);
  std::vector<ir::Value*> values =
      triton::import_function(function_, invocation, memory, device.builder());
  for (size_t i = first; i < device.ops->size(); ++i) {
    for (const ir::Op* op : ir::ops_of_kind((*device.ops)[i], OpKind::Assembly)) {
      const Override place(context_.host.loc, op->loc);
      check_assembly(context_, op);
    }
  }
  // The kernel knows axes of constant size by their size alone.
  const Shape made(device.kernel.axes.begin() + static_cast<ptrdiff_t>(own_axes),
                   device.kernel.axes.end());
  for (ir::Value*& value : values) {
    Shape axes = value->type.axes;
    for (ir::Axis*& axis : axes)
      axis = std::ranges::count(made, axis) > 0 ? device.slice(axis->block) : axis;
    if (axes != value->type.axes) value = device.builder().reshape(value, axes);
  }
  size_t next = 0;
  return result(code_.result, values, next);
}

Value TritonImport::result(const TritonResult& form, const std::vector<ir::Value*>& values,
                           size_t& next) {
  if (form.items) {
    Values items;
    for (const TritonResult& item : *form.items) items.push_back(result(item, values, next));
    return make_sequence(std::move(items));
  }
  if (!form.dtype) return None{};
  ir::Value* value = values.at(next);
  Shape shape;
  auto axis = value->type.axes.begin();
  for (const int64_t size : function_.results.at(next++).shape)
    shape.push_back(size == 1 ? nullptr : *axis++);
  return dense(context_.device->cast(value, *form.dtype), shape);
}

}  // namespace deuteron::frontend
