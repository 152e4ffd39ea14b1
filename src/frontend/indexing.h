// Subscripts of tensors: loads and stores on the device, and views on the host.
#pragma once

#include "frontend/context.h"

namespace deuteron::frontend {

/// `mask` may be None.
Tensor load(Context& context, const HostTensor& tensor, const Value& subscript,
            const Value& mask = {});
void store(Context& context, const HostTensor& tensor, const Value& subscript, const Value& value,
           const Value& mask = {});

/// Takes only None and `:`.
Tensor subscript(Context& context, const Tensor& x, const Value& subscript);

/// Basic indexing in host code, as PyTorch's.
HostTensor subscript_view(Context& context, HostTensor x, const Value& subscript);

/// The axis of `range(begin, end, step)`, whose length must be a constant or a block size.
ir::Axis* range_axis(Context& context, const Value& begin, const Value& end, int64_t step);

/// The first index of a tile, with its offset.
ir::Value* first_index(Device& device, const Tile& tile);

}  // namespace deuteron::frontend
