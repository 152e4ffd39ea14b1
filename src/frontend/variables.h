// Variables, and what becomes of them where run-time paths meet: after branches and round loops.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "frontend/value.h"

namespace deuteron::frontend {

using Variables = std::map<std::string, Value>;

/// The `Unbound::reason` of a variable that no path has bound.
inline constexpr const char* kNeverBound = "has no value here";
bool is_never_bound(const Value& value);

/// The type of a number or a tensor whose value depends on the path taken.
struct Form {
  DType dtype = DType::F32;
  Shape shape;
  bool weak = false;
  std::vector<std::optional<Expr>> layout;  // Of a host tensor alone; see `Host::tensor_variable`.
  HostTensor::Tracking tracking = HostTensor::Tracking::Tracked;

  /// The variable that `value`, which has this form's real axes, stands for.
  Tensor wrap(ir::Value* value) const;

  bool operator==(const Form&) const = default;
};

/// A value like `value` for a path that never reads it. It merges with `value`, and holds nothing
/// that only the other path computes.
Value placeholder(const Value& value);

/// For each variable, a form or none for each of its parts.
using Forms = std::map<std::string, std::vector<std::optional<Form>>>;

/// What a loop was found to do to the variables.
struct Findings {
  Forms given;    // Of all the variables before it,
  Forms carried;  // and of the parts that differ.
  Variables lost;
  std::optional<Value> result;  // A placeholder for what it returns.
};

/// Finds the numbers and tensors, within variables and their tuples, that differ between paths. A
/// variable that differs in any other way becomes `Unbound`, so that only reading it is an error.
class Differences {
 public:
  /// `where` completes "differs ...". A number cannot grow into a tile along `own_axis`, the axis
  /// of the loop that carries it: its masked lanes would count after the loop.
  Differences(Variables first, std::string where, const ir::Axis* own_axis = nullptr);

  bool is_on_host = false;  // Only there may host tensors differ.

  /// Whether an int may wrap into a tensor's dtype, as the seed of a hash does in its first round.
  bool may_wrap = false;

  /// Takes another path into account, and tells whether that revealed anything new.
  bool add(const Variables& other);

  /// Before any path is added: assumes the differences that `record` has noted.
  void recall(const Findings& findings);
  void record(Findings& findings) const;

  using Replace =
      std::function<Value(const std::string& name, const Value& part, const Form& form)>;

  /// The variables of a path, with each part that differs replaced, always in the same order.
  Variables map(const Variables& path, const Replace& replace) const;

 private:
  Variables first_;
  std::string where_;
  const ir::Axis* own_axis_;
  Forms given_;  // Set by `recall`.
  Forms forms_;
};

}  // namespace deuteron::frontend
