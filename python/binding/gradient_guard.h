// Making sure that no gradient is lost in silence.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "objects.h"
#include "runtime/signature.h"

namespace deuteron::python {

/// A function of `deuteron._autograd`.
nb::object autograd_helper(const char* name);

/// Once a call turns out to have no derivative, whatever it computes from tensors that require
/// gradients gets a `grad_fn` that raises.
class GradientGuard {
 public:
  enum class Mode {
    Plain,     // No derivative is being recorded.
    Autograd,  // One is, for autograd.
    Explicit,  // One is, for `vjp`.
  };

  explicit GradientGuard(Mode mode = Mode::Plain, std::vector<nb::object> sources = {})
      : mode_(mode), sources_(std::move(sources)) {}

  /// The tensors whose gradients autograd may ask for.
  const std::vector<nb::object>& sources() const { return sources_; }

  /// The first reason stays.
  void refuse(Error reason);
  const std::optional<Error>& refusal() const { return refusal_; }

  /// Whether call backs must run on `isolate`d operands, since the derivative accounts for them.
  bool is_recording() const { return mode_ != Mode::Plain && !refusal_; }
  /// Takes the operands out of autograd's graph, and gives what `check_operands` needs.
  static nb::object isolate(nb::list& operands);
  /// Refuses if the call back did something to its operands that the derivative knows nothing of.
  void check_operands(nb::handle isolated, const Loc& loc);
  /// Refuses if a call back's result depends on a tensor that the plan does not know.
  void check_result(nb::handle tensor, const Loc& loc);

  void check_writable(const Input& input) const;

  /// These do nothing without a refusal.
  void mark(nb::handle tensor) const;
  /// The same allocation may be returned twice, or through several views.
  void mark_once(nb::handle allocation) const;

 private:
  Mode mode_;
  std::vector<nb::object> sources_;
  std::optional<Error> refusal_;
};

/// Throws if a tensor carries a forward-mode tangent.
void check_no_tangent(nb::handle tensor);

}  // namespace deuteron::python
