// What `wgmma` and `mma.sync` share: the types of operands, and how a warp holds its 16 rows.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>

#include "cuda/emulator/instructions.h"
#include "ir/dtype.h"

namespace deuteron::cuda::emulator {

inline constexpr int kRows = 16;  // Of one warp.
inline constexpr int kDepthBytes = 32;
inline constexpr int kMostColumns = 256;

/// The elements of one type of operand.
struct Format {
  explicit Format(Operands type)
      : type(type),
        bytes(type == Operands::tf32   ? 4
              : type <= Operands::bf16 ? 2
                                       : 1),
        depth(kDepthBytes / bytes),
        halves(narrow_values(type == Operands::bf16)) {}

  float decode(const void* words, int index) const {
    u32 bits = 0;
    std::memcpy(&bits, static_cast<const char*>(words) + ptrdiff_t{index} * bytes, bytes);
    if (bytes == 2) return halves[bits];
    if (type == Operands::tf32) return std::bit_cast<float>(bits & ~0x1FFFu);
    if (type == Operands::s8) return static_cast<int8_t>(bits);
    return type == Operands::e5m2 ? halves[bits << 8] : ir::narrow_value(ir::DType::E4M3, bits);
  }

  Operands type;
  int bytes;
  int depth;
  const float* halves;
};

/// Where element `i` of a lane's accumulator, or of its operand A, lies in the warp's rows.
/// A lane has `run` neighbouring columns at a time.
inline int fragment_row(int lane, int i, int run = 2) { return lane / 4 + i / run % 2 * 8; }
inline int fragment_column(int lane, int i, int run = 2) {
  return (i / run / 2 * 4 + lane % 4) * run + i % run;
}

/// Sets `a[k * kRows + row]` from the four words of one lane.
inline void read_left_fragment(float* a, const u32* words, int lane, Format format) {
  const int run = 4 / format.bytes;
  for (int i = 0; i < 4 * run; ++i) {
    a[fragment_column(lane, i, run) * kRows + fragment_row(lane, i, run)] = format.decode(words, i);
  }
}

/// One instruction's sums of 8-bit integers are exact in a float.
inline void multiply(u32* __restrict d, const float* __restrict a, const float* __restrict b,
                     Format format, ptrdiff_t columns, bool add) {
  for (ptrdiff_t row = 0; row < kRows; ++row, d += columns) {
    float sums[kMostColumns];
    std::fill_n(sums, columns, 0.0f);
    for (ptrdiff_t k = 0; k < format.depth; ++k) {
      for (ptrdiff_t i = 0; i < columns; ++i) sums[i] += a[k * kRows + row] * b[k * columns + i];
    }
    for (ptrdiff_t i = 0; i < columns; ++i) {
      const u32 old = add ? d[i] : 0;
      d[i] = format.type == Operands::s8 ? old + static_cast<int>(sums[i])
                                         : std::bit_cast<u32>(sums[i] + std::bit_cast<float>(old));
    }
  }
}

}  // namespace deuteron::cuda::emulator
