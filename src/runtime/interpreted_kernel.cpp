#include "runtime/interpreted_kernel.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "cuda/emulator/emulator.h"
#include "interpreter/interpreter.h"
#include "runtime/cuda_memory.h"

namespace deuteron {
namespace {

class InterpretedKernel : public Executable {
 public:
  InterpretedKernel(std::shared_ptr<const ir::Kernel> kernel, bool checks_races)
      : kernel_(std::move(kernel)), checks_races_(checks_races) {}

  std::optional<plan::Warning> launch(const ir::Arguments& arguments, void* /*stream*/) override {
    if (!checks_races_) {
      interpret(*kernel_, arguments);
      return std::nullopt;
    }
    const std::optional<Error> collision = interpret_checking_races(*kernel_, arguments);
    if (!collision) return std::nullopt;
    const std::string label = fmt("error[{}]", collision->code());
    std::string text = collision->what();
    text.replace(text.find(label), label.size(), "warning[CollidingStores]");
    return plan::Warning{"CollidingStores", std::move(text)};
  }

 private:
  std::shared_ptr<const ir::Kernel> kernel_;
  bool checks_races_;
};

/// A stretch of a GPU's memory, and its copy on the host.
struct Mirror {
  char* begin = nullptr;
  char* end = nullptr;
  std::vector<char> bytes;
};

int64_t span_bytes(const cuda::TensorShape& tensor, const ir::Arguments& arguments) {
  int64_t last = 0;
  for (size_t i = 0; i < tensor.sizes.size(); ++i) {
    const int64_t size = tensor.sizes[i].value(arguments);
    if (size <= 0) return 0;
    last += (size - 1) * tensor.strides[i].value(arguments);
  }
  return (last + 1) * ir::size_bytes(tensor.dtype);
}

/// The stretches that the tensors cover, in order. Tensors that overlap share one.
std::vector<Mirror> cover(const std::vector<cuda::TensorShape>& tensors,
                          const ir::Arguments& arguments) {
  std::vector<Mirror> spans;
  for (size_t i = 0; i < tensors.size(); ++i) {
    auto* begin = static_cast<char*>(arguments.tensors[i]);
    const int64_t bytes = span_bytes(tensors[i], arguments);
    if (begin != nullptr && bytes > 0) spans.push_back({begin, begin + bytes});
  }
  std::sort(spans.begin(), spans.end(),
            [](const Mirror& a, const Mirror& b) { return a.begin < b.begin; });
  std::vector<Mirror> merged;
  for (const Mirror& span : spans) {
    if (merged.empty() || merged.back().end <= span.begin) merged.push_back(span);
    merged.back().end = std::max(merged.back().end, span.end);
  }
  return merged;
}

class MirroredKernel : public Executable {
 public:
  MirroredKernel(const ir::Kernel& kernel, std::unique_ptr<Executable> on_host, int gpu)
      : tensors_(cuda::tensor_shapes(kernel)), on_host_(std::move(on_host)), gpu_(gpu) {}

  std::optional<plan::Warning> launch(const ir::Arguments& arguments, void* stream) override {
    std::vector<Mirror> mirrors = cover(tensors_, arguments);
    ir::Arguments moved = arguments;
    for (Mirror& mirror : mirrors) {
      mirror.bytes.resize(mirror.end - mirror.begin);
      copy_from_gpu(mirror.bytes.data(), mirror.begin, mirror.bytes.size(), gpu_, stream);
      for (size_t i = 0; i < tensors_.size(); ++i) {
        const auto* address = static_cast<char*>(arguments.tensors[i]);
        if (address < mirror.begin || address >= mirror.end) continue;
        moved.tensors[i] = &mirror.bytes[address - mirror.begin];
      }
    }
    const std::vector<Mirror> before = mirrors;
    std::optional<plan::Warning> warning = on_host_->launch(moved, nullptr);
    for (size_t i = 0; i < mirrors.size(); ++i) {
      const std::vector<char>& bytes = mirrors[i].bytes;
      if (bytes == before[i].bytes) continue;
      copy_to_gpu(mirrors[i].begin, bytes.data(), bytes.size(), gpu_, stream);
    }
    return warning;
  }

 private:
  std::vector<cuda::TensorShape> tensors_;
  std::unique_ptr<Executable> on_host_;
  int gpu_;
};

void refuse_pointers(const ir::Kernel& kernel) {
  for (const ir::Tensor* tensor : kernel.tensors) {
    if (!tensor->is_address_space) continue;
    throw Error(Code::Device, kernel.loc, "the interpreter cannot follow pointers into a GPU")
        .help("move the tensors to the CPU, or turn off DEUTERON_INTERPRET and ref_mode");
  }
}

}  // namespace

std::unique_ptr<Executable> interpreted_kernel(std::shared_ptr<const ir::Kernel> kernel,
                                               const Backend& backend) {
  const ir::Kernel& code = *kernel;
  auto on_host = std::make_unique<InterpretedKernel>(std::move(kernel), backend.checks_races);
  if (backend.gpu < 0) return on_host;
  refuse_pointers(code);
  return std::make_unique<MirroredKernel>(code, std::move(on_host), backend.gpu);
}

}  // namespace deuteron
