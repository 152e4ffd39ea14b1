#include "frontend/transfers.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "frontend/host_views.h"

namespace deuteron::frontend {
namespace {

/// Puts the dimensions in the memory order of the first tensor, and merges those that all the
/// tensors allow. One dimension always remains.
void coalesce(const Host& host, std::vector<HostTensor>& tensors) {
  std::vector<int> order(tensors[0].rank());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
    return host.example(tensors[0].strides[a]) > host.example(tensors[0].strides[b]);
  });
  for (HostTensor& x : tensors) x = unsqueeze(permute(x, order), x.rank());
  for (int dim = tensors[0].rank() - 1; dim > 0; --dim) {
    const bool merges = std::all_of(tensors.begin(), tensors.end(), [&](const HostTensor& x) {
      return as_int(x.sizes[dim]) == 1 || as_int(x.sizes[dim - 1]) == 1 ||
             x.strides[dim - 1] == x.strides[dim] * x.sizes[dim];
    });
    if (!merges) continue;
    for (HostTensor& x : tensors) {
      if (as_int(x.sizes[dim]) != 1) x.strides[dim - 1] = x.strides[dim];
      x.sizes[dim - 1] = x.sizes[dim - 1] * x.sizes[dim];
      x.sizes.erase(x.sizes.begin() + dim);
      x.strides.erase(x.strides.begin() + dim);
    }
  }
}

/// Tiles the two innermost dimensions, which is enough to transpose with.
std::vector<ir::Range> ranges_over(Device& device, const HostTensor& x) {
  std::vector<ir::Range> ranges;
  for (int dim = 0; dim < x.rank(); ++dim) {
    ir::Range range{device.kernel.index(0),
                    device.parameter(x.sizes[dim], device.kernel.index_dtype)};
    if (dim >= x.rank() - 2) {
      range.axis = device.kernel.add_axis(
          {.name = fmt("d{}", dim),
           .size_hint = std::max<int64_t>(device.host.example(x.sizes[dim]), 1)});
    }
    ranges.push_back(range);
  }
  return ranges;
}

}  // namespace

void transfer(Context& context, const HostTensor& target, const Value& source) {
  Host& host = context.host;
  context.require_host("a fill or copy of a whole tensor");
  std::vector<HostTensor> tensors{target};
  if (const auto* from = source.as<HostTensor>()) {
    if (same_view(*from, target)) return;
    const bool overlaps = host.storage_of(*from) == host.storage_of(target);
    const HostTensor apart =
        overlaps ? copy_of(context, *from, from->dtype, contiguous_strides(from->sizes)) : *from;
    tensors.push_back(expand(host, apart, target.sizes));
  } else if (!source.is<Expr>()) {
    context.wrong_type("the value", "a number or a tensor", source);
  }
  if (as_int(product(target.sizes)) == 0) return;
  coalesce(host, tensors);
  host.admit_index(product(target.sizes));

  Device device(host, fmt("{}_{}", host.plan.name, source.is<Expr>() ? "fill" : "copy"));
  device.open(ranges_over(device, tensors[0]));
  std::vector<ir::Index> indices;
  Shape axes;
  for (const ir::Range& range : device.loops) {
    indices.push_back({range.position, range.axis != nullptr ? static_cast<int>(axes.size()) : -1});
    if (range.axis != nullptr) axes.push_back(range.axis);
  }
  ir::Builder builder = device.builder();
  ir::Value* value = source.is<Expr>()
                         ? builder.splat(device.scalar(source.get<Expr>(), target.dtype), axes)
                         : builder.load(device.tensor(tensors[1]), indices, axes);
  builder.store(device.tensor(tensors[0]), indices, device.cast(value, target.dtype));
  host.mark_written(target);
  device.launch();
}

HostTensor copy_of(Context& context, const HostTensor& x, DType dtype, std::vector<Expr> strides) {
  context.require_host("copying a host tensor");
  const HostTensor copy = context.host.allocate(dtype, x.sizes, std::move(strides));
  transfer(context, copy, x);
  return copy;
}

}  // namespace deuteron::frontend
