#include "autograd.h"

#include <algorithm>
#include <utility>

#include "pullback.h"

namespace deuteron::python {
namespace {

bool shares_written_memory(const plan::Plan& plan, const Signature& signature, int input) {
  const std::vector<int> storages = signature.storages();
  return std::any_of(plan.tensor_inputs.begin(), plan.tensor_inputs.end(), [&](const auto& it) {
    return it.written && storages[it.input] == storages[input];
  });
}

bool is_pointer(const plan::Plan& plan, int input) {
  return std::ranges::any_of(plan.tensor_inputs,
                             [&](const auto& it) { return it.input == input && it.is_pointer; });
}

void check_differentiable(const PythonHost& host) {
  if (!host.uses_numpy()) return;
  throw Error(Code::Gradient, "the kernel allocates with NumPy, whose arrays have no gradients")
      .help("allocate with PyTorch");
}

/// Never destroyed, since they would outlive the interpreter.
nb::handle kept_helper(nb::handle& kept, const char* name) {
  if (!kept) kept = autograd_helper(name).release();
  return kept;
}

void add_node(Pullback pullback, const Pullback::Tensors& tensors,
              const std::vector<nb::object>& sources, const std::vector<nb::object>& written) {
  static nb::handle apply;
  const nb::object record =
      nb::make_tuple(nb::cast(std::move(pullback)), nb::tuple(tensors.outputs), tensors.saved);
  if (!written.empty()) {
    autograd_helper("add_writing_node")(record, to_tuple(sources), to_tuple(written));
    return;
  }
  if (tensors.outputs.size() == 0) return;
  std::vector<PyObject*> arguments;
  arguments.reserve(sources.size() + 1);
  for (const nb::object& source : sources) arguments.push_back(source.ptr());
  arguments.push_back(record.ptr());
  checked(PyObject_Vectorcall(kept_helper(apply, "add_node").ptr(), arguments.data(),
                              arguments.size(), nullptr));
}

}  // namespace

std::vector<int> inputs_requiring_grad(const Call& call) {
  const PyTorch* torch = PyTorch::if_imported();
  if (torch == nullptr) return {};
  const bool may_have_tangents = torch->is_in_dual_level();
  const std::vector<Input>& inputs = call.signature().inputs();
  std::vector<int> wanted;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!is_torch_tensor(inputs[i])) continue;
    if (may_have_tangents) check_no_tangent(object_of(inputs[i].object));
    if (torch->requires_grad(object_of(inputs[i].object))) wanted.push_back(static_cast<int>(i));
  }
  if (!wanted.empty() && !torch->is_grad_enabled()) wanted.clear();
  return wanted;
}

std::vector<int> inputs_among(const Call& call, const nb::list& tensors) {
  const std::vector<Input>& inputs = call.signature().inputs();
  std::vector<int> numbers;
  for (const nb::handle tensor : tensors) {
    const auto found = std::find_if(inputs.begin(), inputs.end(),
                                    [&](const Input& it) { return it.object == tensor.ptr(); });
    if (found != inputs.end()) numbers.push_back(static_cast<int>(found - inputs.begin()));
  }
  return numbers;
}

std::vector<nb::object> objects_of(const Call& call, const std::vector<int>& inputs) {
  std::vector<nb::object> objects;
  objects.reserve(inputs.size());
  for (const int input : inputs) {
    objects.push_back(nb::borrow(object_of(call.signature().inputs()[input].object)));
  }
  return objects;
}

std::vector<Call::Substitute> densify(const plan::Plan& plan, const Call& call,
                                      const std::vector<int>& inputs) {
  const Signature& signature = call.signature();
  std::vector<Call::Substitute> copies;
  for (const int input : inputs) {
    if (!signature.may_overlap_itself(input)) continue;
    if (shares_written_memory(plan, signature, input) || is_pointer(plan, input)) continue;
    const nb::handle tensor = object_of(signature.inputs()[input].object);
    copies.push_back({nb::borrow(tensor), tensor.attr("contiguous")()});
  }
  return copies;
}

std::shared_ptr<CompiledDerivative> derivative_of(Specialization& specialization, const Call& call,
                                                  const std::vector<int>& inputs) {
  for (const int input : inputs) {
    if (!call.signature().may_overlap_itself(input)) continue;
    const char* reason = is_pointer(specialization.plan(), input)
                             ? "Triton code reads its memory"
                             : "the kernel writes to its memory";
    throw Error(Code::Gradient,
                fmt("{} overlaps itself, and {}", call.signature().inputs()[input].name, reason))
        .help("pass a contiguous copy of it");
  }
  const bool deterministic = PyTorch::get().is_deterministic();
  const std::vector<Input>& all = call.signature().inputs();
  if (auto known = specialization.known_derivative(all, inputs, deterministic)) return known;
  const nb::gil_scoped_release release;
  return specialization.derivative(all, inputs, deterministic);
}

nb::object run_for_autograd(Specialization& specialization, const Call& call, const Caller& caller,
                            const std::vector<int>& inputs, const Loc& definition) {
  GradientGuard guard(GradientGuard::Mode::Autograd, objects_of(call, inputs));
  PythonHost host(call, caller, guard);
  std::shared_ptr<CompiledDerivative> derivative;
  try {
    check_differentiable(host);
    derivative = derivative_of(specialization, call, inputs);
  } catch (const Error& error) {
    guard.refuse(error.or_at(definition));
  }
  Frame& frame = host.run(derivative != nullptr ? derivative->forward() : specialization);
  if (!guard.refusal()) {
    Pullback::Tensors tensors;
    Pullback pullback(std::move(derivative), caller.kernel, call, host, frame, tensors);
    add_node(std::move(pullback), tensors, guard.sources(), host.written());
  }
  return host.result();
}

nb::tuple record(Specialization& specialization, const Call& call, const Caller& caller,
                 const std::vector<int>& inputs) {
  GradientGuard guard(inputs.empty() ? GradientGuard::Mode::Plain : GradientGuard::Mode::Explicit);
  PythonHost host(call, caller, guard);
  Pullback::Tensors tensors;
  nb::object pullback = nb::none();
  if (inputs.empty()) {
    host.run(specialization);
  } else {
    check_differentiable(host);
    std::shared_ptr<CompiledDerivative> derivative = derivative_of(specialization, call, inputs);
    Frame& frame = host.run(derivative->forward());
    if (const std::optional<Error>& refusal = guard.refusal()) throw Error(*refusal);
    pullback = nb::cast(Pullback(std::move(derivative), caller.kernel, call, host, frame, tensors));
  }
  nb::list bases;
  const nb::object result = host.result(&bases);
  return nb::make_tuple(result, pullback, to_tuple(objects_of(call, inputs)),
                        nb::tuple(tensors.outputs), nb::tuple(tensors.saved), bases);
}

}  // namespace deuteron::python
