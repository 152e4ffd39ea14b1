// Runs a launch plan for one call.
#pragma once

#include <memory>
#include <vector>

#include "ir/plan.h"
#include "runtime/executable.h"
#include "runtime/signature.h"
#include "runtime/specialization.h"

namespace deuteron {

/// A tensor slot of a running plan.
struct HostTensor {
  void* data = nullptr;
  ir::DType dtype = ir::DType::F32;
  /// The host's object for the input or allocation that this is, or is a view of. An allocation
  /// lives for as long as some slot holds it.
  std::shared_ptr<void> base;
  bool is_input = false;

  bool is_view = false;
  ir::Ints sizes;  // These three are set only for a view, as in `plan::View`.
  ir::Ints strides;
  int64_t offset = 0;
  bool is_detached = false;
};

/// What a forward leaves for its backward; see `plan::Push`.
struct Tape {
  std::vector<ir::Number> scalars;
  std::vector<HostTensor> tensors;
};

struct Frame {
  std::vector<ir::Number> scalars;
  std::vector<HostTensor> tensors;
  Tape tape;

  // The operands of the statement at hand. They are here so that their memory serves again.
  ir::Ints sizes;
  ir::Ints strides;
  ir::Arguments arguments;
};

/// What a plan needs from the program that calls the kernel.
class Host {
 public:
  virtual ~Host() = default;

  /// As `plan::Allocate` describes. The host sets `data`, `dtype` and `base`.
  virtual HostTensor allocate(ir::DType dtype, const ir::Ints& sizes, const ir::Ints& strides) = 0;

  /// Launches on the caller's current stream.
  virtual void launch(Executable& executable, const ir::Arguments& arguments) = 0;

  /// Waits for the launches so far, and copies `bytes` bytes from the plan's device.
  virtual void read_element(const void* from, void* to, size_t bytes) = 0;

  /// Called in each round of a loop, which may be long. It throws to end the plan.
  virtual void check_interrupt() {}

  /// Runs `callback` on the frame's values, and sets the slot that it names.
  virtual void call_back(const plan::Callback& callback, const Loc& loc, Frame& frame) = 0;
};

/// Gives the value that the plan returns, in terms of the slots of `frame`. The specialization is
/// loaded, and was made for the key of `signature`.
const plan::Result& execute(const Specialization& specialization, const Signature& signature,
                            Host& host, Frame& frame);

}  // namespace deuteron
