#include "frontend/transfers.h"

#include <utility>

#include "frontend/host_loops.h"
#include "frontend/host_views.h"

namespace deuteron::frontend {
namespace {

/// `source` is a number, or a tensor of the same sizes that `target` does not overlap.
void write(Context& context, const HostTensor& target, const Value& source) {
  if (as_int(product(target.sizes)) == 0) return;
  std::vector<HostTensor> tensors{target};
  if (source.is<HostTensor>()) tensors.push_back(source.get<HostTensor>());
  coalesce(context.host, tensors, target.rank());

  // Tiles of the two innermost dimensions are enough to transpose with.
  HostLoop loop(context, source.is<Expr>() ? "fill" : "copy", tensors[0].sizes, 2);
  loop.store(tensors[0],
             source.is<Expr>() ? context.tensor(source, target.dtype) : loop.load(tensors[1]));
  loop.launch();
}

}  // namespace

void transfer(Context& context, const HostTensor& target, const Value& source) {
  Host& host = context.host;
  context.require_host("a fill or copy of a whole tensor");
  if (source.is<Expr>()) return write(context, target, source);
  if (!source.is<HostTensor>())
    context.require_device(fmt("filling a tensor with {}", describe(source)));
  HostTensor from = source.get<HostTensor>();
  if (same_view(from, target)) return;
  if (host.may_overlap(from, target))
    from = copy_of(context, from, from.dtype, contiguous_strides(from.sizes));
  while (from.rank() > target.rank() && as_int(from.sizes[0]) == 1)
    from = select(host, from, 0, integer(0));
  write(context, target, expand(host, from, target.sizes));
}

HostTensor copy_of(Context& context, const HostTensor& x, DType dtype, std::vector<Expr> strides) {
  context.require_host("copying a host tensor");
  const HostTensor copy = context.host.allocate(dtype, x.sizes, std::move(strides));
  write(context, copy, x);
  return copy;
}

}  // namespace deuteron::frontend
