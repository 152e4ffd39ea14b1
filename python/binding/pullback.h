// What one run of a derivative's forward leaves for its backward.
#pragma once

#include <memory>
#include <vector>

#include "call.h"
#include "python_host.h"
#include "runtime/compiled_derivative.h"
#include "runtime/layout.h"

namespace deuteron::python {

/// It holds none of PyTorch's tensors that the backward reads: whoever calls it keeps those, as
/// autograd does with `save_for_backward`. So it may serve any run that had the same shapes.
class Pullback {
 public:
  struct Tensors {
    nb::list outputs;  // One for each of the derivative's, no two the same.
    nb::list saved;
  };

  /// `host` has run the forward, and ended in `frame`.
  Pullback(std::shared_ptr<CompiledDerivative> derivative, nb::handle kernel, const Call& call,
           const PythonHost& host, Frame& frame, Tensors& tensors);

  /// Takes what `Tensors::saved` held, and a tensor for each of `Tensors::outputs`, in any layout.
  /// Gives a tensor or None for each wanted input.
  nb::object run(const nb::tuple& saved, const nb::tuple& gradients) const;

  /// Whether both would do the same with the same tensors, if their call backs gave the same.
  bool has_same_tape(const Pullback& other) const;

  nb::handle kernel() const { return kernel_; }

 private:
  /// What compiled code assumes of a tensor.
  struct Expected {
    ir::DType dtype = ir::DType::F32;
    Layout layout;
    bool is_aligned = true;
    bool is_summed = false;  // Elements may share a place, which then holds their sum.
  };

  struct Saved {
    size_t place = 0;  // On the tape.
    Expected expected;
  };

  void note_outputs(const Frame& frame, nb::list& outputs);
  void take_saved(nb::list& saved);
  bool fits(nb::handle tensor, const Expected& expected) const;
  nb::object conform(nb::handle tensor, const Expected& expected, const char* what) const;
  void check_repeatable() const;
  void tune(const Call& call, const Tape& tape) const;

  std::shared_ptr<CompiledDerivative> derivative_;
  nb::object kernel_;
  Device device_;
  std::vector<Call::Handle> handles_;  // Only the kernel's function, unless call backs need more.
  Tape tape_;
  std::vector<Saved> saved_;
  std::vector<Expected> gradients_;
};

}  // namespace deuteron::python
