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

HostTensor view_or_copy(Context& context, const HostTensor& x, const HostTensor& viewed,
                        const Expr& is_possible) {
  Host& host = context.host;
  if (as_int(is_possible) == 1) return viewed;
  const auto copied = [&] {
    HostTensor copy = copy_of(context, x, x.dtype, contiguous_strides(x.sizes));
    copy.sizes = viewed.sizes;
    copy.strides = contiguous_strides(viewed.sizes);
    return copy;
  };
  if (is_constant(is_possible)) return copied();
  // Kernels know more about a copy than about a variable, so it serves unless a write could tell.
  if (!host.options.assumptions.shares_where_possible) {
    HostTensor copy = copied();
    host.note_doubtful_copy(copy, x);
    return copy;
  }
  plan::If branch{is_possible};
  plan::Block* outer = std::exchange(host.block, &branch.else_body);
  const HostTensor copy = copied();
  const Sizes of_copy = layout_of(copy);
  std::vector<std::optional<Expr>> layout;
  for (const Expr& number : layout_of(viewed)) {
    layout.push_back(number == of_copy[layout.size()] ? std::optional(number) : std::nullopt);
  }
  HostTensor variable = host.tensor_variable(viewed, layout);
  variable.tracking = x.tracking;
  host.assign(variable, copy);
  host.block = &branch.then_body;
  host.assign(variable, viewed);
  host.block = outer;
  host.emit(std::move(branch));
  return variable;
}

}  // namespace deuteron::frontend
