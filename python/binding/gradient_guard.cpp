#include "gradient_guard.h"

#include "errors.h"
#include "pytorch.h"

namespace deuteron::python {
namespace {

Error hidden_tensor(const Loc& loc) {
  return Error(Code::Gradient, loc,
               "this Python code reaches a tensor whose gradient is wanted, but not by its name")
      .help("compute it outside the kernel, or pass the tensor itself to the function");
}

}  // namespace

nb::object autograd_helper(const char* name) { return import_from("deuteron._autograd", name); }

void GradientGuard::refuse(Error reason) {
  if (!refusal_) refusal_ = std::move(reason);
}

nb::object GradientGuard::isolate(nb::list& operands) {
  return autograd_helper("Isolated")(operands);
}

void GradientGuard::check_operands(nb::handle isolated, const Loc& loc) {
  const nb::object changed = isolated.attr("changed")();
  if (nb::len(changed) > 0) {
    refuse(Error(Code::Gradient, loc, "this Python code changes a tensor in place")
               .help("make it give a new tensor, or do it in a loop over tiles"));
  }
  for (const nb::handle tensor : changed) mark(tensor);
  if (nb::cast<bool>(isolated.attr("has_switched_gradients")())) {
    refuse(Error(Code::Gradient, loc, "this Python code switches gradients on or off")
               .help("use a with statement: with torch.no_grad()"));
  }
  if (mode_ == Mode::Explicit && nb::cast<bool>(isolated.attr("hides_tensors")())) {
    refuse(hidden_tensor(loc));
  }
}

void GradientGuard::check_result(nb::handle tensor, const Loc& loc) {
  const PyTorch& torch = PyTorch::get();
  if (torch.is_in_dual_level()) check_no_tangent(tensor);
  if (!torch.requires_grad(tensor) || !torch.is_grad_enabled()) return;
  sources_.push_back(nb::borrow(tensor));
  refuse(hidden_tensor(loc));
}

void GradientGuard::check_writable(const Input& input) const {
  if (sources_.empty()) return;
  if (!nb::cast<bool>(autograd_helper("is_leaf_or_its_view")(object_of(input.object)))) return;
  throw Error(Code::Argument,
              fmt("the kernel writes to {}, a leaf that requires gradients", input.name))
      .help("call it under torch.no_grad(), or pass a clone");
}

void GradientGuard::mark(nb::handle tensor) const {
  if (!refusal_ || sources_.empty()) return;
  autograd_helper("refuse_backward")(tensor, to_tuple(sources_), to_exception(*refusal_));
}

void GradientGuard::mark_once(nb::handle allocation) const {
  if (!refusal_) return;
  const PyTorch* torch = PyTorch::owner_of(allocation);
  if (torch != nullptr && !torch->requires_grad(allocation)) mark(allocation);
}

void check_no_tangent(nb::handle tensor) {
  if (!nb::cast<bool>(autograd_helper("has_tangent")(tensor))) return;
  throw Error(Code::Unsupported,
              "a tensor carries a tangent, but kernels have no forward-mode derivative")
      .help("wrap the call in a torch.autograd.Function that has a jvp, or detach the tensor");
}

}  // namespace deuteron::python
