// Builds one IR kernel, and the launch that passes it its parameters.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "frontend/host.h"
#include "ir/builder.h"

namespace deuteron::frontend {

struct TilePart {
  ir::Axis* whole = nullptr;
  int64_t stride = 1;
};

class Device {
 public:
  Device(Host& host, const std::string& name);

  Host& host;
  ir::Kernel kernel;
  std::vector<ir::Op*>* ops = nullptr;  // Where ops go; null until the root exists.
  std::vector<ir::Range> loops;         // Those round that place, the outermost first.

  /// For the axis of each `dl.jagged_tile` loop round that place: the lengths, in the index dtype.
  /// A lane is valid where its index is below the length of its own lanes of the lengths' axes.
  std::map<const ir::Axis*, Tensor> jagged;

  /// For each axis that a reshape has split off a tile: its lane i is lane i * stride of `whole`.
  std::map<const ir::Axis*, TilePart> parts;

  /// For each Python number that is computed here in 32 bits: the same computed in 64.
  std::map<const ir::Value*, ir::Value*> wide_numbers;

  std::optional<HostTensor> seed;  // Of `torch.rand` and its kin, once one of them is called,
  int64_t draws = 0;               // and the number of such calls.

  struct Assertion {
    std::string message;
    Loc loc;
  };
  std::vector<Assertion> assertions;
  std::optional<HostTensor> failed_assertion;  // See `failure`.
  bool has_triton_code = false;

  ir::Builder builder() { return {kernel, *ops, host.loc}; }

  /// Makes the root and moves into its body.
  void open(const std::vector<ir::Range>& ranges);

  /// Hands the kernel to the plan, and launches it.
  void launch();

  /// A pointwise op, folded if its operands are constants.
  ir::Value* emit(OpKind kind, const std::vector<ir::Value*>& operands);
  ir::Value* cast(ir::Value* value, DType dtype);

  /// A constant or a parameter. `expr` must fit `dtype`.
  ir::Value* parameter(const Expr& expr, DType dtype);

  /// The host scalar that `value` holds, if it is a parameter.
  std::optional<Expr> source_of(const ir::Value* value) const;

  /// A host scalar, converted to any dtype.
  ir::Value* scalar(const Expr& expr, DType dtype);

  /// The dtype of a host scalar that meets no tensor.
  DType dtype_of(const Expr& expr);

  ir::Tensor* tensor(const HostTensor& tensor);

  /// All of memory, as elements of `dtype`; see `ir::Tensor::is_address_space`. If the kernel's
  /// indices are not 64 bits wide yet, its loop is compiled again.
  ir::Tensor* address_space(DType dtype);

  /// Where the kernel writes the number of an assertion that fails, counted from 1. It must then be
  /// launched by `launch_checked`.
  ir::Tensor* failure();

  /// A parameter with the address of a tensor.
  ir::Value* address_of(const HostTensor& tensor);

  /// The axis of a size that may be known only at run time: then it has a `length`.
  ir::Axis* slice(const Expr& length);

  /// The size of a slice, be it constant or not.
  Expr length_of(const ir::Axis* slice) const;

  /// Makes the size of a run-time slice, or a tuned block size, a constant by compiling again.
  /// Returns only if it is one already.
  void pin(const ir::Axis* axis) const;

  /// The axis of a constant size; see `Shape`.
  ir::Axis* slice(int64_t length);
  ir::Axis* product(const Shape& factors);

  /// The axis of the `part`th range of the loop that is being compiled. A `block` of 0 is tuned.
  ir::Axis* tile_axis(int part, const std::string& name, int64_t block);

  /// The axis of a result of `dl.register_block_size`, or null for any other scalar.
  ir::Axis* registered_axis(const Expr& expr);

  /// The innermost loop over `axis`, or null.
  const ir::Range* loop_over(const ir::Axis* axis) const;

 private:
  ir::Axis* axis(const std::string& key, ir::Axis fresh);

  void settle_slices();

  plan::Launch launch_;
  std::vector<HostTensor> tensors_;  // An address space has no base.
  std::vector<std::pair<HostTensor, plan::ScalarSlot>> addresses_;
  std::vector<std::pair<ir::Axis*, Expr>> run_time_slices_;
  std::map<std::string, ir::Axis*> axes_;
};

/// The value of a scalar that is computed from constants and from block sizes that the user fixed.
std::optional<ir::Number> fold(const ir::Value* value);

}  // namespace deuteron::frontend
