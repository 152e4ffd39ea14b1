// What the front end and its environment tell each other of Triton's functions.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "frontend/frontend.h"

namespace deuteron::frontend {

struct TritonParameter {
  std::string name;
  bool is_constexpr = false;
  std::optional<ir::DType> dtype;  // That its annotation names.
  bool specializes = true;
  bool has_default = false;
  std::optional<Object> default_value;  // If that is None, a number or a string.
  std::optional<ir::DType> pointee;     // The dtype that its annotation points to.
};

struct TritonSignature {
  /// The last two wrap another function, their attribute `fn`, and have only its parameters.
  enum class Kind { Function, Heuristics, Autotuner };

  Kind kind = Kind::Function;
  std::string name;
  std::vector<TritonParameter> parameters;
  std::vector<std::string> options;  // Keywords that steer Triton's own compiler.
};

struct TritonArgument {
  enum class Kind { Constant, Default, Value, Pointer, Descriptor, Tuple };

  Kind kind = Kind::Constant;
  ir::DType dtype = ir::DType::F32;
  ir::Ints shape;  // Of a tile, or of a descriptor's block.
  std::vector<TritonArgument> items;
  Object constant;  // Of a named tuple: a tuple with its `keys`.
};

/// Nothing, a scalar or a tile, or a tuple of results.
struct TritonResult {
  std::optional<ir::DType> dtype;  // With the sign that TTIR has lost.
  std::optional<std::vector<TritonResult>> items;
};

/// The entry takes the arguments that are no constants, depth first, with the sizes and the strides
/// after each descriptor.
struct TritonCode {
  std::shared_ptr<const Source> ttir;
  std::vector<std::shared_ptr<const Source>> origins;  // The user's files that it names.
  TritonResult result;
  bool may_read_shapes = true;  // Its source could ask a tile for its sizes.
};

/// The Python text of a Triton function.
struct TritonSnippet {
  enum class Kind {
    Definition,  // Its first `def` is the function.
    Statements,  // A body with holes for the `parameters`, which gives nothing,
    Expression,  // or the value of its last statement.
  };

  Kind kind = Kind::Definition;
  std::string text;
  std::vector<std::string> parameters;  // Numbers, if they go by position.
};

/// Each method throws an `Error` at `loc` if Triton is missing or refuses.
class TritonEnvironment {
 public:
  virtual ~TritonEnvironment() = default;

  /// Nothing if the object is no function of Triton's. From here on, the plan holds for it alone.
  virtual std::optional<TritonSignature> signature_of(const Object& object, const Loc& loc) = 0;

  /// The same for an object that is passed as a constant.
  virtual void pin_constant(const Object& object, const Loc& loc) = 0;

  /// The function's other names mean what they do in `scope`, a Python function.
  virtual Object define(const TritonSnippet& snippet, const Object& scope, const Loc& loc) = 0;

  virtual TritonCode lower(const Object& function, const std::vector<TritonArgument>& arguments,
                           bool debug, const Loc& loc) = 0;
};

}  // namespace deuteron::frontend
