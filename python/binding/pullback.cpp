#include "pullback.h"

#include <algorithm>
#include <utility>

#include "host_code.h"
#include "python_tuner.h"
#include "tensor_reader.h"

namespace deuteron::python {
namespace {

bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
}

bool contains(const nb::list& objects, nb::handle object) {
  for (const nb::handle item : objects) {
    if (item.is(object)) return true;
  }
  return false;
}

const plan::Input* input_in(const plan::Plan& plan, plan::TensorSlot slot) {
  const auto found = std::find_if(plan.tensor_inputs.begin(), plan.tensor_inputs.end(),
                                  [&](const plan::Input& input) { return input.slot == slot; });
  return found == plan.tensor_inputs.end() ? nullptr : &*found;
}

}  // namespace

Pullback::Pullback(std::shared_ptr<CompiledDerivative> derivative, nb::handle kernel,
                   const Call& call, const PythonHost& host, Frame& frame, Tensors& tensors)
    : derivative_(std::move(derivative)),
      kernel_(nb::borrow(kernel)),
      device_(call.device()),
      handles_(host.has_called_back() ? call.handles() : std::vector{call.handle(0)}),
      tape_(std::move(frame.tape)) {
  note_outputs(frame, tensors.outputs);
  take_saved(tensors.saved);
}

void Pullback::note_outputs(const Frame& frame, nb::list& outputs) {
  PyTorch& torch = PyTorch::get();
  gradients_.reserve(derivative_->outputs().size());
  for (const autodiff::Derivative::Output& output : derivative_->outputs()) {
    const HostTensor& slot = frame.tensors[output.slot];
    const bool is_written = input_in(derivative_->forward().plan(), output.slot) != nullptr;
    nb::object tensor = nb::borrow(object_of(slot.base.get()));
    if (!tensor) {  // The path that was taken never made it.
      tensor = torch.empty(device_, output.gradient_dtype, {0}, {1});
    } else if (!torch.is_tensor(tensor)) {
      throw Error(Code::Gradient, "the kernel writes what has a gradient to a foreign array")
          .help("pass a PyTorch tensor");
    } else if (contains(outputs, tensor) || (slot.is_input && !is_written)) {
      tensor = tensor.attr("detach")();  // Its gradient takes another way.
    }
    Layout layout = torch.layout_of(tensor);
    if (is_written) layout = Layout::contiguous(layout.sizes);
    const bool is_summed = layout.may_overlap_itself();
    gradients_.push_back({output.gradient_dtype, std::move(layout), true, is_summed});
    outputs.append(tensor);
  }
}

void Pullback::take_saved(nb::list& saved) {
  const PyTorch& torch = PyTorch::get();
  saved_.reserve(tape_.tensors.size());
  for (size_t place = 0; place < tape_.tensors.size(); ++place) {
    HostTensor& entry = tape_.tensors[place];
    const nb::object object = nb::borrow(object_of(entry.base.get()));
    if (!object) continue;
    if (!torch.is_tensor(object)) {
      if (entry.is_input) entry = own(object);
      continue;
    }
    saved_.push_back({place, {entry.dtype, torch.layout_of(object), is_aligned(entry.data)}});
    saved.append(object);
    entry = {};
  }
}

bool Pullback::fits(nb::handle tensor, const Expected& expected) const {
  try {
    const TensorReader reader(tensor, &PyTorch::get(), "a tensor");
    const TensorRef& found = reader.tensor();
    return found.dtype == expected.dtype && found.device == device_ &&
           expected.layout.matches(found.sizes, found.strides) &&
           (found.data != nullptr || expected.layout.is_empty()) &&
           (is_aligned(found.data) || !expected.is_aligned);
  } catch (const Error&) {
    return false;  // It is sparse, or lazily negated, or the like.
  }
}

nb::object Pullback::conform(nb::handle tensor, const Expected& expected, const char* what) const {
  PyTorch& torch = PyTorch::get();
  if (!torch.is_tensor(tensor)) throw nb::type_error("a pullback takes tensors");
  if (!expected.is_summed && fits(tensor, expected)) return nb::borrow(tensor);
  const Layout& layout = expected.layout;
  nb::object copy = torch.empty(device_, expected.dtype, layout.sizes, layout.strides);
  autograd_helper(expected.is_summed ? "fill_with_sums" : "fill")(copy, tensor, what);
  return copy;
}

void Pullback::check_repeatable() const {
  if (derivative_->is_repeatable() || !PyTorch::get().is_deterministic()) return;
  autograd_helper("report_unrepeatable")(kernel_);
}

/// If the kernel's settings ask for it.
void Pullback::tune(const Call& call, const Tape& tape) const {
  std::shared_ptr<Specialization> untuned;
  {
    const nb::gil_scoped_release release;
    untuned = derivative_->backward().under({});
  }
  const nb::object tuner =
      !untuned->backend().can_be_timed()
          ? nb::none()
          : kernel_.attr("_tuner_for_backward")(static_cast<int>(derivative_->tuning_effort()));
  if (!tuner.is_none() && !may_tune_now(device_)) return;
  if (!derivative_->claim_tuning() || tuner.is_none()) return;

  tuner::Trial trial = make_trial(untuned, std::make_shared<TrialState>(call, Caller{kernel_}));
  trial.tape = tape;
  for (const auto& [place, expected] : saved_) {
    trial.taped.push_back(
        {tape.tensors[place].data, expected.layout.span() * ir::size_bytes(expected.dtype)});
  }
  const TuningJob job{tuner,
                      device_,
                      untuned->backend(),
                      {Choice()},
                      [&](const Choice& /*choice*/) { return trial; },
                      [](const Choice& choice) { return config_of(nb::dict(), choice); }};
  const tuner::Report report = run_tuner(job);
  store(derivative_->tuning_key(), untuned->plan().name, job, report);
  if (report.best) derivative_->advise_backward(report.best->launches);
}

nb::object Pullback::run(const nb::tuple& saved, const nb::tuple& gradients) const {
  expect(saved.size() == saved_.size() && gradients.size() == gradients_.size(),
         "a pullback got the wrong number of tensors");
  check_repeatable();
  Tape tape = tape_;
  for (size_t i = 0; i < saved_.size(); ++i) {
    tape.tensors[saved_[i].place] = own(conform(saved[i], saved_[i].expected, "a saved tensor"));
  }
  Call call(handles_, device_);
  const bool may_have_tangents = PyTorch::get().is_in_dual_level();
  for (size_t i = 0; i < gradients_.size(); ++i) {
    if (may_have_tangents) check_no_tangent(gradients[i]);
    call.read(conform(gradients[i], gradients_[i], "a gradient"), {"a gradient"}, nullptr);
  }
  if (!derivative_->is_tuning_claimed()) tune(call, tape);
  Specialization* backward = derivative_->loaded_backward();
  if (backward == nullptr) {
    const nb::gil_scoped_release release;
    backward = &derivative_->backward();
  }
  GradientGuard guard;
  const Caller caller{kernel_};
  PythonHost host(call, caller, guard, std::move(tape));
  host.run(*backward);
  return host.result();
}

bool Pullback::has_same_tape(const Pullback& other) const {
  return derivative_ == other.derivative_ && tape_.scalars == other.tape_.scalars &&
         tape_.tensors.size() == other.tape_.tensors.size();
}

}  // namespace deuteron::python
