#include "frontend/context.h"

#include <set>
#include <utility>

#include "frontend/budget.h"
#include "frontend/gradients.h"
#include "frontend/host_operations.h"
#include "frontend/indexing.h"
#include "frontend/special_methods.h"

namespace deuteron::frontend {
namespace {

constexpr std::string_view kConstantHelp =
    "use a literal, a tensor's size, an int argument or the index of dl.static_range";

std::optional<Extent> times(std::optional<Extent> a, const std::optional<Extent>& b) {
  if (!a || !b) return std::nullopt;
  a->factor *= b->factor;
  a->tiles.insert(a->tiles.end(), b->tiles.begin(), b->tiles.end());
  return a;
}

std::optional<Extent> extent_of_value(const ir::Value* value, int depth = 8) {
  if (value->is(OpKind::BlockSize)) return extent_of(value->def->get<Shape>("axis"));
  if (value->is(OpKind::Mul) && depth > 0) {
    return times(extent_of_value(value->def->operands[0], depth - 1),
                 extent_of_value(value->def->operands[1], depth - 1));
  }
  const std::optional<ir::Number> number = fold(value);
  return number ? std::optional(Extent{std::get<int64_t>(*number)}) : std::nullopt;
}

std::optional<Extent> extent_of_expr(Device& device, const Expr& expr) {
  if (ir::Axis* axis = device.registered_axis(expr)) return Extent{1, {axis}};
  if (const auto value = device.host.specialize(expr)) return Extent{*as_int(*value)};
  if (expr.kind != ExprKind::Apply || expr.op != OpKind::Mul) return std::nullopt;
  return times(extent_of_expr(device, expr.operands[0]), extent_of_expr(device, expr.operands[1]));
}

/// Pins the block sizes that a scalar is computed from, if it is computed from nothing else.
void pin_operands(const Device& device, const ir::Value* value) {
  Shape axes;
  std::set<const ir::Value*> seen;
  for (std::vector<const ir::Value*> open{value}; !open.empty();) {
    const ir::Value* next = open.back();
    open.pop_back();
    if (next->constant || !seen.insert(next).second) continue;
    if (next->is(OpKind::BlockSize)) {
      axes.push_back(next->def->get<Shape>("axis")[0]);
    } else if (next->def != nullptr && ir::is_pointwise(next->def->kind)) {
      open.insert(open.end(), next->def->operands.begin(), next->def->operands.end());
    } else {
      return;
    }
  }
  for (const ir::Axis* axis : axes) device.pin(axis);
}

}  // namespace

void Context::wrong_type(std::string_view what, std::string_view wanted, const Value& found) const {
  throw error(Code::Type, fmt("{} must be {}, not {}", what, wanted, describe(found)))
      .help(fmt("give {} here", wanted));
}

Device& Context::require_device(std::string_view what) const {
  if (device != nullptr && device->ops != nullptr) return *device;
  throw NeedsPython(error(Code::HostCode, fmt("{} is not supported in host code", what))
                        .help("move it into a dl.tile or dl.grid loop, or out of the kernel"));
}

void Context::require_host(std::string_view what) const {
  if (device == nullptr) return;
  throw error(Code::HostCode, fmt("{} belongs in host code", what))
      .help("move it out of the dl.tile or dl.grid loop");
}

std::optional<Expr> Context::try_constant(const Value& value) {
  if (const auto* expr = value.as<Expr>()) return host.specialize(*expr);
  if (!value.is_scalar()) return std::nullopt;
  const Tensor& x = value.get<Tensor>();
  const std::optional<ir::Number> number = fold(x.value);
  if (!number) return std::nullopt;
  return constant(category(x.dtype()) == 0   ? DType::Bool
                  : category(x.dtype()) == 1 ? DType::I64
                                             : DType::F64,
                  *number);
}

int64_t Context::static_int(const Value& value, std::string_view what) {
  const std::optional<Expr> known = try_constant(value);
  if (known && known->type != DType::F64) return *as_int(*known);
  if (!known && value.is<Expr>()) host.pin_block_sizes(value.get<Expr>());
  if (!known && value.is_scalar() && value.is<Tensor>()) {
    pin_operands(*device, value.get<Tensor>().value);
  }
  if (known || !value.is_numeric()) wrong_type(what, "an int", value);
  throw error(Code::Type, fmt("{} must be known at compile time", what)).help(kConstantHelp);
}

bool Context::static_bool(const Value& value, std::string_view what) {
  return !value.is<None>() && static_int(value, what) != 0;
}

Expr Context::host_int(const Value& value, std::string_view what) {
  const auto* x = value.as<HostTensor>();
  if (x != nullptr && device == nullptr && ir::is_int(x->dtype)) return item_of(*this, *x);
  const auto* expr = value.as<Expr>();
  if (expr == nullptr || expr->type == DType::F64) wrong_type(what, "an int of the host", value);
  return cast(*expr, DType::I64);
}

std::vector<Expr> Context::host_ints(const Value& sequence, std::string_view what) {
  if (!sequence.is<Sequence>()) return {host_int(sequence, what)};
  std::vector<Expr> ints;
  for (const Value& item : *sequence.get<Sequence>().items) ints.push_back(host_int(item, what));
  return ints;
}

int Context::dim(const Value& value, int rank) {
  const int64_t dim = static_int(value, "a dimension");
  if (dim < -rank || dim >= rank) {
    throw error(Code::Shape, rank == 0 ? "this tensor has no dimensions"
                                       : fmt("the dimension must be from {} to {}, not {}", -rank,
                                             rank - 1, dim))
        .help("count the dimensions from 0, or backwards from -1");
  }
  return static_cast<int>(dim < 0 ? dim + rank : dim);
}

DType Context::dtype(const Value& value, DType fallback) const {
  if (value.is<None>()) return fallback;
  if (!value.is<DType>()) wrong_type("the dtype", "a supported torch.dtype", value);
  return value.get<DType>();
}

Values Context::items(const Value& value) {
  if (is_instance(value)) {
    const std::optional<Value> iterator = call_special(*this, value, "iter");
    if (iterator && !is_instance(*iterator)) return items(*iterator);
  } else if (const auto* sequence = value.as<Sequence>()) {
    if (sequence->kind != Sequence::Kind::Dict) return *sequence->items;
    return *sequence->keys;
  }
  const auto* range = value.as<Iteration>();
  if (range == nullptr || range->kind != Iteration::Kind::Range) {
    wrong_type("what is unpacked or looped over", "a tuple, a list or a range", value);
  }
  const int64_t begin = static_int(range->begins[0], "the start of an unrolled range");
  const int64_t end = static_int(range->ends[0], "the end of an unrolled range");
  const int64_t step = static_int(range->steps[0], "the step of an unrolled range");
  if (step == 0)
    throw error(Code::Loop, "a range's step cannot be 0")
        .help("give a positive or a negative step");
  const int64_t count = *as_int(trip_count(integer(begin), integer(end), integer(step)));
  if (count > kMaxUnrolled) {
    throw error(Code::Limit, fmt("{} iterations are too many to unroll", count))
        .help("loop with range or dl.grid");
  }
  Values all;
  for (int64_t i = 0; i < count; ++i) all.emplace_back(integer(begin + i * step));
  return all;
}

Values Context::one_or_more(const Value& value) {
  return value.is<Sequence>() ? items(value) : Values{value};
}

Value Context::numeric(const Value& value) {
  if (value.is_numeric()) return value;
  if (const auto* x = value.as<HostTensor>()) {
    Device& on = require_device("this operation on a tensor");
    if (x->rank() == 0)
      return splat(read_through(on, *x, on.builder().load(on.tensor(*x), {}, {})), {});
    throw error(Code::Type, fmt("device code cannot compute with the host tensor '{}'", x->name))
        .help(fmt("load a part of it, as in {}[tile] or {}[:]", x->name, x->name));
  }
  if (const auto* tile = value.as<Tile>()) {
    if (tile->offset != nullptr) {
      const Tensor lanes = iota(*device, tile->range.axis, device->kernel.index_dtype);
      return map(*device, OpKind::Add, {splat(first_index(*device, *tile), {}), lanes});
    }
    throw error(Code::Type, "a tile is not a number").help("use tile.index or tile.begin");
  }
  wrong_type("an operand", "a number or a tensor", value);
}

Tensor Context::tensor(const Value& value) {
  const Value operand = numeric(value);
  if (operand.is<Tensor>()) return operand.get<Tensor>();
  return tensor(operand, require_device("a tensor operator").dtype_of(operand.get<Expr>()));
}

Tensor Context::tensor(const Value& value, DType dtype) {
  const Value operand = numeric(value);
  Device& on = require_device("a tensor operator");
  if (const auto* expr = operand.as<Expr>()) return weak_scalar(on.scalar(*expr, dtype));
  Tensor x = operand.get<Tensor>();
  const auto wide = on.wide_numbers.find(x.value);
  if (x.weak && ir::size_bytes(dtype) == 8 && wide != on.wide_numbers.end()) x.value = wide->second;
  return cast(on, x, dtype);
}

ir::Value* Context::index(const Value& value, std::string_view what) {
  Value scalar = value.is<HostTensor>() ? numeric(value) : value;
  if (scalar.is<Tensor>())
    scalar = as_scalar(*device, scalar.get<Tensor>()).value_or(scalar.get<Tensor>());
  const auto* x = scalar.as<Tensor>();
  const auto* expr = scalar.as<Expr>();
  const bool is_int = x != nullptr ? ir::is_int(x->dtype()) && x->rank() == 0
                                   : expr != nullptr && expr->type == DType::I64;
  if (!is_int) wrong_type(what, "an int", value);
  return tensor(scalar, device->kernel.index_dtype).value;
}

Extent Context::extent(const Value& size) {
  if (const auto* tile = size.as<Tile>()) return {1, {tile->range.axis}};
  const auto* expr = size.as<Expr>();
  const auto* x = size.as<Tensor>();
  std::optional<Extent> found;
  if (expr != nullptr && expr->type == DType::I64) {
    found = extent_of_expr(*device, *expr);
  } else if (x != nullptr && x->rank() == 0 && ir::is_int(x->dtype())) {
    found = extent_of_value(x->value);
  } else {
    wrong_type("a size", "a tile or an int", size);
  }
  if (found) return *found;
  if (expr != nullptr) host.pin_block_sizes(*expr);
  if (x != nullptr) pin_operands(*device, x->value);
  throw error(Code::Shape, "the size of a device tensor must be a constant, a tile or a block size")
      .help("cover a run-time length with a dl.tile loop");
}

ir::Axis* Context::axis(const Value& size) {
  const auto* x = size.as<Tensor>();
  if (x != nullptr && x->value->is(OpKind::BlockSize)) return x->value->def->get<Shape>("axis")[0];
  const auto* expr = size.as<Expr>();
  if (expr != nullptr && expr->type == DType::I64 && host.has_run_time_size(*expr)) {
    return device->slice(*expr);
  }
  return axis_of(*device, extent(size));
}

Shape Context::shape(const Value& sizes) {
  Shape axes;
  for (const Value& size : one_or_more(sizes)) axes.push_back(axis(size));
  return axes;
}

Value Context::size_of(ir::Axis* axis) const {
  if (axis == nullptr || is_slice(axis)) return device->length_of(axis);
  return weak_scalar(device->builder().block_size(axis, device->kernel.index_dtype));
}

void Context::pin(const ir::Axis* axis) const {
  if (is_real(axis) && axis->length != nullptr) device->pin(axis);
}

}  // namespace deuteron::frontend
