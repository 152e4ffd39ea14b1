// Calls an exported gemm and softmax, and checks them. Built by nvcc, it runs on the GPU.
// docs/cpp.md has the commands.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <stdexcept>

#include "gemm.h"
#include "softmax.h"

namespace {

#ifdef __CUDACC__
constexpr int kDeviceType = 2;  // kDLCUDA.

std::shared_ptr<void> allocate(size_t bytes) {
  void* data = nullptr;
  cudaMallocAsync(&data, bytes, nullptr);
  return {data, [](void* it) { cudaFreeAsync(it, nullptr); }};
}

void copy(void* to, const void* from, size_t bytes) {
  cudaMemcpy(to, from, bytes, cudaMemcpyDefault);
}
#else
constexpr int kDeviceType = 1;  // kDLCPU.

std::shared_ptr<void> allocate(size_t bytes) {
  return {operator new(bytes), [](void* it) { operator delete(it); }};
}

void copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
#endif

constexpr int kRows = 64;
constexpr int kDepth = 32;
constexpr int kColumns = 128;

float element(int row, int column) { return std::sin(static_cast<float>(row * 37 + column)); }

deuteron::Tensor matrix(int rows, int columns) {
  std::vector<float> values(static_cast<size_t>(rows) * columns);
  for (int i = 0; i < rows * columns; ++i) values[i] = element(i / columns, i % columns);
  deuteron::Tensor tensor;
  tensor.owner = allocate(values.size() * sizeof(float));
  tensor.data = tensor.owner.get();
  tensor.device_type = kDeviceType;
  tensor.sizes = {rows, columns};
  copy(tensor.data, values.data(), values.size() * sizeof(float));
  return tensor;
}

bool is_right(const std::vector<float>& found) {
  for (int i = 0; i < kRows; ++i) {
    std::vector<double> weights(kColumns);
    double total = 0;
    for (int j = 0; j < kColumns; ++j) {
      for (int k = 0; k < kDepth; ++k) weights[j] += element(i, k) * element(k, j);
      total += weights[j] = std::exp(weights[j]);
    }
    for (int j = 0; j < kColumns; ++j) {
      if (!(std::fabs(found[i * kColumns + j] * total / weights[j] - 1) < 1e-4)) return false;
    }
  }
  return true;
}

}  // namespace

int main() {
  using namespace deuteron::exported;
  const deuteron::CallOptions options{nullptr, allocate};
  const deuteron::Tensor a = matrix(kRows, kDepth);
  const deuteron::Tensor scores = gemm(a, matrix(kDepth, kColumns), options)[0];
  const deuteron::Tensor weights = softmax(scores, options)[0];

  std::vector<float> found(size_t{kRows} * kColumns);
  copy(found.data(), weights.data, found.size() * sizeof(float));
  std::printf("softmax(a @ b) is %s\n", is_right(found) ? "right" : "wrong");
  try {
    gemm(a, a, options);
  } catch (const std::invalid_argument& error) {
    std::printf("%s\n", error.what());
  }
  return is_right(found) ? 0 : 1;
}
