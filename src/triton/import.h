// Appends a Triton function to a kernel in tile IR.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "ir/builder.h"
#include "triton/ttir.h"

namespace deuteron::triton {

/// What the imported code needs of the launch that it becomes part of.
class Caller {
 public:
  virtual ~Caller() = default;

  /// What a pointer parameter points to, as a tensor of one dimension whose elements have the size
  /// of the parameter's.
  virtual ir::Tensor* memory(int parameter, DType dtype) = 0;
  /// The i64 address that a pointer parameter holds.
  virtual ir::Value* address(int parameter) = 0;
  virtual ir::Tensor* address_space(DType dtype) = 0;

  /// Each gives what takes the place of a value that is read or written through a parameter, as
  /// where gradients stop. `old` loads what is replaced.
  virtual ir::Value* read(int parameter, const ir::Builder& builder, ir::Value* loaded) = 0;
  virtual ir::Value* write(int parameter, const ir::Builder& builder, ir::Value* value,
                           const std::function<ir::Value*()>& old) = 0;

  /// An i64 without dimensions that is 0 until an assertion fails, and then holds its number.
  virtual ir::Tensor* failure() = 0;
  /// Gives the assertion's number.
  virtual int64_t add_assertion(const std::string& message, const Loc& loc) = 0;
};

struct Invocation {
  /// For each parameter, a value of its dtype that has an axis for each dimension longer than 1.
  /// A pointer's is ignored; a descriptor's is a bool that says whether it pads with NaN.
  std::vector<ir::Value*> arguments;

  /// The number of valid lanes of those of the arguments' axes that have masked ones.
  std::map<ir::Axis*, ir::Value*> valid_lanes;
  /// The sizes in the function's types that stand in for those of axes; see `ignores_sizes`.
  std::map<int64_t, ir::Axis*> stand_ins;

  /// i32 scalars, which may be null if the function does not read them.
  std::array<ir::Value*, 3> ids{};
  std::array<ir::Value*, 3> counts{};

  /// Scalar bools that are asserted first, each with its message.
  std::vector<std::pair<ir::Value*, std::string>> conditions;
};

/// Gives the results of a flattened function that returns only numbers. Each access becomes one to
/// a tensor of one dimension, by a tile of offsets; `raise_accesses` finds the strided tiles in
/// them.
std::vector<ir::Value*> import_function(const Function& function, const Invocation& invocation,
                                        Caller& caller, ir::Builder builder);

}  // namespace deuteron::triton
