// The launch plan: a kernel's host code, compiled to data. The runtime executes it on every call.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "ir/ir.h"

namespace deuteron::plan {

using ir::Number;

/// A running plan keeps its state in numbered slots; scalars and tensors are numbered apart.
using ScalarSlot = int;
using TensorSlot = int;

enum class ExprKind {
  Constant,
  Slot,
  Cast,   // To the expression's own type, as Python's bool(), int() and float() do.
  Apply,  // A pointwise `ir::OpKind`, with Python's meaning.
  BitLength,
  NextPowerOfTwo,
};

/// Arithmetic on host scalars, whose types are Bool, I64 and F64. A tensor's sizes and strides are
/// such expressions too.
struct Expr {
  ExprKind kind = ExprKind::Constant;
  ir::DType type = ir::DType::I64;
  Number constant = int64_t{0};
  ScalarSlot slot = -1;
  ir::OpKind op = ir::OpKind::Add;
  std::vector<Expr> operands;

  bool operator==(const Expr& other) const;
};

/// Throws an `Error` at `loc` on division by zero, overflow and domain errors.
Number evaluate(const Expr& expr, const std::vector<Number>& slots, const Loc& loc = {});
int64_t evaluate_int(const Expr& expr, const std::vector<Number>& slots, const Loc& loc = {});

/// A value that the plan hands to its caller.
struct Result {
  enum class Kind {
    None,
    Scalar,
    Tensor,
    Text,
    DType,
    Tuple,
    List,
    Dict,
    Handle,  // What the caller described with this `frontend::Object::handle`.
    Object,  // What a call back left in the slot `tensor`.
    Python,  // The expression `text`, in which `operand_name(i)` stands for `items[i]`.
  };

  Kind kind = Kind::None;
  Expr scalar;
  TensorSlot tensor = -1;  // An input, an allocation or a view.
  std::string text;
  ir::DType dtype = ir::DType::F32;
  std::vector<Result> items;  // A dict's keys and values alternate.
  int64_t handle = 0;
};

std::string operand_name(size_t index);

struct Statement;
using Block = std::vector<Statement>;

struct Assign {
  ScalarSlot slot = -1;
  Expr value;
};

/// A number in a message.
struct Field {
  Expr value;
  std::string spec;  // One that suits the value's type; see support/format_spec.h.

  Field(Expr value, std::string spec = "") : value(std::move(value)), spec(std::move(spec)) {}
  bool operator==(const Field&) const = default;
};

/// Unless `condition` holds, throws an `Error` with `code` and the message.
struct Check {
  Expr condition;
  Code code = Code::Assertion;
  std::vector<std::variant<std::string, Field>> message;
  std::string help;
};

std::string message_of(const Check& check, const std::vector<Number>& slots);
Error error_of(const Check& check, const std::vector<Number>& slots, const Loc& loc);

/// Uninitialised memory on the plan's device, aligned to 16 bytes or more. Sizes are never
/// negative; strides count elements and describe a permutation of a contiguous tensor.
struct Allocate {
  TensorSlot slot = -1;
  ir::DType dtype = ir::DType::F32;
  std::vector<Expr> sizes;
  std::vector<Expr> strides;
};

/// Another look at `base`, which is an input or an allocation, never a view. `offset` counts
/// elements of the view from `base`'s first one.
struct View {
  TensorSlot slot = -1;
  TensorSlot base = -1;
  std::vector<Expr> sizes;
  std::vector<Expr> strides;
  Expr offset;
  std::optional<ir::DType> dtype;  // If it is not that of `base`.
  bool is_detached = false;        // Python gets it without the gradient of `base`.
};

/// Makes `slot` another name for `base`, which is no view: for a variable whose tensor depends on
/// the path taken.
struct Rebind {
  TensorSlot slot = -1;
  TensorSlot base = -1;
};

/// Waits for the launches so far, and reads the first element of a bool, I64 or F64 tensor.
struct Read {
  ScalarSlot slot = -1;
  TensorSlot tensor = -1;
};

/// The address of a tensor's first element.
struct Address {
  ScalarSlot slot = -1;
  TensorSlot tensor = -1;
};

/// Runs `Plan::kernels[kernel]`, with one entry for each of its tensors and scalars. A scalar's
/// value is a double if the parameter is a float, and otherwise an integer that fits it. The root's
/// ranges may be empty. The tensor slot -1 passes a null pointer.
struct Launch {
  int kernel = -1;
  std::vector<TensorSlot> tensors;
  std::vector<Expr> scalars;
};

/// `for slot in range(begin, end, step)`. The bounds are evaluated once; `step` is never 0.
struct For {
  ScalarSlot slot = -1;
  Expr begin;
  Expr end;
  Expr step;
  Block body;
};

/// `condition` is evaluated before each round.
struct While {
  Expr condition;
  Block body;
};

struct If {
  Expr condition;
  Block then_body;
  Block else_body;
};

/// What a call back must give, and where that goes. Anything else is an error.
struct Yield {
  enum class Kind {
    Ignored,
    None,
    DType,     // Just `dtype`.
    Scalar,    // A bool, an int or a float, as `dtype` says.
    Tensor,    // On the plan's device. It is copied unless contiguous, 16-byte aligned and new.
    View,      // The same, but taken as it is: it may share memory with an operand.
    Sequence,  // A tuple or a list.
    Object,    // Anything at all, which a tensor slot keeps for later Python code.
  };

  Kind kind = Kind::Ignored;
  int slot = -1;
  ir::DType dtype = ir::DType::F32;
  std::vector<Expr> sizes;
  std::vector<Expr> strides;        // Of a View.
  std::vector<ScalarSlot> learned;  // Sizes and strides that are these slots are set, not checked.
  std::vector<Yield> items;
  bool is_outside = false;  // Of a View: it lies in no operand.
};

/// Host code that only Python can run: evaluates `expression` in the kernel's globals, where
/// `operand_name(i)` stands for `operands[i]`.
struct Callback {
  std::string expression;
  std::vector<Result> operands;
  Yield result;
};

/// Appends the slots' contents to the tape, which a forward leaves for its backward. None of the
/// tensors is a view.
struct Push {
  std::vector<ScalarSlot> scalars;
  std::vector<TensorSlot> tensors;
};

/// Takes back into the slots what the last `Push` that is still on the tape put there.
struct Pop {
  std::vector<ScalarSlot> scalars;
  std::vector<TensorSlot> tensors;
};

/// Empties a tensor slot, so that its memory can serve again before the plan ends.
struct Release {
  TensorSlot slot = -1;
};

/// Ends the plan. Every path reaches one.
struct Return {
  Result value;
};

struct Statement {
  std::variant<Assign, Check, Allocate, View, Rebind, Read, Address, Launch, For, While, If,
               Callback, Push, Pop, Release, Return>
      action;
  Loc loc;
};

/// Before a plan runs, `slot` receives what the caller numbered `input`
/// (`frontend::Object::input`).
struct Input {
  int input = -1;
  int slot = -1;
  bool written = false;  // Of a tensor: a launch stores to it, or to a view of it.
  std::string name;      // Empty for a tensor's size, stride or address.
  ir::DType dtype = ir::DType::F32;
  std::vector<Expr> sizes;  // These describe a tensor.
  std::vector<Expr> strides;
  int storage = 0;          // Equal for inputs that may overlap.
  bool is_pointer = false;  // Triton code reads its memory, so no copy with other strides will do.
};

/// One entry of `Config::block_sizes`. All kernels of a plan share the numbering.
struct Tunable {
  std::string name;
  /// Set for `dl.register_block_size`. Such a block size must be the same in every kernel, and be
  /// put in this slot before the plan runs: the config's entry if it has one, else the choice of
  /// the first kernel with an axis of this number, else `fallback`.
  ScalarSlot slot = -1;
  int64_t fallback = 0;
  /// If the front end needed it as a constant, and so no schedule picks it: sizes that are worth
  /// another compilation.
  std::vector<int64_t> other_constants;
};

/// A value of a `dl.register_tunable`.
using Setting = std::variant<bool, int64_t, double, std::string>;

struct Warning {
  std::string name;  // What `ignore_warnings` calls it.
  std::string text;  // With the place and the source line.
};

struct Plan {
  std::string name;
  int scalar_slots = 0;
  int tensor_slots = 0;
  std::vector<Input> scalar_inputs;
  std::vector<Input> tensor_inputs;
  /// Conditions on the scalar inputs alone, to be tested in order. When one is false, or throws,
  /// the plan does not apply to the call, which needs a plan of its own.
  std::vector<Expr> guards;
  std::vector<Tunable> tunables;
  std::map<std::string, Expr> tunable_defaults;  // What `dl.register_tunable` fell back on.
  std::vector<ir::Kernel> kernels;  // Not yet optimised. Fills and copies are kernels too.
  Block body;
  std::vector<Warning> warnings;
  std::map<std::string, std::vector<Setting>> tunable_choices;  // What else each could be.
  /// Those of the guards that only send a call to a faster plan. This one is right without them.
  std::vector<Expr> speed_guards;
};

}  // namespace deuteron::plan
