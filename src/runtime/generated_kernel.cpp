#include "runtime/generated_kernel.h"

#include <utility>

#include "cpu/loaded_kernel.h"
#include "cuda/emulator/emulator.h"
#include "interpreter/interpreter.h"
#include "ir/printer.h"
#include "runtime/cuda_kernel.h"
#include "runtime/interpreted_kernel.h"
#include "runtime/nvrtc.h"

namespace deuteron {
namespace {

/// Any kernel that runs on the host, and so has no stream.
template <typename Loaded>
class HostExecutable : public Executable {
 public:
  template <typename... Args>
  explicit HostExecutable(const Args&... args) : loaded_{args...} {}

  std::optional<plan::Warning> launch(const ir::Arguments& arguments, void* /*stream*/) override {
    loaded_.launch(arguments);
    return std::nullopt;
  }

 private:
  Loaded loaded_;
};

class GpuExecutable : public Executable {
 public:
  GpuExecutable(const cuda::Program& program, int gpu) : loaded_(program, gpu) {}

  std::optional<plan::Warning> launch(const ir::Arguments& arguments, void* stream) override {
    loaded_.launch(arguments, stream);
    return std::nullopt;
  }

 private:
  CudaKernel loaded_;
};

class ForInterpreter : public GeneratedKernel {
 public:
  ForInterpreter(const ir::Kernel& kernel, const Backend& backend, const Config& config)
      : backend_(backend),
        bound_(std::make_shared<ir::Kernel>(kernel.clone())),
        block_sizes_(bind_for_interpreter(*bound_, config)) {}

  const std::vector<int64_t>& block_sizes() const override { return block_sizes_; }
  std::string source() const override { return ir::print(*bound_); }
  std::unique_ptr<Executable> load() const override { return interpreted_kernel(bound_, backend_); }
  NativeProgram program() const override { internal_error("the interpreter has no native code"); }

 private:
  Backend backend_;
  std::shared_ptr<ir::Kernel> bound_;
  std::vector<int64_t> block_sizes_;
};

class ForCpu : public GeneratedKernel {
 public:
  ForCpu(const ir::Kernel& kernel, const Config& config)
      : program_(cpu::generate(kernel, cpu::Target::host(), config)) {}

  const std::vector<int64_t>& block_sizes() const override { return program_.block_sizes; }
  std::string source() const override { return program_.full_source(); }
  std::unique_ptr<Executable> load() const override {
    return std::make_unique<HostExecutable<cpu::LoadedKernel>>(program_);
  }
  NativeProgram program() const override { return program_; }

 private:
  cpu::Program program_;
};

class ForCuda : public GeneratedKernel {
 public:
  ForCuda(const ir::Kernel& kernel, const Backend& backend, const Config& config, int reserved_sms)
      : backend_(backend),
        target_(cuda_target(backend, reserved_sms)),
        shapes_(cuda::tensor_shapes(kernel)),
        program_(cuda::generate(kernel, target_, config)) {}

  const std::vector<int64_t>& block_sizes() const override { return program_.block_sizes; }
  std::string source() const override { return program_.device_source(); }
  std::unique_ptr<Executable> load() const override {
    if (backend_.kind == Backend::Kind::Emulator) {
      return std::make_unique<HostExecutable<cuda::EmulatedKernel>>(program_, shapes_);
    }
    if (backend_.gpu >= 0) return std::make_unique<GpuExecutable>(program_, backend_.gpu);
    compile_cuda(source(), target_.arch());
    return nullptr;
  }
  NativeProgram program() const override { return program_; }

 private:
  Backend backend_;
  cuda::Target target_;
  std::vector<cuda::TensorShape> shapes_;
  cuda::Program program_;
};

}  // namespace

std::string identity_of(const NativeProgram& program) {
  const auto* it = std::get_if<cuda::Program>(&program);
  if (it == nullptr) return std::get<cpu::Program>(program).source;
  const auto stride_of = [](const cuda::GridRange& range) { return to_text(range.stride); };
  return fmt("{} {} {} {}\n{}", it->threads, it->smem_bytes, it->max_clusters,
             join(it->grid, " ", stride_of), it->source);
}

std::unique_ptr<GeneratedKernel> generate_kernel(const ir::Kernel& kernel, const Backend& backend,
                                                 const Config& config, int reserved_sms) {
  if (backend.emits_cuda()) return std::make_unique<ForCuda>(kernel, backend, config, reserved_sms);
  if (backend.kind == Backend::Kind::Cpu) return std::make_unique<ForCpu>(kernel, config);
  return std::make_unique<ForInterpreter>(kernel, backend, config);
}

}  // namespace deuteron
