// How the interpreter holds tiles and their elements.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/ir.h"

namespace deuteron::interpreter {

/// Every lane, in row-major order. A scalar has one.
using Tile = std::vector<ir::Number>;

inline int64_t whole(const ir::Number& number) { return std::get<int64_t>(number); }
inline double real(const ir::Number& number) { return std::get<double>(number); }

/// A scalar stands for each lane of a tile.
inline const ir::Number& lane_of(const Tile& tile, size_t lane) {
  return tile[tile.size() == 1 ? 0 : lane];
}

/// Between an element and its bits. No bit is lost on the way there and back: a NaN's payload rides
/// in that of the double.
ir::Number from_bits(ir::DType dtype, uint64_t bits);
uint64_t to_bits(ir::DType dtype, const ir::Number& number);

/// The lanes of each dimension of a tile, and how many of them are valid.
struct Shape {
  ir::Ints sizes;
  ir::Ints valid;

  int64_t count() const;
  bool is_valid(const ir::Ints& at) const;

  /// The lane at the coordinates `at`, in a tile that has only the dimensions `dims`.
  int64_t project(const ir::Ints& at, const ir::Ints& dims) const;

  /// Calls `visit(lane, coordinates)` in row-major order.
  template <typename Visit>
  void for_each_lane(const Visit& visit) const {
    ir::Ints at(sizes.size());
    for (int64_t lane = 0, end = count(); lane < end; ++lane) {
      visit(lane, at);
      for (size_t dim = at.size(); dim-- > 0 && ++at[dim] == sizes[dim];) at[dim] = 0;
    }
  }

  /// Calls `visit(row, lanes)` with the valid lanes of each line along `dim`. `row` is its lane in
  /// a tile without that dimension.
  template <typename Visit>
  void for_each_line(int dim, const Visit& visit) const {
    int64_t step = 1;
    for (size_t i = dim + 1; i < sizes.size(); ++i) step *= sizes[i];
    ir::Ints lanes(valid[dim]);
    for (int64_t row = 0, rows = count() / sizes[dim]; row < rows; ++row) {
      const int64_t first = row / step * step * sizes[dim] + row % step;
      for (int64_t i = 0; i < valid[dim]; ++i) lanes[i] = first + i * step;
      visit(row, lanes);
    }
  }
};

}  // namespace deuteron::interpreter
