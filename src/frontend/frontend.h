// The front end: from a kernel's source and a description of one call, to a launch plan.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ir/plan.h"

namespace deuteron::frontend {

/// What the front end may assume about an argument, a global or an attribute.
///
/// Whoever describes an object must check, on each later call, that the description still holds.
/// Only a run-time scalar's `number` and a tensor's address may change.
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
    Dict,      // With text keys.
    Known,     // One of `known_names()`.
    Function,  // Any other Python function whose source is at hand.
    Opaque,    // Anything else, such as a module or a dataclass: it has only attributes.
  };

  Kind kind = Kind::None;

  /// The caller's number for a tensor or a run-time scalar; see `plan::Input`. A scalar without one
  /// is a constant, as constexpr arguments and globals are.
  int input = -1;
  ir::Number number = int64_t{0};  // A scalar's value in this call.

  /// Text: the string. Device: "cpu", "cuda:0". Known: the name. Function and Opaque: what an error
  /// should call it.
  std::string text;

  ir::DType dtype = ir::DType::F32;  // Of DType and Tensor.
  ir::Ints sizes;
  ir::Ints strides;         // In elements.
  int alignment_bytes = 1;  // Of the first element, at most 16.
  int storage = 0;          // Not negative, and equal for tensors that may overlap.

  std::vector<Object> items;
  std::vector<std::string> keys;

  /// Of a Function: its lines, as they stand in the file. A `def` may come with its decorators. A
  /// lambda starts at `lambda_column` (counted from 1) of the first line, and ends the text.
  std::shared_ptr<const Source> source;
  int lambda_column = 0;

  int64_t handle = 0;  // The environment's own, to recognise a Known, Function or Opaque object by.

  /// Of an Opaque object: whether its class defines `bool()` or `==`, which only Python could
  /// answer.
  bool defines_truth = false;
  bool defines_equality = false;
};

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

  /// The kind, dtype and sizes of what a `plan::Callback` would give, found without touching any
  /// data. Tensors among `values` have no `input`.
  virtual std::optional<Object> trace(const std::string& /*expression*/,
                                      const std::vector<std::string>& /*names*/,
                                      const std::vector<Object>& /*values*/) {
    return std::nullopt;
  }
};

/// The functions and classes that the front end knows, as dotted paths: "builtins.min",
/// "math.sqrt", "torch.exp", "torch.nn.functional.silu", "deuteron.language.tile". An environment
/// recognises them by identity. Where two paths lead to one object, either name will do; a path
/// that leads nowhere is to be skipped.
const std::vector<std::string>& known_names();

struct Options {
  std::string device = "cpu";  // As PyTorch prints it.
  int processor_count = 1;     // What `get_num_sm` gives.
  std::optional<ir::DType> index_dtype;
  std::string dot_precision = "tf32";  // Or "tf32x3", or "ieee".
  bool fast_math = false;
};

/// Compiles the Function `kernel` for `arguments`, one for each of its parameters in order.
plan::Plan compile(const Object& kernel, const std::vector<Object>& arguments,
                   Environment& environment, const Options& options);

}  // namespace deuteron::frontend
