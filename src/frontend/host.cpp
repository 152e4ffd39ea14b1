#include "frontend/host.h"

#include <algorithm>
#include <utility>

#include "support/math.h"

namespace deuteron::frontend {
namespace {

/// Leaves room for the masked lanes past the last index.
constexpr int64_t kNarrowLimit = (int64_t{1} << 31) - (int64_t{1} << 24);
constexpr int64_t kLargestMultiple = 1024;
constexpr int kAllocationAlignmentBytes = 16;

}  // namespace

void Host::warn(const std::string& name, std::string_view message) {
  const std::string text =
      fmt("{}:{}:{}: {}\n{}", loc.source->path, loc.line, loc.column, message, loc.line_text());
  const auto repeats = [&](const plan::Warning& warning) { return warning.text == text; };
  if (std::none_of(plan.warnings.begin(), plan.warnings.end(), repeats)) {
    plan.warnings.push_back({name, text});
  }
}

void Host::emit(decltype(plan::Statement::action) action) {
  block->push_back({std::move(action), loc});
}

void Host::check(const Expr& condition, Code code, Message message) {
  plan::Check check{resolve(condition), code, std::move(message.pieces)};
  if (as_int(check.condition) == 1) return;
  if (region == 0 && depends_on_inputs_alone(condition) &&
      plan::evaluate_int(condition, examples_, loc) == 0) {
    throw error(code, plan::message_of(check, examples_));
  }
  emit(std::move(check));
}

Expr Host::new_slot(DType type, ir::Number example, Slot slot) {
  slots_.push_back(std::move(slot));
  examples_.push_back(example);
  return slot_expr(plan.scalar_slots++, type);
}

Expr Host::scalar_input(const Object& object, const std::string& name) {
  const DType type = object.kind == Object::Kind::Bool  ? DType::Bool
                     : object.kind == Object::Kind::Int ? DType::I64
                                                        : DType::F64;
  if (object.input < 0) return constant(type, object.number);
  for (const plan::Input& input : plan.scalar_inputs) {
    if (input.input == object.input) return slot_expr(input.slot, type);
  }
  plan.scalar_inputs.push_back({object.input, plan.scalar_slots});
  return new_slot(type, object.number, {name, true});
}

Expr Host::variable(const Expr& example, const std::string& name, int64_t multiple) {
  const ir::Number number = example.type == DType::F64 ? ir::Number{1.0} : this->example(example);
  return new_slot(example.type, number, {name, false, multiple});
}

int64_t Host::example(const Expr& expr) const {
  try {
    return plan::evaluate_int(expr, examples_);
  } catch (const Error&) {
    return 1;  // If the plan ever gets to `expr`, it reports the fault.
  }
}

bool Host::depends_on_inputs_alone(const Expr& expr) const {
  if (expr.kind == ExprKind::Slot) return slots_[expr.slot].is_input;
  return std::all_of(expr.operands.begin(), expr.operands.end(),
                     [&](const Expr& operand) { return depends_on_inputs_alone(operand); });
}

Expr Host::resolve(const Expr& expr) const {
  if (is_constant(expr) || specialized_.empty()) return expr;
  for (const auto& [from, to] : specialized_) {
    if (from == expr) return to;
  }
  if (expr.kind == ExprKind::Slot) return expr;
  std::vector<Expr> operands;
  for (const Expr& operand : expr.operands) operands.push_back(resolve(operand));
  try {
    if (expr.kind == ExprKind::Cast) return cast(operands[0], expr.type);
    if (expr.kind == ExprKind::Apply) return apply(expr.op, std::move(operands));
    return apply(expr.kind, operands[0], {});
  } catch (const Error&) {
    return expr;  // It may stand in an arm of a choice that is never taken.
  }
}

std::optional<Expr> Host::specialize(const Expr& expr) {
  const Expr simplest = resolve(expr);
  if (is_constant(simplest)) return simplest;
  if (!depends_on_inputs_alone(simplest)) return std::nullopt;
  const Expr value = constant(expr.type, plan::evaluate(simplest, examples_, loc));
  plan.guards.push_back(equal(simplest, value));
  specialized_.emplace_back(expr, value);
  return value;
}

std::optional<bool> Host::decide(const Expr& condition) {
  const std::optional<Expr> value = specialize(condition);
  return value ? std::optional(as_int(*value) != 0) : std::nullopt;
}

int64_t Host::multiple_of(const Expr& expr) const {
  if (const auto value = as_int(expr)) {
    const int64_t bits = (*value & (kLargestMultiple - 1)) | kLargestMultiple;
    return bits & -bits;
  }
  if (expr.kind == ExprKind::Slot) return slots_[expr.slot].multiple;
  if (expr.kind != ExprKind::Apply || expr.type != DType::I64) return 1;
  const int64_t last = multiple_of(expr.operands.back());
  switch (expr.op) {
    case OpKind::Mul:
      return std::min(multiple_of(expr.operands[0]) * last, kLargestMultiple);
    case OpKind::Select:
      return std::min(multiple_of(expr.operands[1]), last);
    case OpKind::Add:
    case OpKind::Sub:
    case OpKind::Mod:
    case OpKind::Max:
    case OpKind::Min:
      return std::min(multiple_of(expr.operands[0]), last);
    default:
      return 1;
  }
}

std::string Host::name_of(const Expr& expr) const {
  if (expr.kind == ExprKind::Cast) return name_of(expr.operands[0]);
  return expr.kind == ExprKind::Slot ? slots_[expr.slot].name : "scalar";
}

int Host::tunable(int part, const std::string& name) {
  const std::string place = fmt("{}:{}:{}:{}", loc.source->path, loc.line, loc.column, part);
  const auto [entry, is_new] = tunables_.emplace(place, plan.tunables.size());
  if (is_new) plan.tunables.push_back({name});
  return entry->second;
}

Expr Host::register_block_size(int64_t least, int64_t most) {
  constexpr int64_t kUsualBlock = 32;
  const BlockSize size{tunable(0, "block"), next_power_of_two(least), std::max(most, least)};
  plan::Tunable& entry = plan.tunables[size.tunable];
  if (entry.slot < 0) {
    entry.fallback = std::clamp(kUsualBlock, size.least, next_power_of_two(size.most));
    entry.slot = new_slot(DType::I64, entry.fallback, {entry.name, false, 1, size}).slot;
  }
  return slot_expr(entry.slot, DType::I64);
}

std::optional<Host::BlockSize> Host::block_size_of(const Expr& expr) const {
  return expr.kind == ExprKind::Slot ? slots_[expr.slot].block_size : std::nullopt;
}

void Host::name_block_size(const Expr& expr, const std::string& name) {
  const std::optional<BlockSize> size = block_size_of(expr);
  if (size && slots_[expr.slot].name == "block") {
    plan.tunables[size->tunable].name = slots_[expr.slot].name = name;
  }
}

DType Host::index_dtype() const {
  return options.index_dtype.value_or(needs_wide_indices_ ? DType::I64 : DType::I32);
}

bool Host::is_narrow(const Expr& expr) {
  const Expr fits = both(less(integer(-kNarrowLimit), expr), less(expr, integer(kNarrowLimit)));
  if (const auto decided = decide(fits)) return *decided;
  if (example(fits) == 0) return false;
  check(fits, Code::Index,
        {{expr, " is too large for 32-bit index arithmetic; set index_dtype=torch.int64"}});
  return true;
}

void Host::admit_index(const Expr& expr) {
  if (index_dtype() == DType::I64 || is_narrow(expr)) return;
  if (options.index_dtype) {
    throw error(Code::Index, fmt("the index {} is too large for int32", example(expr)))
        .help("leave index_dtype unset, or set it to torch.int64");
  }
  needs_wide_indices_ = true;
}

HostTensor Host::tensor_input(const Object& object, const std::string& name) {
  for (const plan::Input& input : plan.tensor_inputs) {
    if (input.input == object.input) return bases_.at(input.slot).whole;
  }
  HostTensor tensor{.base = plan.tensor_slots++, .dtype = object.dtype, .name = name};
  Expr reach = integer(0);
  for (size_t i = 0; i < object.sizes.size(); ++i) {
    tensor.sizes.push_back(integer(object.sizes[i]));
    tensor.strides.push_back(integer(object.strides[i]));
    reach = reach + tensor.sizes[i] * apply(OpKind::Abs, {tensor.strides[i]});
  }
  admit_index(reach);
  plan.tensor_inputs.push_back({object.input, tensor.base});
  bases_[tensor.base] = {tensor, object.alignment_bytes, object.storage};
  return tensor;
}

HostTensor Host::allocate(DType dtype, const std::vector<Expr>& sizes, std::vector<Expr> strides) {
  for (const Expr& size : sizes) {
    check(at_most(integer(0), size), Code::Shape, {{"a tensor cannot have the size ", size}});
  }
  HostTensor tensor = adopt(dtype, sizes, std::move(strides));
  emit(plan::Allocate{tensor.base, dtype, sizes, tensor.strides});
  return tensor;
}

HostTensor Host::adopt(DType dtype, const std::vector<Expr>& sizes, std::vector<Expr> strides) {
  admit_index(product(sizes));
  HostTensor tensor{plan.tensor_slots++, dtype, sizes, std::move(strides)};
  bases_[tensor.base] = {tensor, kAllocationAlignmentBytes, -1 - tensor.base};
  return tensor;
}

plan::TensorSlot Host::slot_of(const HostTensor& tensor) {
  if (same_view(tensor, bases_.at(tensor.base).whole)) return tensor.base;
  emit(plan::View{plan.tensor_slots, tensor.base, tensor.sizes, tensor.strides, tensor.offset});
  return plan.tensor_slots++;
}

int Host::alignment_bytes(const HostTensor& tensor) const {
  const int64_t step_bytes = multiple_of(resolve(tensor.offset)) * ir::size_bytes(tensor.dtype);
  return static_cast<int>(std::min<int64_t>(bases_.at(tensor.base).alignment_bytes, step_bytes));
}

void Host::mark_written(const HostTensor& tensor) {
  for (plan::Input& input : plan.tensor_inputs) input.written |= input.slot == tensor.base;
}

plan::Result Host::result_of(const Value& value) {
  using Kind = plan::Result::Kind;
  if (value.is<None>()) return {};
  if (const auto* scalar = value.as<Expr>()) return {.kind = Kind::Scalar, .scalar = *scalar};
  if (const auto* x = value.as<HostTensor>()) return {.kind = Kind::Tensor, .tensor = slot_of(*x)};
  if (const auto* text = value.as<std::string>()) return {.kind = Kind::Text, .text = *text};
  if (const auto* device = value.as<DeviceName>()) return result_of(device->text);
  if (const auto* dtype = value.as<DType>()) return {.kind = Kind::DType, .dtype = *dtype};
  const auto* sequence = value.as<Sequence>();
  if (sequence == nullptr) {
    throw error(Code::HostCode, fmt("a kernel cannot return {}", describe(value)))
        .help("return tensors, numbers, strings, dtypes, or tuples, lists and dicts of them");
  }
  plan::Result result{sequence->kind == Sequence::Kind::List   ? Kind::List
                      : sequence->kind == Sequence::Kind::Dict ? Kind::Dict
                                                               : Kind::Tuple};
  for (size_t i = 0; i < sequence->items->size(); ++i) {
    if (result.kind == Kind::Dict) result.items.push_back(result_of((*sequence->keys)[i]));
    result.items.push_back(result_of((*sequence->items)[i]));
  }
  return result;
}

}  // namespace deuteron::frontend
