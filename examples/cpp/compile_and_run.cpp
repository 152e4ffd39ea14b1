// Compiles a kernel from its source text, and calls it. docs/cpp.md says how to build this.
#include <deuteron/deuteron.h>

#include <cstdio>
#include <exception>

int main() {
  const deuteron::Kernel row_sums(R"(
def row_sums(x, scale):
    assert x.dim() == 2, f"x must be a matrix, not of shape {x.shape}"
    out = x.new_empty([x.size(0)])
    for rows in dl.tile(x.size(0)):
        out[rows] = x[rows, :].sum(1) * scale
    return out
)");
  std::vector<float> values{1, 2, 3, 4, 5, 6};
  deuteron::Tensor x;  // Of float32, on the CPU. `Tensor::borrow` makes one of a DLTensor.
  x.data = values.data();
  x.sizes = {2, 3};
  const deuteron::Tensor out = row_sums({x, 10.0})[0];
  const auto* sums = static_cast<const float*>(out.data);
  std::printf("%g %g\n", sums[0], sums[1]);

  x.sizes = {6};
  try {
    row_sums({x, 10.0});
  } catch (const std::exception& error) {
    std::printf("%s\n", error.what());
  }
}
