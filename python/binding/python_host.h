// Running a launch plan for a caller in Python.
#pragma once

#include "call.h"
#include "environment.h"
#include "gradient_guard.h"
#include "runtime/plan_executor.h"
#include "runtime/specialization.h"

namespace deuteron::python {

/// The kernel that a plan is run for.
struct Caller {
  nb::handle kernel;  // The `deuteron.Kernel`, which is told of warnings.
  bool prefers_numpy = false;
};

/// Allocates through PyTorch, and launches on its current stream. NumPy allocates instead if it is
/// preferred, or PyTorch is not installed. Each runs one plan, once.
class PythonHost : public Host {
 public:
  PythonHost(const Call& call, const Caller& caller, GradientGuard& guard, Tape tape = {});
  PythonHost(const PythonHost&) = delete;
  PythonHost& operator=(const PythonHost&) = delete;
  ~PythonHost() override;

  /// Loads the specialization if need be, runs it, and gives the state that it ends in.
  Frame& run(Specialization& specialization);

  /// What the kernel returns. `bases`, if given, receives a pair for each tensor among it: the
  /// tensor, and the input or the allocation that it is or views.
  nb::object result(nb::list* bases = nullptr);

  /// The inputs of PyTorch's that the plan writes.
  const std::vector<nb::object>& written() const { return written_; }
  bool has_called_back() const { return has_called_back_; }
  bool uses_numpy() const;
  Frame& frame() { return frame_; }

  HostTensor allocate(ir::DType dtype, const ir::Ints& sizes, const ir::Ints& strides) override;
  void launch(Executable& executable, const ir::Arguments& arguments) override;
  void check_interrupt() override;
  void read_element(const void* from, void* to, size_t bytes) override;
  void call_back(const plan::Callback& callback, const Loc& loc, Frame& frame) override;

 private:
  nb::object build_tensor(const HostTensor& tensor, bool is_returned) const;
  nb::object build(const plan::Result& result, bool is_returned) const;

  const Call& call_;
  const Caller& caller_;
  GradientGuard& guard_;
  Device device_;
  Frame frame_;
  const plan::Result* result_ = nullptr;
  std::vector<nb::object> written_;
  Watches watches_;
  nb::list* bases_ = nullptr;
  bool is_rehearsing_;
  bool has_called_back_ = false;
};

/// While this is on, the plans that this thread runs launch nothing, so that only the shapes of
/// their results mean anything. One whose host code depends on data throws.
void set_rehearsing(bool is_on);
bool is_rehearsing();

/// PyTorch's, if the device is a GPU.
void* current_stream(Device device);

/// Runs a plan, and gives what the kernel returns.
nb::object run_plan(Specialization& specialization, const Call& call, const Caller& caller,
                    GradientGuard guard = GradientGuard());

/// The inputs of PyTorch's that `plan` writes.
std::vector<nb::object> written_tensors(const plan::Plan& plan, const Call& call);

nb::object to_python(const plan::Expr& expr, const std::vector<ir::Number>& slots);

/// Hands `warning` to the `deuteron.Kernel`, which may ignore it.
void warn(nb::handle kernel, const plan::Warning& warning);

}  // namespace deuteron::python
