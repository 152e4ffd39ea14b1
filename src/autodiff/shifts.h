// Proves that a kernel's results do not depend on where a softmax measures its exponents from.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "ir/rewrite.h"

namespace deuteron::autodiff {

/// What becomes of a value if a log-sum-exp takes `top + c` for its top, with any `c` for each row.
struct Response {
  enum class Kind {
    Same,
    Scaled,   // It is multiplied by exp(-amount * c).
    Shifted,  // It has amount * c added.
    Rescale,  // It carries a scaled value over from one top to the next.
    Unknown,
  };

  Kind kind = Kind::Same;
  double amount = 0;
  const ir::Value* top = nullptr;  // Which of the running tops.
  const ir::Value* old_top = nullptr;
  bool is_total = false;  // It is the sum of all the weights so far.
  int emptiness = 0;      // Of a bool: 1 if it says that a row has no weight, -1 if that it has.

  bool operator==(const Response&) const = default;
};

/// A log-sum-exp, and those that run on from its top.
struct Softmax {
  ir::Region* region = nullptr;
  ir::Op* first = nullptr;  // The ops of `region` from which and up to which the top runs.
  ir::Op* last = nullptr;
  ir::Value* start = nullptr;  // The top before `first`; null in the whole form.
  ir::Value* top = nullptr;    // These are results of `last`.
  ir::Value* total = nullptr;
  std::vector<ir::LogSumExp> steps;
  std::unordered_map<const ir::Value*, Response> responses;

  Response response_of(const ir::Value* value) const;
};

/// The softmax that begins with `step`, if nothing that is written or leaves its region responds to
/// its tops. Until the last top is known, values must be linear in the weights.
std::optional<Softmax> find_invariant_softmax(ir::LogSumExp step, const ir::Uses& uses);

}  // namespace deuteron::autodiff
