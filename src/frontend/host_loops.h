// Kernels that the front end writes itself, to run an operation of host code over whole tensors.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "frontend/context.h"

namespace deuteron::frontend {

/// Puts the first `count` dimensions in the memory order of the first tensor, and merges those that
/// all the tensors allow. One always remains. The tensors agree in those sizes.
void coalesce(const Host& host, std::vector<HostTensor>& tensors, int count);

/// A kernel under construction, which is the context's device until it is launched.
class HostLoop {
 public:
  /// The root runs over `sizes`, in tiles over the last `tiled` of them.
  HostLoop(Context& context, const std::string& name, const std::vector<Expr>& sizes, int tiled);
  ~HostLoop() { context_.device = nullptr; }
  HostLoop(const HostLoop&) = delete;
  HostLoop(HostLoop&&) = delete;
  HostLoop& operator=(const HostLoop&) = delete;
  HostLoop& operator=(HostLoop&&) = delete;

  Device device;

  /// The axes of the open loops.
  Shape shape() const;

  /// The open loops index the dimensions of a tensor in order. A 0-d tensor is one element.
  Tensor load(const HostTensor& x);
  void store(const HostTensor& x, const Tensor& value);

  /// Runs `step` in a sequential loop over tiles of [begin, end), of about `length` elements in
  /// all. It takes and gives a value of the shape of `initial`, the last of which is the result.
  Tensor carry(ir::Value* begin, ir::Value* end, int64_t length, const Tensor& initial,
               const std::function<Tensor(const Tensor&)>& step);

  void launch();

 private:
  std::vector<ir::Index> indices() const;

  Context& context_;
};

}  // namespace deuteron::frontend
