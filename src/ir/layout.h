// Where the elements of a tile live on a GPU.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace deuteron::ir {

/// One digit of a hardware index. Its value, times `stride`, adds to the tile coordinate `dim`.
struct Digit {
  static constexpr int kCopies = -1;  // Every value of the digit holds the same elements.

  int64_t size = 1;
  int dim = kCopies;
  int64_t stride = 0;

  bool operator==(const Digit&) const = default;
};

using Digits = std::vector<Digit>;

/// Maps (slot, thread, block) to tile coordinates. Each index is read as a mixed-radix number,
/// least significant digit first, so sizes need not be powers of two.
///
/// A `wgmma` accumulator of 192 x 176, written size:dim*stride:
///
///   slots    2:1*1  2:0*8  22:1*8       a pair of columns, two rows 8 apart, 22 column groups
///   threads  4:1*2  8:0*1  12:0*16      4 lanes across, 8 lanes down, 12 warps down
///
/// A slot is a register or, with `shared` set, an element of shared memory, which has no thread
/// digits. Blocks are the blocks of one cluster.
struct Layout {
  Digits slots;
  Digits threads;
  Digits blocks;
  bool shared = false;

  /// Drops digits of size 1 and merges neighbours, so that equal maps compare equal.
  Layout canonical() const;

  /// The layout of a tile whose dimension i is this one's `dims[i]`. Other dimensions lose their
  /// slots, and their thread and block digits become copies.
  Layout select(const std::vector<int64_t>& dims) const;

  int64_t slot_count() const;

  /// The lanes that the layout covers along `dim`.
  int64_t extent(int dim) const;

  /// How many leading slots run along `dim` one element at a time.
  int64_t run_length(int dim) const;

  bool operator==(const Layout&) const = default;
};

int64_t size_of(const Digits& digits);

/// What `index`, read in `digits`, adds to the coordinate `dim`.
int64_t coordinate(const Digits& digits, int dim, int64_t index);

/// As in `<2:1*1 2:0*8 | 4:copies 8:0*1 | >`; shared memory adds `shared` after the `<`.
std::string to_text(const Layout& layout);
std::optional<Layout> parse_layout(std::string_view text);

}  // namespace deuteron::ir
