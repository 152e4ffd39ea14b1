#include "runtime/specialization.h"

#include <algorithm>
#include <future>
#include <utility>

#include "ir/printer.h"
#include "passes/optimize.h"
#include "runtime/compiled_derivative.h"
#include "runtime/nested_blocks.h"
#include "runtime/nvrtc.h"
#include "runtime/stopwatch.h"
#include "support/math.h"
#include "triton/raise.h"

namespace deuteron {
namespace {

bool is_registered(const plan::Tunable& tunable) { return tunable.slot >= 0; }

void check_block_sizes(const plan::Plan& plan, const std::vector<int64_t>& block_sizes) {
  if (block_sizes.size() > plan.tunables.size()) {
    const std::string names = join(plan.tunables, ", ", [](const auto& it) { return it.name; });
    throw Error(Code::Config, fmt("the config has {} block sizes, but the kernel takes {}: [{}]",
                                  block_sizes.size(), plan.tunables.size(), names))
        .help("give one for each tile without a block_size, and each register_block_size");
  }
  for (size_t i = 0; i < block_sizes.size(); ++i) {
    const plan::Tunable& tunable = plan.tunables[i];
    if (is_registered(tunable) && block_sizes[i] != 0 && !is_power_of_two(block_sizes[i])) {
      throw Error(Code::Config,
                  fmt("the config gives {} the block size {}", tunable.name, block_sizes[i]))
          .help("a registered block size must be a power of two");
    }
  }
}

/// That of the first launch outside loops and branches, or -1.
int first_kernel(const plan::Plan& plan) {
  for (const plan::Statement& statement : plan.body) {
    if (const auto* launch = std::get_if<plan::Launch>(&statement.action)) return launch->kernel;
  }
  return -1;
}

/// Makes the registered block sizes that one kernel chose binding for the later ones.
void share_block_sizes(const plan::Plan& plan, const std::vector<int64_t>& chosen,
                       std::vector<int64_t>& block_sizes) {
  for (size_t i = 0; i < std::min(chosen.size(), block_sizes.size()); ++i) {
    if (!is_registered(plan.tunables[i]) || chosen[i] == 0) continue;
    if (block_sizes[i] != 0 && block_sizes[i] != chosen[i]) {
      throw Error(Code::Config, fmt("{} has the block size {}, but a loop over it needs {}",
                                    plan.tunables[i].name, block_sizes[i], chosen[i]))
          .help(fmt("set entry {} of the config's block_sizes to {}", i, chosen[i]));
    }
    block_sizes[i] = chosen[i];
  }
}

}  // namespace

Specialization::Specialization(plan::Plan plan, Options options, double frontend_seconds)
    : shared_plan_(std::make_shared<const plan::Plan>(std::move(plan))),
      plan_(*shared_plan_),
      options_(std::move(options)),
      times_{frontend_seconds} {
  check_block_sizes(plan_, options_.config.block_sizes);
}

Specialization::Specialization(const Specialization& other, Options options)
    : shared_plan_(other.shared_plan_),
      plan_(*shared_plan_),
      options_(std::move(options)),
      optimized_(other.optimized_) {}

std::unique_ptr<Specialization> Specialization::under(Launches launches) {
  Options options = options_;
  options.launches = std::move(launches);
  const std::lock_guard lock(mutex_);
  optimize_kernels();
  return std::unique_ptr<Specialization>(new Specialization(*this, std::move(options)));
}

std::vector<ir::Number> Specialization::scalar_inputs(const std::vector<Input>& inputs) const {
  std::vector<ir::Number> slots(plan_.scalar_slots);
  for (const plan::Input& input : plan_.scalar_inputs)
    slots[input.slot] = inputs[input.input].number;
  return slots;
}

std::vector<ir::Number> Specialization::initial_scalars(const std::vector<Input>& inputs) const {
  std::vector<ir::Number> slots = scalar_inputs(inputs);
  for (size_t i = 0; i < plan_.tunables.size(); ++i) {
    const plan::Tunable& tunable = plan_.tunables[i];
    if (!is_registered(tunable)) continue;
    slots[tunable.slot] = block_sizes_[i] != 0 ? block_sizes_[i] : tunable.fallback;
  }
  return slots;
}

bool Specialization::accepts(const std::vector<Input>& inputs) const {
  if (plan_.guards.empty()) return true;
  const std::vector<ir::Number> slots = scalar_inputs(inputs);
  try {
    return std::all_of(plan_.guards.begin(), plan_.guards.end(),
                       [&](const plan::Expr& guard) { return evaluate_int(guard, slots) != 0; });
  } catch (const Error&) {
    return false;  // The call's own plan will raise it, at the right line.
  }
}

void Specialization::optimize_kernels() {
  if (optimized_ != nullptr) return;
  const Stopwatch watch;
  Optimized made;
  for (const ir::Kernel& original : plan_.kernels) {
    ir::Kernel& kernel = made.kernels.emplace_back(original.clone());
    optimize(kernel);
    // The interpreter checks bounds, which only the tensors that were passed have.
    made.repeated_tensors.push_back(backend().kind == Backend::Kind::Interpreter
                                        ? std::vector<int>()
                                        : triton::raise_accesses(kernel));
  }
  optimized_ = std::make_shared<const Optimized>(std::move(made));
  times_.passes_seconds += watch.seconds();
}

/// Lowers those of the config's block sizes that are too large for the tile round them.
std::unique_ptr<GeneratedKernel> Specialization::generate(size_t index, Config& config) const {
  const auto generate_once = [&] {
    return generate_kernel(optimized_->kernels[index], backend(), config, options_.reserved_sms);
  };
  clamp_nested_blocks(plan_, plan_.kernels[index], config.block_sizes);
  std::unique_ptr<GeneratedKernel> kernel = generate_once();

  // The cost model may break that rule too, which matters only where it would show.
  std::vector<int64_t> chosen = kernel->block_sizes();
  chosen.resize(plan_.tunables.size());
  if (!clamp_nested_blocks(plan_, plan_.kernels[index], chosen)) return kernel;
  for (size_t k = 0; k < chosen.size(); ++k) {
    if (chosen[k] != 0) config.block_sizes[k] = chosen[k];
  }
  return generate_once();
}

/// Null if there is no advice for the kernel, or none that will do.
std::unique_ptr<GeneratedKernel> Specialization::generate_as_advised(size_t index,
                                                                     const Config& config) const {
  if (options_.launches.size() != plan_.kernels.size()) return nullptr;
  const Config& advice = options_.launches[index];
  if (advice == Config()) return nullptr;
  Config own{config.block_sizes, options_.config.hints};
  own.hints.insert(advice.hints.begin(), advice.hints.end());
  own.hints.insert(config.hints.begin(), config.hints.end());
  for (const ir::Axis* axis : plan_.kernels[index].axes) {
    const int k = axis->tunable;
    if (k < 0 || k >= std::ssize(advice.block_sizes) || own.block_sizes[k] != 0) continue;
    const int64_t size = advice.block_sizes[k];
    const bool is_seen = axis->observable || is_registered(plan_.tunables[k]);
    if (size >= axis->min_block && (axis->max_block == 0 || size <= axis->max_block) &&
        (!is_seen || is_power_of_two(size)))
      own.block_sizes[k] = size;
  }
  try {
    return generate(index, own);
  } catch (const Error& error) {
    if (error.code() != Code::Config) throw;
    return nullptr;
  }
}

void Specialization::generate_kernels() {
  if (!generated_.empty()) return;
  optimize_kernels();
  const Stopwatch watch;
  Config config = options_.config;
  config.block_sizes.resize(plan_.tunables.size());
  std::vector<std::unique_ptr<GeneratedKernel>> kernels;
  for (size_t i = 0; i < plan_.kernels.size(); ++i) {
    // It saves a microsecond after another launch of the plan, and costs a little by itself.
    if (!options_.config.hints.contains("early_start"))
      config.hints["early_start"] = std::cmp_equal(i, first_kernel(plan_)) ? 0 : 1;
    std::unique_ptr<GeneratedKernel> kernel = generate_as_advised(i, config);
    kernels.push_back(kernel != nullptr ? std::move(kernel) : generate(i, config));
    share_block_sizes(plan_, kernels.back()->block_sizes(), config.block_sizes);
  }
  generated_ = std::move(kernels);
  block_sizes_ = std::move(config.block_sizes);
  times_.passes_seconds += watch.seconds();
}

const std::vector<ir::Kernel>& Specialization::optimized() {
  const std::lock_guard lock(mutex_);
  optimize_kernels();
  return optimized_->kernels;
}

const std::vector<std::unique_ptr<GeneratedKernel>>& Specialization::generated() {
  const std::lock_guard lock(mutex_);
  if (!is_loaded()) generate_kernels();
  return generated_;
}

std::string Specialization::ir() {
  return join(optimized(), "\n", [](const ir::Kernel& kernel) { return ir::print(kernel); });
}

std::string Specialization::source() {
  return join(generated(), "\n", [](const auto& kernel) { return kernel->source(); });
}

std::string Specialization::ptx() {
  expect(backend().emits_cuda(), "only CUDA has PTX");
  const std::string arch = cuda_target(backend()).arch();
  return join(generated(), "\n",
              [&](const auto& kernel) { return compile_cuda(kernel->source(), arch).ptx; });
}

std::vector<int64_t> Specialization::block_sizes() {
  const std::lock_guard lock(mutex_);
  if (!is_loaded()) generate_kernels();
  std::vector<int64_t> sizes = block_sizes_;
  for (const auto& kernel : generated_) {
    const std::vector<int64_t>& chosen = kernel->block_sizes();
    for (size_t i = 0; i < std::min(sizes.size(), chosen.size()); ++i) {
      if (sizes[i] == 0) sizes[i] = chosen[i];
    }
  }
  return sizes;
}

void Specialization::load() {
  const std::lock_guard lock(mutex_);
  if (is_loaded()) return;
  generate_kernels();

  // The native compiler takes most of a first call, so a plan's kernels compile side by side.
  const Stopwatch watch;
  std::vector<std::future<std::unique_ptr<Executable>>> jobs;
  for (const auto& kernel : generated_) {
    const std::launch policy = jobs.empty() ? std::launch::deferred : std::launch::async;
    jobs.push_back(std::async(policy, &GeneratedKernel::load, kernel.get()));
  }
  executables_.clear();
  for (auto& job : jobs) executables_.push_back(job.get());
  times_.native_seconds = watch.seconds();
  loaded_.store(true, std::memory_order_release);
}

void Specialization::load_stand_ins(std::vector<std::unique_ptr<Executable>> executables) {
  const std::lock_guard lock(mutex_);
  generate_kernels();
  executables_ = std::move(executables);
  loaded_.store(true, std::memory_order_release);
}

/// Without those that only repeat the tuner's advice, which say nothing of what the kernel means.
std::vector<int64_t> Specialization::block_sizes_from_user() const {
  std::vector<int64_t> sizes = options_.config.block_sizes;
  for (const Config& advice : options_.launches) {
    for (size_t i = 0; i < std::min(sizes.size(), advice.block_sizes.size()); ++i) {
      if (sizes[i] == advice.block_sizes[i]) sizes[i] = 0;
    }
  }
  return sizes;
}

std::shared_ptr<CompiledDerivative> Specialization::known_derivative(
    const std::vector<Input>& inputs, const std::vector<int>& wanted, bool deterministic) const {
  const std::lock_guard lock(derived_mutex_);
  for (const Derived& derived : derived_) {
    if (derived.wanted != wanted || derived.deterministic != deterministic) continue;
    if (derived.refusal) throw Error(*derived.refusal);
    if (derived.derivative->forward().accepts(inputs)) return derived.derivative;
  }
  return nullptr;
}

std::shared_ptr<CompiledDerivative> Specialization::derivative(const std::vector<Input>& inputs,
                                                               const std::vector<int>& wanted,
                                                               bool deterministic) {
  const std::lock_guard deriving(deriving_mutex_);
  if (auto known = known_derivative(inputs, wanted, deterministic)) return known;
  Derived derived{wanted, deterministic};
  try {
    const Stopwatch watch;
    autodiff::Derivative plans = autodiff::differentiate(
        plan_, {wanted, deterministic, processor_count(backend()), block_sizes_from_user(),
                scalar_inputs(inputs), widest_dot(backend())});
    derived.derivative = std::make_shared<CompiledDerivative>(std::move(plans), options_,
                                                              deterministic, watch.seconds());
  } catch (const Error& error) {
    derived.refusal = error;
  }
  {
    const std::lock_guard lock(derived_mutex_);
    derived_.push_back(std::move(derived));
  }
  return known_derivative(inputs, wanted, deterministic);
}

CompileTimes Specialization::times() {
  const std::lock_guard lock(mutex_);
  return times_;
}

}  // namespace deuteron
