// Where code is being compiled, and the conversions of values that all constructs need.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "frontend/tensors.h"

namespace deuteron::frontend {

/// Host code that the plan cannot express, although Python may be able to run it.
class NeedsPython : public Error {
 public:
  explicit NeedsPython(Error error) : Error(std::move(error)) {}
};

/// In each conversion, `what` names the value in an error: "a dimension".
class Context {
 public:
  explicit Context(const Options& options) : host(options) {}

  Host host;
  Device* device = nullptr;  // Null in host code.

  TritonEnvironment* triton = nullptr;

  /// The Python function whose code is being compiled.
  std::function<const Object*()> scope;

  /// Calls any value that a kernel can call, as its source would.
  std::function<Value(const Value& callee, Values arguments,
                      std::vector<std::pair<std::string, Value>> keywords)>
      call;

  /// An attribute of an object from outside, or of an instance's class.
  std::function<std::optional<Value>(const Value& object, const std::string& name)> look_up;

  /// See `Environment::hides_class`.
  std::function<bool(Object::Kind kind, const std::string& name)> hides_class;

  Error error(Code code, std::string_view message) const { return host.error(code, message); }
  [[noreturn]] void wrong_type(std::string_view what, std::string_view wanted,
                               const Value& found) const;

  Device& require_device(std::string_view what) const;
  void require_host(std::string_view what) const;

  /// A number that is known at compile time, if need be by specialising the kernel on it.
  std::optional<Expr> try_constant(const Value& value);

  /// The same, and it pins block sizes too.
  int64_t static_int(const Value& value, std::string_view what);

  /// None counts as false.
  bool static_bool(const Value& value, std::string_view what);

  /// In host code a tensor of one integer will do.
  Expr host_int(const Value& value, std::string_view what);
  std::vector<Expr> host_ints(const Value& sequence, std::string_view what);

  /// A dimension below `rank`; it may count from the end.
  int dim(const Value& value, int rank);

  /// `fallback` for None.
  DType dtype(const Value& value, DType fallback) const;

  /// What a loop over a sequence or a constant range yields.
  Values items(const Value& value);

  /// `value`, or a tuple of it alone if it is no sequence.
  Values one_or_more(const Value& value);

  /// A number or a device tensor. A host tensor is loaded if it has no dimensions.
  Value numeric(const Value& value);
  Tensor tensor(const Value& value);
  Tensor tensor(const Value& value, DType dtype);

  /// An integer scalar in the index dtype.
  ir::Value* index(const Value& value, std::string_view what);

  /// A size of a device tensor: a tile, a constant, or a product of block sizes and constants.
  Extent extent(const Value& size);

  /// The same, or a run-time slice.
  ir::Axis* axis(const Value& size);
  Shape shape(const Value& sizes);

  /// The number of lanes of an axis, as a Python int.
  Value size_of(ir::Axis* axis) const;

  /// Makes `axis->block` the size of a slice, if need be by compiling again. Other axes stay.
  void pin(const ir::Axis* axis) const;
};

}  // namespace deuteron::frontend
