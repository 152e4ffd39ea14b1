#include "frontend/reduction_call.h"

#include <algorithm>
#include <numeric>

#include "frontend/gradients.h"
#include "frontend/reductions.h"

namespace deuteron::frontend {

Reduction::Reduction(Call& call, const Value& input, const Value& dims)
    : context_(call.context), input_(input_of(call, input).tensor()) {
  const int rank = input_.rank();
  for (const Value& dim : dims.is<None>() ? Values{} : context_.one_or_more(dims)) {
    const int at = context_.dim(dim, std::max(rank, 1));
    if (std::find(dims_.begin(), dims_.end(), at) != dims_.end()) {
      throw context_.error(Code::Shape, fmt("the dimension {} is named twice", at))
          .help("name each dimension once; negative ones count from the end");
    }
    dims_.push_back(at);
  }
  if (dims_.empty() || rank == 0) {
    dims_.resize(rank);
    std::iota(dims_.begin(), dims_.end(), 0);
  }
  std::sort(dims_.begin(), dims_.end());
}

Term Reduction::input(DType dtype) const {
  const DType wide = dtype == DType::Bool ? DType::I32 : compute_type(dtype);
  return Term{&context_, input_}.to(dtype).to(wide);
}

Term Reduction::combine(OpKind combiner, const Term& x) const {
  const auto over_all = [&](OpKind kind, const Term& lanes) {
    return Term{&context_, reduce(*context_.device, kind, lanes.tensor(), dims_)};
  };
  const Term result = over_all(combiner, x);
  const auto is_long = [&](int dim) { return is_real(input_.shape[dim]); };
  const bool picks = combiner == OpKind::Max || combiner == OpKind::Min;
  if (!picks || std::count_if(dims_.begin(), dims_.end(), is_long) < 2) return result;
  // Ties share the gradient evenly, not dimension by dimension.
  return with_gradient_of(result, [&] {
    const Term is_tie = x.equals(result) | x.differs(x);
    return over_all(OpKind::Add, is_tie.select(x, 0)) / over_all(OpKind::Add, is_tie.to(x.dtype()));
  });
}

Term Reduction::count() const {
  Term lanes{&context_, integer(1)};
  for (const int dim : dims_) {
    warn_if_partial(input_.shape[dim]);
    lanes = lanes * Term{&context_, context_.size_of(input_.shape[dim])};
  }
  return lanes;
}

Value Reduction::finish(const Term& x, DType dtype, const Value& keepdim) const {
  // The maximum of no lanes is negative, and stands for false.
  Tensor result = (dtype == DType::Bool ? x > 0 : x.to(dtype)).tensor();
  if (context_.static_bool(keepdim, "keepdim")) return result;
  for (size_t i = dims_.size(); i-- > 0;) result = squeeze(*context_.device, result, dims_[i]);
  return result;
}

void Reduction::warn_if_partial(const ir::Axis* axis) const {
  if (!is_real(axis)) return;
  for (const ir::Axis* factor : axis->factors) warn_if_partial(factor);
  const auto part = context_.device->parts.find(axis);
  if (part != context_.device->parts.end()) warn_if_partial(part->second.whole);
  const ir::Range* loop = context_.device->loop_over(axis);
  if (loop == nullptr || axis->block == 1) return;
  const std::optional<int64_t> begin = loop->begin->as_int();
  const std::optional<int64_t> end = loop->end->as_int();
  if (begin && end && axis->block > 0 && (*end - *begin) % axis->block == 0) return;
  context_.host.warn("MeanOverPartialTile",
                     fmt("this divides by the block size of '{}', even on a partial tile; divide a "
                         "sum by tile.end - tile.begin to count valid lanes only",
                         axis->name));
}

}  // namespace deuteron::frontend
