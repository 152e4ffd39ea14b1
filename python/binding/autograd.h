// Running a call so that its gradients can be had later.
#pragma once

#include <memory>
#include <vector>

#include "call.h"
#include "python_host.h"
#include "runtime/compiled_derivative.h"

namespace deuteron::python {

/// The numbers of the inputs whose gradients autograd may ask for. Throws if one has a tangent.
std::vector<int> inputs_requiring_grad(const Call& call);

/// The numbers of the inputs that are among `tensors`, in the order of those.
std::vector<int> inputs_among(const Call& call, const nb::list& tensors);

std::vector<nb::object> objects_of(const Call& call, const std::vector<int>& inputs);

/// Dense copies of those of `inputs` that overlap themselves, and whose memory `plan` only reads.
std::vector<Call::Substitute> densify(const plan::Plan& plan, const Call& call,
                                      const std::vector<int>& inputs);

/// Throws if there is none.
std::shared_ptr<CompiledDerivative> derivative_of(Specialization& specialization, const Call& call,
                                                  const std::vector<int>& inputs);

/// Gives what the kernel returns, as the outputs of one node of autograd's graph. If it has no
/// derivative, that node raises the reason, which is placed at `definition` if nowhere else.
nb::object run_for_autograd(Specialization& specialization, const Call& call, const Caller& caller,
                            const std::vector<int>& inputs, const Loc& definition);

/// Gives the fields of a `deuteron._vjp.Recording`. Without `inputs`, it runs the plain plan.
nb::tuple record(Specialization& specialization, const Call& call, const Caller& caller,
                 const std::vector<int>& inputs);

}  // namespace deuteron::python
