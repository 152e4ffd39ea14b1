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
      reserved_sms_(options.reserved_sms),
      backward_plan_(std::move(derivative.backward)) {}

Specialization& CompiledDerivative::backward() {
  const std::lock_guard lock(mutex_);
  if (backward_ == nullptr) {
    Specialization::Options options{
        forward_.backend(), {.block_sizes = forward_.block_sizes()}, reserved_sms_};
    backward_ = std::make_unique<Specialization>(std::move(backward_plan_), std::move(options), 0);
    published_.store(backward_.get(), std::memory_order_release);
  }
  return *backward_;
}

Specialization* CompiledDerivative::loaded_backward() const {
  Specialization* backward = published_.load(std::memory_order_acquire);
  return backward != nullptr && backward->is_loaded() ? backward : nullptr;
}

}  // namespace deuteron
