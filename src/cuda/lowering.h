// The passes that take tile IR to what the emitter prints, and the state that they share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "cuda/mapping.h"
#include "cuda/ops.h"
#include "cuda/program.h"
#include "ir/ir.h"
#include "schedule/cuda_schedule.h"

namespace deuteron::cuda {

/// Thrown by a pass, and returned by `lower`, when the kernel does not fit the schedule.
struct Unfit {
  std::string reason;
  Loc loc;
};

/// Slots in shared memory that a producer fills, by TMA or `cp.async`, and the other threads take
/// in order. Each slot has a `full` barrier, which counts bytes or threads, and an `empty` one,
/// which counts warps.
struct Ring {
  std::string name;
  std::vector<ir::Type> tiles;  // Of one slot.
  bool is_read_by_threads = false;
  bool has_maps = true;    // Else those that take its slots copy a load there, by `cp.async`.
  bool in_loop = false;    // Whether a work item takes many slots.
  bool is_paired = false;  // Both blocks of a pair write each slot, and so both must free it.
  int period = 1;          // The iterations that one slot serves.
  int min_stages = 1;      // With maps, the most slots that are taken at once.
  int stages = 0;
  int64_t offset = 0;
  int64_t barriers = 0;  // The offset of `stages` full barriers, then as many empty ones.

  int64_t slot_bytes() const;
  int64_t filled_bytes() const;  // Without the gaps that align the tiles.
};

struct Lowering {
  const Target& target;
  const CudaSchedule& schedule;
  Mapping mapping;
  std::vector<ir::Op*> flat_loops;  // Those that give work items.
  Program program;
  std::vector<Ring> rings;
  std::vector<TensorMapSpec> maps;   // Without TMA, they say what the producers copy.
  std::set<int64_t> multicast_maps;  // Each block of a pair loads half of these tiles for both.
  std::set<int64_t>
      streamed_maps;  // No other item wants their tiles, so the L2 need not keep them.
  const ir::Value* paired_position = nullptr;  // Of the range along which a pair's items differ.
  int staging_buffers = 0;                     // For each warp's TMA stores.
  int64_t staging_offset = 0;
  int64_t scratch_offset = 0;  // For ops that use it between two barriers of their own.
  int64_t fetch_rows = 0;      // Each has 16 bytes for each thread.
  int64_t fetch_offset = 0;

  /// The rings that have a producer. They come first.
  int64_t produced_rings() const {
    return schedule.producers ? std::ranges::count(rings, true, &Ring::has_maps) : 0;
  }
};

/// Gives each block of a cluster a part of the `splittable_loop`, and the first block their merged
/// carries and the rest of the item.
void split_loop(ir::Kernel& kernel, const CudaSchedule& schedule);

/// Folds constant scales into base-2 exponentials, and multiplies by a row's reciprocal where the
/// divisor is approximate anyway: a log-sum-exp's total, or anything under `fast_math`. Widens the
/// 8-bit floats of dots to f16, which holds them exactly, where there is no `wgmma`.
void lower_math(ir::Kernel& kernel, const CudaSchedule& schedule);

/// Spells scans, folds and sorts as butterflies of `exchange` ops.
void expand_scans(ir::Kernel& kernel, Lowering& lowering);

/// Turns dots into `wgmma`, their loads into rings, and stores of their results into TMA stores,
/// as far as each is legal. Other operands pass through registers.
void use_tensor_cores(ir::Kernel& kernel, Lowering& lowering);

/// Spells out the masks of axes, and their padding: as the mask operands of loads and stores, and
/// as selects before reductions and dots.
void apply_masks(ir::Kernel& kernel, Lowering& lowering);

/// In loops, puts a select on lane indices behind a scalar test, so that full tiles pay for no
/// mask:
///
///   select(i >= j, s, -inf)  =>  if (lowest i >= highest j) s else select(i >= j, s, -inf)
void guard_selects(ir::Kernel& kernel, Lowering& lowering);

/// Gives each tile a layout. Dots, reductions and carried values are anchors. A tile that depends
/// on none is made anew in each layout that is asked of it; the others convert through shared
/// memory.
void assign_layouts(ir::Kernel& kernel, Lowering& lowering);

/// Splits reductions and log-sum-exps into the work within a thread and the work across threads.
void split_reductions(ir::Kernel& kernel);

/// Lets each thread carry its own part of a running sum, maximum or minimum, and combines the
/// parts once, after the loop.
void sink_reductions(ir::Kernel& kernel);

/// Gives a ring to an operand that has no producer, as when it is gathered or not aligned for TMA.
/// The threads that would load it copy it by `cp.async`, some iterations early:
///
///   for k: dot(to_shared(load(k)))  =>  for k < d: fill(load(k))
///                                       for k: fill(load(k + d)); dot(take())
void copy_ahead(ir::Kernel& kernel, Lowering& lowering);

/// Orders accesses to memory that the kernel writes, since different threads may make them, and has
/// all threads agree on what they read from memory that other blocks update.
void insert_barriers(ir::Kernel& kernel, Lowering& lowering);

/// Finds the tiles that are read only once, which the L2 cache should give up first. It then keeps
/// what others will read, and need not write that back to make room.
void find_streams(ir::Kernel& kernel, Lowering& lowering);

/// Starts the loads of scalars and vectors that follow a loop of dots before that loop, as far as
/// its sums leave registers for them, so that the loop hides their latency.
void load_early(ir::Kernel& kernel, Lowering& lowering);

/// Starts the `predictable_loads` of a loop some iterations early, so that they are in flight while
/// the threads reduce and store. A thread copies just its own slots to shared memory, so it waits
/// for no other:
///
///   for k: use(load(k))  =>  fetch(0); fetch(1); for k: x = fetched(k); fetch(k + 2); use(x)
void prefetch_loads(ir::Kernel& kernel, Lowering& lowering);

/// TMA fetches whole rows of a panel. Where threads read only a part of each in one iteration, as
/// of packed weights, the next iterations read the rest from the same slot:
///
///   for k by 32: use(read(take(k)))  =>  for p by 128: slot = take(p)
///                                          for k in p by 32: use(read(slot, k - p))
void share_slots(ir::Kernel& kernel, Lowering& lowering);

/// Makes clusters of two blocks whose items are neighbours, along the range of the root that leaves
/// them most tiles in common. Each then fetches half of those, for both, which spares the L2 cache.
void pair_blocks(ir::Kernel& kernel, Lowering& lowering);

/// Replaces the root's ranges with the code that finds a block's work, and sets `Program::grid`.
void iterate_work(ir::Kernel& kernel, Lowering& lowering);

/// Gives each ring a producer: a copy of the control flow and scalar code that leads to its takes.
void assign_roles(ir::Kernel& kernel, Lowering& lowering);

/// Where there are no producers, has each take first start the tile of a later iteration, or else
/// its own. One thread does that, so a block is small and several fit on a multiprocessor:
///
///   for k: use(take(k))  =>  for k < lead: fill(k)
///                            for k: use(take(fills: k + lead))
void fill_ahead(ir::Kernel& kernel, Lowering& lowering);

/// Moves the first fills of `fill_ahead` up their regions, so that all are in flight together.
/// Needs: the releases, which a fill of the same ring must not pass.
void hoist_fills(ir::Kernel& kernel, Lowering& lowering);

/// Places the waits for `wgmma` and the releases of ring slots, late enough to overlap them.
void overlap_dots(ir::Kernel& kernel, Lowering& lowering);

/// Gives shared tiles, exchanges, staging buffers and rings their offsets, and rings their depth.
void allocate_shared_memory(ir::Kernel& kernel, Lowering& lowering);

/// Writes `Program::source` and `Program::instructions`.
void emit(const ir::Kernel& kernel, Lowering& lowering);

}  // namespace deuteron::cuda
