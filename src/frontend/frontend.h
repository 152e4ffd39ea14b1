// The front end: from a kernel's source and a description of one call, to a launch plan.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ir/plan.h"

namespace deuteron::frontend {

/// What the front end may assume about an argument, a global or an attribute.
///
/// Whoever describes an object must check, on each later call, that the description still holds.
/// Only what has an input's number may change: a run-time scalar, a tensor's address, and its
/// run-time sizes and strides.
struct Object {
  enum class Kind {
    None,
    Bool,
    Int,
    Float,
    Text,
    DType,
    Device,
    Tensor,
    Tuple,  // Named tuples too, with `keys`.
    List,
    Dict,
    Known,     // One of `known_names()`.
    Function,  // Any other Python function whose source is at hand.
    Opaque,    // Anything else, such as a module or a dataclass: it has only attributes.
  };

  Kind kind = Kind::None;

  /// The caller's number for a tensor or a run-time scalar; see `plan::Input`. A scalar without one
  /// is a constant, as constexpr arguments and globals are.
  int input = -1;
  ir::Number number = int64_t{0};  // A scalar's value in this call.
  bool means_constant = false;     // It is an input only since it keeps changing, as a global may.

  /// Text: the string. Device: "cpu", "cuda:0". Known: the name. Function and Opaque: what an error
  /// should call it.
  std::string text;

  ir::DType dtype = ir::DType::F32;  // Of DType and Tensor.
  ir::Ints sizes;
  ir::Ints strides;         // In elements.
  int alignment_bytes = 1;  // Of the first element, at most 16.
  int storage = 0;          // Not negative, and equal for tensors that may overlap.

  /// With `static_shapes=False`: the numbers of the int inputs that hold a tensor's sizes, strides
  /// and address. -1 marks a size or a stride that is constant, as a size of 0 or 1 always is. The
  /// plan guards what it assumes of the address: `alignment_bytes` tells only of this call.
  std::vector<int> size_inputs;
  std::vector<int> stride_inputs;
  int address_input = -1;

  std::vector<Object> items;
  std::vector<std::string> keys;
  std::vector<Object> key_objects;  // Constants, in place of `keys` if not all of those are text.

  /// Of a Function: its lines, as they stand in the file. A `def` may come with its decorators. A
  /// lambda starts at `lambda_column` (counted from 1) of the first line, and ends the text.
  std::shared_ptr<const Source> source;
  int lambda_column = 0;

  int64_t handle = 0;  // The environment's own, to recognise a Known, Function or Opaque object by.

  /// Of an Opaque object: whether its class defines `bool()` or `==`, which only Python could
  /// answer.
  bool defines_truth = false;
  bool defines_equality = false;

  /// Of an Opaque result of a call back: the environment's own object that stood in for it when it
  /// was traced. `input` is then the slot that holds the real one.
  std::shared_ptr<void> sample;
  bool depends_on_data = false;  // Of a number that a call back gives: tracing it needed data.
};

/// The `Object::storage` of a tensor that a call back hands out, and does not make.
constexpr int kOutside = -2;

class TritonEnvironment;

/// The world round a kernel. Each method gives nothing if there is no such object.
class Environment {
 public:
  virtual ~Environment() = default;

  /// What `name` means in `function`: a variable of its closure, a global or a builtin.
  virtual std::optional<Object> lookup(const Object& function, const std::string& name) = 0;

  /// An attribute of a Known, Function or Opaque object.
  virtual std::optional<Object> attribute(const Object& object, const std::string& name) = 0;

  /// The default value of a parameter of a function that a kernel calls.
  virtual std::optional<Object> default_of(const Object& function, const std::string& name) = 0;

  /// Imports a module.
  virtual std::optional<Object> module(const std::string& /*path*/) { return std::nullopt; }

  /// Whether any object so far that was described as a plain `kind` is an instance of another class
  /// called `name`, as an `IntEnum` or an array is. Int stands for all numbers, and Tuple for all
  /// containers.
  virtual bool hides_class(Object::Kind /*kind*/, const std::string& /*name*/) { return false; }

  /// Null if there is no Python.
  virtual TritonEnvironment* triton() { return nullptr; }

  /// What a `plan::Callback` would give, found without touching the caller's data. In the result, a
  /// size of -1 depends on data, and a tensor's `storage` is the number of the operand that it is a
  /// view of, -1 if it is new, or else `kOutside`, and then its `input` is one that it may overlap.
  /// Throws an `Error` at `loc` if the expression raises.
  virtual std::optional<Object> trace(const std::string& /*expression*/,
                                      const std::vector<Object>& /*operands*/, const Loc& /*loc*/) {
    return std::nullopt;
  }
};

/// The functions and classes that the front end knows, as dotted paths: "builtins.min",
/// "math.sqrt", "torch.exp", "torch.nn.functional.silu", "deuteron.language.tile". An environment
/// recognises them by identity. Where two paths lead to one object, either name will do; a path
/// that leads nowhere is to be skipped.
const std::vector<std::string>& known_names();

/// What one attempt at a plan takes for granted. `compile` corrects it until it holds.
struct Assumptions {
  std::set<int> pinned_inputs;    // Sizes and strides that are needed as constants.
  std::set<int> pinned_tunables;  // Block sizes likewise.
  bool pins_slices = false;
  bool pins_all = false;
  bool shares_where_possible = false;  // See `Host::note_doubtful_copy`.
  bool calls_back = false;
  std::set<std::string>
      written_outside;  // The places of call backs whose `kOutside` tensors are written.

  // The class of the call, by its run-time sizes; see frontend/size_classes.h.
  bool has_matrices = true;
  bool has_slices = false;
  bool is_aligned = true;
  bool is_large = false;

  bool operator==(const Assumptions&) const = default;
};

struct Options {
  std::string device = "cpu";  // As PyTorch prints it.
  int processor_count = 1;     // What `get_num_sm` gives.
  std::optional<ir::DType> index_dtype;
  std::string dot_precision = "tf32";  // Or "tf32x3", or "ieee".
  bool fast_math = false;
  ir::DType default_dtype = ir::DType::F32;  // `torch.get_default_dtype()`.
  std::vector<int64_t> block_sizes;          // The config's; 0 where it has none.
  std::map<std::string, Object> tunables;    // The config's constants for `dl.register_tunable`.
  Assumptions assumptions;                   // The front end's own.
};

/// Compiles the Function `kernel` for `arguments`, one for each of its parameters in order.
plan::Plan compile(const Object& kernel, const std::vector<Object>& arguments,
                   Environment& environment, const Options& options);

}  // namespace deuteron::frontend
