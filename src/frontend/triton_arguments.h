// Binds the arguments of a call of Triton code, and gives them Triton's types.
#pragma once

#include <string>
#include <vector>

#include "frontend/context.h"
#include "frontend/triton_code.h"

namespace deuteron::frontend {

struct TritonFunction {
  Value value;
  TritonSignature signature;
};

/// Nothing if it is no function of Triton's.
std::optional<TritonFunction> as_triton_function(Context& context, const Value& value);

/// A value for each parameter that is given, or has a plain default, by Python's rules. The rest
/// is `Unbound`; unless `is_partial`, only defaults are.
Values bind_triton(Context& context, const TritonSignature& signature, const Values& arguments,
                   const Keywords& keywords, bool is_partial = false);

/// The record that `TensorDescriptor(...)` makes in a kernel.
Value make_descriptor(const Values& fields);

/// One parameter of the TTIR.
struct TritonOperand {
  std::string name;
  Value value;  // A host number, a host tensor or a device tensor.
  DType dtype = DType::F32;
  bool specializes = true;
  bool pads_with_nan = false;  // Of a descriptor, whose value is its tensor.
};

class TritonArguments {
 public:
  enum class Typing {
    Launch,   // Python's numbers are values.
    Call,     // Constants are constexprs, as when one Triton function calls another.
    AnySize,  // The same, and sizes that Triton cannot take are replaced.
  };

  /// What a second attempt does otherwise.
  struct Changes {
    bool narrows = false;     // Integers that are not known to fit in 32 bits are taken to.
    bool fixes_ones = false;  // Integers that are 1 are constexprs.
    /// If there are any, the sizes of masked axes are replaced too, and by none of these.
    std::vector<int64_t> taken_sizes;
  };

  TritonArguments(Context& context, const TritonSignature& signature, const Values& bound,
                  Typing typing, Changes changes);

  std::vector<TritonArgument> arguments;
  std::vector<TritonOperand> operands;
  std::map<ir::Axis*, int64_t> stand_ins;  // The sizes that were replaced.
  Expr all_fit = boolean(true);            // Whether `narrows` would be right.

 private:
  TritonArgument describe(const Value& value, const TritonParameter& parameter);
  Object constant(const Value& value, const std::string& name);
  TritonArgument number(const Expr& expr, const TritonParameter& parameter);
  TritonArgument pointer(HostTensor x, const TritonParameter& parameter);
  TritonArgument tile(Tensor x, const TritonParameter& parameter);
  TritonArgument descriptor(const Value& value, const TritonParameter& parameter);
  int64_t size_of(ir::Axis* axis, const std::string& name);

  Context& context_;
  Typing typing_;
  Changes changes_;
  std::vector<int64_t> true_sizes_;
};

/// A Python integer of device code, in 32 bits if it is sure to fit.
Tensor narrowest(Context& context, const Tensor& number);

}  // namespace deuteron::frontend
