#include "passes/affine_indices.h"

#include <optional>

namespace deuteron {
namespace {

using ir::OpKind;
using ir::Value;

constexpr int kMaxDepth = 8;

/// A term `step * iota` of an index, which is reached through `path`: operand numbers, last first.
struct Ramp {
  int64_t dim = 0;
  int64_t step = 1;
  std::vector<int> path;
};

std::optional<Ramp> find_ramp(const Value* index, int depth);

std::optional<Ramp> find_ramp_in(const ir::Op* op, int operand, int64_t factor, int depth) {
  auto ramp = find_ramp(op->operands[operand], depth + 1);
  if (!ramp || std::abs(factor) > INT32_MAX || std::abs(ramp->step * factor) > INT32_MAX) {
    return std::nullopt;
  }
  ramp->step *= factor;
  ramp->path.push_back(operand);
  if (op->kind == OpKind::Broadcast) ramp->dim = op->get<ir::Ints>("dims")[ramp->dim];
  return ramp;
}

/// The ramp with the shortest step, which is the one that vector accesses can use. Only 32- and
/// 64-bit indices count, as narrower ones may wrap on purpose.
std::optional<Ramp> find_ramp(const Value* index, int depth) {
  const ir::Op* op = index->def;
  const bool is_wide = index->dtype() == ir::DType::I32 || index->dtype() == ir::DType::I64;
  if (op == nullptr || index->is_scalar() || !is_wide || depth > kMaxDepth) return std::nullopt;
  switch (op->kind) {
    case OpKind::Iota:
      return Ramp{};
    case OpKind::Cast:
    case OpKind::Broadcast:
      return find_ramp_in(op, 0, 1, depth);
    case OpKind::Mul: {
      const auto factor = op->operands[1]->as_int();
      return factor && *factor > 0 ? find_ramp_in(op, 0, *factor, depth) : std::nullopt;
    }
    case OpKind::Sub:
      return find_ramp_in(op, 0, 1, depth);
    case OpKind::Add: {
      const auto left = find_ramp_in(op, 0, 1, depth);
      const auto right = find_ramp_in(op, 1, 1, depth);
      return left && (!right || left->step < right->step) ? left : right;
    }
    default:
      return std::nullopt;
  }
}

/// `index`, with 0 in place of the iota at the end of `path`.
Value* without_ramp(const Value* index, std::vector<int> path, ir::Builder& builder) {
  if (path.empty()) {
    return builder.splat(builder.kernel().constant(index->dtype(), int64_t{0}), index->type.axes);
  }
  const int operand = path.back();
  path.pop_back();
  std::vector<Value*> operands = index->def->operands;
  operands[operand] = without_ramp(operands[operand], std::move(path), builder);
  return builder.value(index->def->kind, std::move(operands), index->type, index->def->attrs);
}

}  // namespace

bool make_indices_affine(ir::Op* op, ir::Builder& builder) {
  auto& dims = std::get<ir::Ints>(op->attrs.at("dims"));
  auto& steps = std::get<ir::Ints>(op->attrs.at("steps"));
  bool changed = false;
  for (size_t i = 0; i < dims.size(); ++i) {
    Value*& base = op->operands[i];
    const auto ramp = dims[i] < 0 ? find_ramp(base, 0) : std::nullopt;
    if (!ramp) continue;
    base = without_ramp(base, ramp->path, builder);
    dims[i] = ramp->dim;
    steps[i] = ramp->step;
    changed = true;
  }
  return changed;
}

Value* advance_index(ir::Builder& builder, Value* base, Value* lanes, int64_t step) {
  const ir::Kernel& kernel = builder.kernel();
  const auto fits = [&](const Value* x) {
    return x->dtype() == kernel.index_dtype || size_bytes(x->dtype()) < 4;
  };
  const ir::DType dtype = fits(base) && fits(lanes) ? kernel.index_dtype : ir::DType::I64;
  Value* offset =
      builder.pointwise(OpKind::Mul, {builder.cast(lanes, dtype), kernel.constant(dtype, step)});
  return builder.pointwise(OpKind::Add, {builder.cast(base, dtype), offset});
}

}  // namespace deuteron
