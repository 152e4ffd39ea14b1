// Integer helpers for sizes.
#pragma once

#include <bit>
#include <cstdint>

namespace deuteron {

/// For `a >= 0` and `b > 0`.
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

constexpr bool is_power_of_two(int64_t a) { return a > 0 && (a & (a - 1)) == 0; }
constexpr int64_t next_power_of_two(int64_t a) {
  return a <= 1 ? 1 : static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(a)));
}

}  // namespace deuteron
