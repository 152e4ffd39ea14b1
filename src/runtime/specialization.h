// A launch plan for one back end, compiled as far as anyone has needed.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "ir/plan.h"
#include "runtime/generated_kernel.h"
#include "runtime/signature.h"

namespace deuteron {

class CompiledDerivative;

struct CompileTimes {
  double passes_seconds = 0;  // Ours, from parsing to emission.
  double native_seconds = 0;  // NVRTC or the C++ compiler, the disk cache, and loading.
};

/// Thread-safe: each stage (optimise, generate, load) runs once, and other threads wait for it. A
/// stage that throws is tried again the next time.
class Specialization {
 public:
  struct Options {
    Backend backend;
    Config config;
    int reserved_sms = 0;
    Launches launches;
    Launches backward_launches;
    bool uses_stored_tunings = false;  // For a backward that has no such advice.
  };

  Specialization(plan::Plan plan, Options options, double frontend_seconds);

  /// A new one for the same plan, which shares the work that does not depend on `launches`.
  std::unique_ptr<Specialization> under(Launches launches);

  const plan::Plan& plan() const { return plan_; }
  const Options& options() const { return options_; }
  const Backend& backend() const { return options_.backend; }

  /// Whether the plan's guards hold for a call that has its key.
  bool accepts(const std::vector<Input>& inputs) const;

  /// Texts with a piece for each of the plan's kernels. `ptx` needs a back end that emits CUDA.
  std::string ir();
  std::string source();
  std::string ptx();

  /// The block sizes that were given or chosen, as `Config::block_sizes`, with 0 for those that no
  /// kernel has. It generates the code, and so throws if the config is not legal.
  std::vector<int64_t> block_sizes();

  /// Each of the plan's kernels, before and after its schedule.
  const std::vector<ir::Kernel>& optimized();
  const std::vector<std::unique_ptr<GeneratedKernel>>& generated();

  void load();
  /// Instead of `load`, for code that is to run elsewhere.
  void load_stand_ins(std::vector<std::unique_ptr<Executable>> executables);
  bool is_loaded() const { return loaded_.load(std::memory_order_acquire); }
  CompileTimes times();

  /// With respect to `wanted`, for a call with these `inputs`; see `autodiff::Request`. What it
  /// throws, it throws each time.
  std::shared_ptr<CompiledDerivative> derivative(const std::vector<Input>& inputs,
                                                 const std::vector<int>& wanted,
                                                 bool deterministic);
  /// The same, but null rather than wait for it to be made.
  std::shared_ptr<CompiledDerivative> known_derivative(const std::vector<Input>& inputs,
                                                       const std::vector<int>& wanted,
                                                       bool deterministic) const;

  /// These need `is_loaded()`, and `executable` a back end that can run here.
  Executable& executable(int kernel) const { return *executables_[kernel]; }
  /// The kernel takes these of its launch's tensors once more, after all the others.
  const std::vector<int>& repeated_tensors(int kernel) const {
    return optimized_->repeated_tensors[kernel];
  }
  /// The plan's scalar slots, as they stand before its first statement.
  std::vector<ir::Number> initial_scalars(const std::vector<Input>& inputs) const;

 private:
  struct Derived {
    std::vector<int> wanted;
    bool deterministic = false;
    std::shared_ptr<CompiledDerivative> derivative;
    std::optional<Error> refusal;
  };

  struct Optimized {
    std::vector<ir::Kernel> kernels;
    std::vector<std::vector<int>> repeated_tensors;
  };

  Specialization(const Specialization& other, Options options);

  void optimize_kernels();
  std::unique_ptr<GeneratedKernel> generate(size_t index, Config& config) const;
  std::unique_ptr<GeneratedKernel> generate_as_advised(size_t index, const Config& config) const;
  std::vector<int64_t> block_sizes_from_user() const;
  void generate_kernels();
  std::vector<ir::Number> scalar_inputs(const std::vector<Input>& inputs) const;

  const std::shared_ptr<const plan::Plan> shared_plan_;
  const plan::Plan& plan_;
  const Options options_;

  std::mutex mutex_;
  std::shared_ptr<const Optimized> optimized_;
  std::vector<std::unique_ptr<GeneratedKernel>> generated_;
  std::vector<int64_t> block_sizes_;  // The config's, and the registered ones once generated.
  std::vector<std::unique_ptr<Executable>> executables_;
  std::atomic<bool> loaded_ = false;
  CompileTimes times_;

  std::mutex deriving_mutex_;
  mutable std::mutex derived_mutex_;  // Held only for a moment.
  std::vector<Derived> derived_;
};

}  // namespace deuteron
