// Subscripts of tensors: loads and stores on the device, and views on the host.
#pragma once

#include <string>

#include "frontend/context.h"

namespace deuteron::frontend {

/// `tensor` is a host tensor or a stack of tensors. `mask` may be None.
Tensor load(Context& context, const Value& tensor, const Value& subscript, const Value& mask = {});
void store(Context& context, const Value& tensor, const Value& subscript, const Value& value,
           const Value& mask = {});

/// `update` and `order` are those of `ir::Access`; `values` are (value) or (expected, value).
Tensor atomic(Context& context, const Value& tensor, const Value& subscript, const Values& values,
              const std::string& update, const std::string& order);

/// One item for each of `rank` dimensions, with the Nones between them.
Values expand_subscript(Context& context, const Value& subscript, int rank);
bool is_full_slice(const Value& value);

/// `item` as a device tensor of integers.
Tensor index_tensor(Context& context, const Value& item);

Tensor subscript(Context& context, const Tensor& x, const Value& subscript);

/// Basic indexing in host code, as PyTorch's.
HostTensor subscript_view(Context& context, HostTensor x, const Value& subscript);

/// The axis of `range(begin, end, step)`, whose length must be made of constants, sizes and block
/// sizes.
ir::Axis* range_axis(Context& context, const Value& begin, const Value& end, int64_t step);

/// The axis and the first index of a slice of a dimension of `size` elements.
struct SliceLanes {
  ir::Value* begin = nullptr;
  ir::Axis* axis = nullptr;
  int64_t step = 1;
};
SliceLanes slice_lanes(Context& context, Slice slice, const Expr& size);

/// The first index of a tile, with its offset.
ir::Value* first_index(Device& device, const Tile& tile);

/// The index of each lane of a tile, with its offset.
Tensor tile_indices(Device& device, const Tile& tile);

}  // namespace deuteron::frontend
