// The geometry of host tensors, by PyTorch's rules. Nothing here touches data.
#pragma once

#include <vector>

#include "frontend/host.h"

namespace deuteron::frontend {

using Sizes = std::vector<Expr>;

using plan::contiguous_strides;

/// The strides that `torch.empty_like(x)` has.
Sizes strides_like(Host& host, const HostTensor& x);

/// Whether a size that only the running plan knows is 0 or 1 by its form, as that of `k : k + 1`.
bool is_at_most_one(const Expr& size);

/// A constant if the inputs decide it.
Expr is_contiguous(Host& host, const HostTensor& x);

/// The same as PyTorch tells it, for which any empty tensor is contiguous.
Expr is_contiguous_or_empty(Host& host, const HostTensor& x);

/// Throws if `condition` is the constant false, even in code that may not run. Else the plan
/// checks.
void require_layout(Host& host, const Expr& condition, const std::string& message,
                    const std::string& help);

HostTensor permute(const HostTensor& x, const std::vector<int>& order);
HostTensor unsqueeze(HostTensor x, int dim);

/// Drops `dim`, keeping the elements at `index`, which may count from the end.
HostTensor select(Host& host, HostTensor x, int dim, const Expr& index);

/// A Python slice with a positive step, clamped to a dimension of `size` elements.
struct Span {
  Expr begin;
  Expr length;
  Expr step;
};
Span clamp_slice(Host& host, const Slice& slice, const Expr& size);
HostTensor narrow(HostTensor x, int dim, const Span& span);

/// `sizes` with its -1, if any, worked out so that it has the elements of `x`.
Sizes infer_sizes(Host& host, const HostTensor& x, Sizes sizes);

struct View {
  HostTensor tensor;
  Expr is_possible;  // Whether the strides allow it. A constant if the inputs decide that.
};
View view(Host& host, const HostTensor& x, const Sizes& sizes);

/// The same bytes as elements of `dtype`. If their size differs, so does the last dimension.
HostTensor view_as_dtype(Host& host, HostTensor x, DType dtype);

/// A size of -1 keeps that of `x`.
HostTensor expand(Host& host, const HostTensor& x, const Sizes& sizes);

Sizes broadcast_sizes(Host& host, Sizes a, Sizes b);

}  // namespace deuteron::frontend
