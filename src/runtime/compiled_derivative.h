// The two plans of a derivative, compiled as far as anyone has needed.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "autodiff/differentiate.h"
#include "runtime/specialization.h"
#include "runtime/stored_tunings.h"

namespace deuteron {

/// Thread-safe.
class CompiledDerivative {
 public:
  /// `options` are those of the plan that was differentiated.
  CompiledDerivative(autodiff::Derivative derivative, const Specialization::Options& options,
                     bool deterministic, double seconds);

  Specialization& forward() { return forward_; }
  const std::vector<autodiff::Derivative::Output>& outputs() const { return outputs_; }

  /// The first call generates the forward's code, whose block sizes are binding for the backward.
  Specialization& backward();
  /// Null until `backward()` is loaded. It never waits.
  Specialization* loaded_backward() const;

  /// True for one caller alone, who may then tune the backward.
  bool claim_tuning() { return !is_claimed_.exchange(true); }
  bool is_tuning_claimed() const { return is_claimed_.load(); }
  /// Where the backward's tuning is stored, and with what effort it has been found.
  std::string tuning_key();
  Effort tuning_effort() const { return effort_; }
  /// From now on, `backward()` follows this advice.
  void advise_backward(Launches launches);

  /// Whether the backward gives the same bits on every run.
  bool is_repeatable() const { return is_repeatable_; }

 private:
  Specialization forward_;
  const std::vector<autodiff::Derivative::Output> outputs_;
  const bool is_repeatable_;

  std::mutex mutex_;
  plan::Plan backward_plan_;  // Until `backward_` takes it.
  std::unique_ptr<Specialization> backward_;
  std::vector<std::unique_ptr<Specialization>> retired_;  // Other threads may be running them.
  std::atomic<bool> is_claimed_ = false;
  std::atomic<Effort> effort_ = Effort::None;
  std::atomic<Specialization*> published_ = nullptr;
};

}  // namespace deuteron
