#include "runtime/compiled_derivative.h"

#include <utility>

#include "ir/rewrite.h"

namespace deuteron {
namespace {

bool has_atomics(const plan::Plan& plan) {
  bool found = false;
  for (const ir::Kernel& kernel : plan.kernels) {
    ir::walk(kernel.root, [&](const ir::Op* op) { found |= op->kind == ir::OpKind::Atomic; });
  }
  return found;
}

}  // namespace

CompiledDerivative::CompiledDerivative(autodiff::Derivative derivative,
                                       const Specialization::Options& options, bool deterministic,
                                       double seconds)
    : forward_(std::move(derivative.forward), options, seconds),
      outputs_(std::move(derivative.outputs)),
      is_repeatable_(deterministic || !has_atomics(derivative.backward)),
      backward_plan_(std::move(derivative.backward)) {}

Specialization& CompiledDerivative::backward() {
  const std::lock_guard lock(mutex_);
  if (backward_ == nullptr) {
    const Specialization::Options& given = forward_.options();
    Specialization::Options options{given.backend,
                                    {.block_sizes = forward_.block_sizes()},
                                    given.reserved_sms,
                                    given.backward_launches};
    if (!options.launches.empty()) {
      effort_ = Effort::Full;
    } else if (given.uses_stored_tunings) {
      if (auto stored = find_tuning(backward_plan_, given.backend, to_text(given.reserved_sms))) {
        options.launches = std::move(stored->choice.launches);
        effort_ = stored->effort;
      }
    }
    backward_ = std::make_unique<Specialization>(std::move(backward_plan_), std::move(options), 0);
    published_.store(backward_.get(), std::memory_order_release);
  }
  return *backward_;
}

std::string CompiledDerivative::tuning_key() {
  const Specialization::Options& given = forward_.options();
  return deuteron::tuning_key(backward().plan(), given.backend, to_text(given.reserved_sms));
}

void CompiledDerivative::advise_backward(Launches launches) {
  std::unique_ptr<Specialization> advised = backward().under(std::move(launches));
  const std::lock_guard lock(mutex_);
  retired_.push_back(std::exchange(backward_, std::move(advised)));
  published_.store(backward_.get(), std::memory_order_release);
}

Specialization* CompiledDerivative::loaded_backward() const {
  Specialization* backward = published_.load(std::memory_order_acquire);
  return backward != nullptr && backward->is_loaded() ? backward : nullptr;
}

}  // namespace deuteron
