// How a kernel's axes are laid over threads: their padding, and the layouts that anchor the rest.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "ir/ir.h"
#include "ir/rewrite.h"
#include "schedule/cuda_schedule.h"

namespace deuteron::cuda {

/// How many elements along its contiguous dimension an access can move in one instruction.
int64_t vector_width(ir::Access access, const ir::Uses& uses);

class Mapping {
 public:
  /// Needs: block sizes bound, and masks not yet applied.
  Mapping(const ir::Kernel& kernel, const CudaSchedule& schedule);

  /// The block size with its padding. Every register layout covers exactly this many.
  int64_t lanes(const ir::Axis* axis) const;

  bool on_tensor_cores(const ir::Op* dot) const;

  /// How many of these axes the blocks of a cluster share out.
  int64_t count_shared_out(const std::vector<ir::Axis*>& axes) const;

  /// A layout for coalesced accesses. A thread holds a vector along `fast_dim`, a warp runs along
  /// it too, and warps spread over the other dimensions first, so that rows stay within a warp
  /// where they can. By default `fast_dim` is the one along which most accesses are contiguous.
  ir::Layout blocked(const std::vector<ir::Axis*>& axes, int fast_dim = -1) const;

  /// The dimension of a dot's result, and the operand, that give `wgmma` its rows.
  int row_dim() const { return transposed_ ? 1 : 0; }

  /// Gives each thread neighbouring rows. The tensor cores cannot tell, as long as every left
  /// operand is in registers, and accesses along the rows get wider.
  void interleave_rows() { interleaved_ = true; }

  /// Among how many warpgroups the columns of an accumulator are shared out: 1 if its rows are.
  int64_t column_parts(const std::vector<ir::Axis*>& axes) const;

  /// The layouts of a `wgmma` accumulator, and of its left operand when that is in registers.
  ir::Layout accumulator(const std::vector<ir::Axis*>& axes) const;
  ir::Layout left_operand(const ir::Type& type) const;

  static bool is_accumulator(const ir::Layout& layout);

  /// A layout in shared memory that is contiguous along `fast_dim`. It is cut into panels if they
  /// divide its rows, or, with `whole_panels`, padded so that they do.
  ir::Layout shared(const ir::Type& type, int fast_dim, bool whole_panels) const;

 private:
  void pad_for_butterflies(const ir::Kernel& kernel);
  void pad_for_wgmma(const ir::Kernel& kernel);
  void pad_long_axes(const ir::Kernel& kernel);
  void pad_longest_axis(const ir::Type& type);
  void choose_vectors(const ir::Kernel& kernel);
  int64_t vector(const ir::Axis* axis) const;
  ir::Layout fragments(const std::vector<ir::Axis*>& axes, int64_t run) const;
  std::vector<int> order(const std::vector<ir::Axis*>& axes, int fast_dim) const;

  int threads_;
  int cluster_;
  bool tensor_cores_;
  bool transposed_;
  bool may_split_columns_;
  bool interleaved_ = false;
  std::set<const ir::Axis*> shared_out_;
  std::map<const ir::Axis*, int64_t> votes_;
  std::map<const ir::Axis*, int64_t> lanes_;
  std::map<const ir::Axis*, int64_t> vectors_;
};

}  // namespace deuteron::cuda
