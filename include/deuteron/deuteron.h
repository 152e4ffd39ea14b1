// Deuteron's C++ interface: compile a kernel from its source text, and call it. It needs no Python.
//
//   const deuteron::Kernel scale(R"(
//   def scale(x, factor):
//       out = torch.empty_like(x)
//       for t in dl.tile(x.size(0)):
//           out[t] = x[t] * factor
//       return out
//   )");
//   const std::vector<deuteron::Tensor> results =
//   scale({deuteron::Tensor::borrow(dl_tensor), 2.0});
//
// Every failure is a `std::exception` whose text gives the place, the cause and what to do.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "deuteron/tensor.h"

namespace deuteron {
inline namespace v1 {

/// `std::monostate` is Python's None.
using Argument = std::variant<std::monostate, bool, int64_t, double, std::string, Tensor>;

/// The settings and the config of a kernel, which docs/runtime.md describes.
struct KernelOptions {
  bool static_shapes = true;
  bool fast_math = false;
  std::string dot_precision = "tf32";  // Or "tf32x3", or "ieee".
  std::vector<int64_t> block_sizes;    // The cost model picks those that are 0 or missing.
  std::map<std::string, int64_t> hints;
};

/// Copies share their compiled code. Any number of threads may call one.
class Kernel {
 public:
  /// `source` is one `def`, which may use the names `torch`, `F`, `dl`, `deuteron` and `math`.
  /// Errors call it `path`.
  explicit Kernel(std::string source, std::string path = "<kernel>");
  Kernel(std::string source, std::string path, KernelOptions options);

  /// Takes a value for every parameter, and compiles first if they are of a new kind. Gives the
  /// tensors that the kernel returns, in order.
  std::vector<Tensor> operator()(const std::vector<Argument>& arguments,
                                 const CallOptions& options = {}) const;

 private:
  class Compiled;
  std::shared_ptr<Compiled> compiled_;
};

}  // namespace v1
}  // namespace deuteron
