// Cuts device tensors into pieces, and puts pieces together.
#pragma once

#include <string_view>

#include "frontend/context.h"

namespace deuteron::frontend {

/// One dimension of a device tensor, whose lanes are picked by their numbers. That needs a constant
/// size: the constructor refuses any other, and says that `what` cannot be done.
class Lanes {
 public:
  Lanes(Context& context, Tensor x, int dim, std::string_view what);

  int64_t size() const { return size_; }

  /// `length` lanes from `begin` on; those outside the dimension are unspecified.
  Tensor part(int64_t begin, int64_t length, int64_t step = 1) const;

  /// One lane, which may count from the end, without the dimension.
  Tensor at(int64_t index) const;

 private:
  Context* context_;
  Tensor x_;
  int dim_;
  int64_t size_ = 0;
};

/// `x` with the dimensions of `index` in the place of `dim`, as in `x[:, index]`.
Tensor select_lanes(Context& context, const Tensor& x, int dim, const Tensor& index);

/// `gather`, where a negative index counts from the end of a slice.
Tensor gather_lanes(Context& context, const Tensor& x, int dim, const Tensor& index);

inline Tensor index_number(Device& device, int64_t number) {
  return splat(device.kernel.index(number), {});
}

/// 0, 1, 2, ... along one dimension of `shape`, with the size 1 in the others.
Tensor lane_numbers(Device& device, const Shape& shape, int dim);

/// The tensors must share their dtype and rank; their other dimensions broadcast.
Tensor concatenate(Context& context, const Tensors& tensors, int dim);

}  // namespace deuteron::frontend
