#include "frontend/transfers.h"

#include <utility>

#include "frontend/host_loops.h"
#include "frontend/host_views.h"

namespace deuteron::frontend {

void transfer(Context& context, const HostTensor& target, const Value& source) {
  Host& host = context.host;
  context.require_host("a fill or copy of a whole tensor");
  std::vector<HostTensor> tensors{target};
  if (const auto* from = source.as<HostTensor>()) {
    if (same_view(*from, target)) return;
    const bool overlaps = host.storage_of(*from) == host.storage_of(target);
    const HostTensor apart =
        overlaps ? copy_of(context, *from, from->dtype, contiguous_strides(from->sizes)) : *from;
    HostTensor fitted = apart;
    while (fitted.rank() > target.rank() && as_int(fitted.sizes[0]) == 1) {
      fitted = select(host, fitted, 0, integer(0));
    }
    tensors.push_back(expand(host, fitted, target.sizes));
  } else if (!source.is<Expr>()) {
    context.require_device(fmt("filling a tensor with {}", describe(source)));
  }
  if (as_int(product(target.sizes)) == 0) return;
  coalesce(host, tensors, target.rank());

  // Tiles of the two innermost dimensions are enough to transpose with.
  HostLoop loop(context, source.is<Expr>() ? "fill" : "copy", tensors[0].sizes, 2);
  loop.store(tensors[0],
             source.is<Expr>() ? context.tensor(source, target.dtype) : loop.load(tensors[1]));
  loop.launch();
}

HostTensor copy_of(Context& context, const HostTensor& x, DType dtype, std::vector<Expr> strides) {
  context.require_host("copying a host tensor");
  const HostTensor copy = context.host.allocate(dtype, x.sizes, std::move(strides));
  transfer(context, copy, x);
  return copy;
}

}  // namespace deuteron::frontend
