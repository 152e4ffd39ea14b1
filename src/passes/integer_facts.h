// What is known of integers at compile time. Facts about a tile hold for each of its lanes, masked
// ones included. An axis whose block is not picked yet may turn out to have any.
#pragma once

#include <cstdint>

#include "ir/ir.h"
#include "ir/views.h"

namespace deuteron {

/// What `known_multiple` gives for 0, which is a multiple of everything.
inline constexpr int64_t kMultipleOfZero = int64_t{1} << 62;

/// A positive number that divides `value`.
int64_t known_multiple(const ir::Value* value);

/// Whether `divisor` is known to divide `value`. Unlike `known_multiple`, this is exact about 0 and
/// divisors that are not powers of two.
bool is_multiple_of(const ir::Value* value, int64_t divisor);

/// Both ends are included.
struct Bounds {
  int64_t low = INT64_MIN;
  int64_t high = INT64_MAX;

  bool operator==(const Bounds&) const = default;
};

Bounds known_bounds(const ir::Value* value);

/// Whether they are one value, or constants in this order.
inline bool is_at_least(const ir::Value* a, const ir::Value* b) {
  return a == b || (b->constant && a->as_int() >= b->as_int());
}

/// Bounds on `end - begin`, which may be known when neither is: 1 to B for an outer tile's range.
Bounds known_length(const ir::Range& range);

/// Whether no iteration has masked lanes.
bool is_always_full(const ir::Range& range);

}  // namespace deuteron
