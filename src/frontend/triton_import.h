// One specialisation of a Triton function, on its way into the device's kernel.
#pragma once

#include <optional>
#include <vector>

#include "frontend/triton_arguments.h"
#include "triton/import.h"

namespace deuteron::frontend {

class TritonImport {
 public:
  TritonImport(Context& context, const TritonFunction& function, TritonArguments arguments,
               bool debug);

  const triton::Function& function() const { return function_; }
  const TritonArguments& arguments() const { return arguments_; }
  bool may_read_shapes() const { return code_.may_read_shapes; }

  /// Learns what it pays to know of the integers that shape addresses: whether they are 1 or
  /// multiples of 16, as Triton does, and with `pins`, in a function with dots, their values. Gives
  /// whether it pins. It must come before a launch's device is made.
  bool specialize(bool pins);

  /// Appends the function to the device's code, and gives its result. Of `invocation`, only the
  /// ids, the counts and the conditions are set.
  Value run(triton::Invocation invocation);

 private:
  ir::Value* argument(const TritonOperand& operand, triton::Invocation& invocation);
  void check_masks(const TritonOperand& operand) const;
  Value result(const TritonResult& form, const std::vector<ir::Value*>& values, size_t& next);

  Context& context_;
  TritonArguments arguments_;
  TritonCode code_;
  triton::Function function_;
};

}  // namespace deuteron::frontend
