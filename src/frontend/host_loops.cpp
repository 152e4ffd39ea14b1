#include "frontend/host_loops.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "frontend/gradients.h"
#include "frontend/host_views.h"

namespace deuteron::frontend {
namespace {

/// Before the device is made, since that fixes the index dtype.
Host& admit(Host& host, const std::vector<Expr>& sizes) {
  host.admit_index(product(sizes));
  return host;
}

}  // namespace

void coalesce(const Host& host, std::vector<HostTensor>& tensors, int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
    return host.example(tensors[0].strides[a]) > host.example(tensors[0].strides[b]);
  });
  for (HostTensor& x : tensors) {
    std::vector<int> all = order;
    for (int dim = count; dim < x.rank(); ++dim) all.push_back(dim);
    x = unsqueeze(permute(x, all), count);
  }
  for (int dim = count; dim > 0; --dim) {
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

HostLoop::HostLoop(Context& context, const std::string& name, const std::vector<Expr>& sizes,
                   int tiled)
    : device(admit(context.host, sizes), fmt("{}_{}", context.host.plan.name, name)),
      context_(context) {
  device.kernel.fast_math = false;  // That setting is for device code.
  std::vector<ir::Range> ranges;
  for (const Expr& size : sizes) {
    ir::Range range{device.kernel.index(0), device.parameter(size, device.kernel.index_dtype)};
    if (ranges.size() + tiled >= sizes.size()) {
      range.axis =
          device.kernel.add_axis({.name = fmt("d{}", ranges.size()),
                                  .size_hint = std::max<int64_t>(device.host.hint(size), 1)});
    }
    ranges.push_back(range);
  }
  device.open(ranges);
  context.device = &device;
}

Shape HostLoop::shape() const {
  Shape axes;
  for (const ir::Range& range : device.loops) axes.push_back(range.axis);
  return real_axes(axes);
}

std::vector<ir::Index> HostLoop::indices() const {
  std::vector<ir::Index> all;
  int dim = 0;
  for (const ir::Range& range : device.loops) {
    all.push_back({range.position, range.axis != nullptr ? dim++ : -1});
  }
  return all;
}

Tensor HostLoop::load(const HostTensor& x) {
  const auto read = [&](const std::vector<ir::Index>& at, const Shape& axes) {
    return dense(read_through(device, x, device.builder().load(device.tensor(x), at, axes)), axes);
  };
  return x.rank() == 0 ? read({}, {}) : read(indices(), shape());
}

void HostLoop::store(const HostTensor& x, const Tensor& value) {
  ir::Value* tile =
      materialize(device, broadcast_to(device, cast(device, value, x.dtype), shape()));
  tile = written_through(
      device, x, tile, [&] { return device.builder().load(device.tensor(x), indices(), shape()); });
  device.builder().store(device.tensor(x), indices(), tile);
  device.host.mark_written(x);
}

Tensor HostLoop::carry(ir::Value* begin, ir::Value* end, int64_t length, const Tensor& initial,
                       const std::function<Tensor(const Tensor&)>& step) {
  ir::Range range{begin, end};
  range.axis = device.kernel.add_axis({.name = "along", .size_hint = std::max<int64_t>(length, 1)});
  ir::Value* first = materialize(device, initial);
  const ir::Loop loop = device.builder().loop(range, {first});
  std::vector<ir::Op*>* outer = std::exchange(device.ops, &loop.body().ops);
  device.loops.push_back(loop.range());
  loop.next(0) = materialize(device, step(dense(loop.carried(0), initial.shape)));
  device.loops.pop_back();
  device.ops = outer;
  return dense(loop.op->results[0], initial.shape);
}

void HostLoop::launch() {
  context_.device = nullptr;
  device.launch();
}

}  // namespace deuteron::frontend
