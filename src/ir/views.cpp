#include "ir/views.h"

#include <cmath>

namespace deuteron::ir {

std::vector<Index> indices_of(const Op* op) {
  const auto& dims = op->get<Ints>("dims");
  const auto& steps = op->get<Ints>("steps");
  std::vector<Index> result;
  for (size_t i = 0; i < dims.size(); ++i) {
    result.push_back({op->operands[i], static_cast<int>(dims[i]), steps[i]});
  }
  return result;
}

std::vector<Range> ranges(const Op* op) {
  const auto& axes = op->get<std::vector<Axis*>>("axes");
  const auto& steps = op->get<Ints>("steps");
  const auto& args = op->regions[0].args;
  std::vector<Range> result;
  for (size_t i = 0; i < axes.size(); ++i) {
    result.push_back({op->operands[2 * i], op->operands[2 * i + 1], axes[i], steps[i], args[2 * i],
                      args[2 * i + 1]});
  }
  return result;
}

OpKind combiner_of(const Op* reduce) {
  const auto kind = parse_op_kind(reduce->get<std::string>("combiner"));
  if (!kind) internal_error("a reduction has an unknown combiner");
  return *kind;
}

Number identity_of(OpKind combiner, DType dtype) {
  if (combiner == OpKind::Add || combiner == OpKind::Mul) {
    const int64_t unit = combiner == OpKind::Mul ? 1 : 0;
    return is_float(dtype) ? Number{static_cast<double>(unit)} : Number{unit};
  }
  if (combiner == OpKind::Fmax || combiner == OpKind::Fmin) return std::nan("");
  const bool lowest = combiner == OpKind::Max;
  if (is_float(dtype)) return lowest ? -HUGE_VAL : HUGE_VAL;
  if (!is_signed_int(dtype)) return wrap_to(dtype, lowest ? 0 : -1);
  const int64_t highest = INT64_MAX >> (64 - 8 * size_bytes(dtype));
  return lowest ? -highest - 1 : highest;
}

int64_t element_count(const Type& type) {
  int64_t count = 1;
  for (const Axis* axis : type.axes) count *= axis->block;
  return count;
}

Ints dims_without(int rank, int dim) {
  Ints dims;
  for (int i = 0; i < rank; ++i) {
    if (i != dim) dims.push_back(i);
  }
  return dims;
}

}  // namespace deuteron::ir
