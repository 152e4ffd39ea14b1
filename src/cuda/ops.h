// The ops that lowering adds to the IR, as (operands) {attributes} -> results.
//
// to_shared (x) {offset, async} -> x in shared memory
//   Stands between two barriers. With `async`, `wgmma` will read the result. With {alternates},
//   it has two buffers that it writes in turn, and no barrier but the `sync` that follows it.
// from_shared (shared, [column]) -> the same tile in registers
//   It starts at `column` of the panel, which is a multiple of its width.
// reduce_slots (x) {dim, combiner} -> each thread's own part of a reduction
//   With no combiner, all lanes along `dim` are equal, and it gives one of them.
// reduce_threads (x) {spread, cluster, combiner, offset} -> the parts combined, in every thread
//   With {repeats}, a cluster may run it many times, and uses two sets of cells in turn.
//   With {gain} and no combiner, it takes and gives a log-sum-exp's (top, total).
// exchange (x) {dim, distance, equal} -> x, with lane i of `dim` taken from lane i ^ distance
//   Each aligned group of `equal` lanes holds one value.
// is_first_part () {spread, cluster} -> whether this thread holds the first of the parts
// sync () {async}
//   A barrier between accesses to global memory, or with `async` before `wgmma` reads a tile.
// cluster_index (), cluster_count () -> the place in the grid and its size, as u32
// cluster_rank () -> the block's place in its cluster
// warp_lane () -> the thread's place in its warp, as u32
//   Scalars that follow from it differ between threads, until they pass a `shuffle`.
// shuffle (x, lane) -> the u32 that another thread of the warp has for x
// handover (x) {distance, offset, barrier} -> x of the block `distance` ranks on
//   It means something only where the rank is a multiple of twice the distance.
// fetch (load, row)
//   Starts a load that is marked {copied}, and is not made by itself, into the thread's own 16
//   bytes of each row of shared memory from `row` on.
// await_fetches () {pending}
//   Ends a group of fetches, and waits for all but the last `pending` groups.
// fetched (row) -> what a fetch has left there
// roles ()
//   Region 0 runs on the threads that hold tiles, and each other on one producer thread, or on its
//   whole warp if the kernel has a `shuffle`.
// ring_lead () {ring} -> how many slots can be filled beyond the next to be taken
// ring_fill (coordinates...) {ring, maps}
//   Waits for the ring's next slot to be free, and loads it by TMA.
// ring_fill (load) {ring} -> the slot
//   The same for a ring without maps. The load is marked {copied}, and is made only here.
// ring_take (coordinates...) {ring, maps} -> the tiles of the next slot, once they have arrived
//   The coordinates pass to the matching `ring_fill` when roles are assigned, or fills are hoisted.
//   With {ahead} they stay: it first makes the fill of a later take, if its last operand holds.
// ring_release () {ring, fenced}
//   Frees the oldest slot that was taken. With `fenced`, an async `sync` has followed all its
//   reads.
// clear_tail (shared, valid) {dim}
//   Zeroes the lanes of `dim` from `valid` on.
// pack (x) {regroup} -> the words of a left operand of 8 or 32 bits
//   With `regroup`, x has an accumulator's layout, and the lanes of a quad trade bytes.
// wgmma (a, b, acc) {a_k, b_k, chained} -> the dot, still in flight
//   `b` is shared and `a` may be; `a_k` and `b_k` say which of their dimensions is k. If the
//   schedule transposes dots, `a` is the program's right operand. A scalar `acc` means zero.
//   `chained` marks those that `order_chain` has placed.
// wgmma_wait (dots...) {pending} -> the same dots, done
//   The last `pending` dots that were started may still run.
// turn () {step}
//   A `TurnStep` of ping-pong.
// tma_store (coordinates..., x) {map, adds}
//   Stores an accumulator through shared memory, or with `adds` adds it atomically.
//
// Once masks are applied, axes have none, and each load and store has {vector}: how many elements
// along its contiguous dimension may move at once. A print has a mask as its last operand. An
// atomic, or a load that is marked {racy}, is made by one of the threads that hold copies, which
// with {shares} hands the others its result. An extract reads a shared tile.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/ir.h"
#include "ir/views.h"
#include "schedule/gpu.h"

namespace deuteron::cuda {

/// Shared tiles are panels with rows of 128 bytes, the unit of the swizzle that TMA and `wgmma`
/// share.
inline constexpr int kPanelRowBytes = 128;
inline int panel_columns(ir::DType dtype) { return kPanelRowBytes / size_bytes(dtype); }
inline constexpr int kPanelAlignment = 1024;

/// A warp sends its 16 rows of an accumulator to TMA one panel at a time.
inline constexpr int kWarpRows = 16;
inline constexpr int kStagingBytes = kWarpRows * kPanelRowBytes;

inline constexpr int64_t kBarrierBytes = 8;
inline constexpr int64_t kLeastCopyBytes = 4;  // Of `cp.async`.

enum class TurnStep : int64_t { Start, Wait, Pass, Finish };

/// The threads, and perhaps blocks, that hold the parts of a reduction.
struct Spread {
  struct Run {
    int64_t stride;  // Of the thread index.
    int64_t size;
  };
  std::vector<Run> lanes;  // Within a warp.
  std::vector<Run> warps;
  int64_t cluster = 1;

  /// The spread of a reduction over `dim`.
  static Spread over(const ir::Layout& layout, int dim);
  static Spread of(const ir::Op* op);
  ir::Attributes attributes() const;

  int64_t lane_count() const;
  /// The parts that are left once each warp has combined its own.
  int64_t warp_count() const;
};

/// Where an `exchange` finds the other lane: so many slots away, or else so many threads.
struct Partner {
  int64_t slots = 0;
  int64_t threads = 0;
  int64_t run = 1;            // Neighbouring slots that are equal, so that one serves for all.
  int64_t slots_a_round = 0;  // That pass through shared memory at once, from warp to warp.

  static Partner of(const ir::Op* op);
};

/// The part of `Lowering::scratch_offset` that an op uses.
int64_t scratch_bytes(const ir::Op* op);

/// The slots, counted from one whose lane of `dim` is a multiple of their number, that hold the
/// next lanes: a power of two of them, up to `most`. They need not be neighbours themselves.
ir::Ints neighbours(const ir::Layout& layout, int dim, int64_t most);

/// How many slots an access moves at once.
int64_t access_width(ir::Access access);

/// Whether several threads hold each element of a value.
bool has_copies(const ir::Value* value);

/// The bytes that a value takes in a `reduce_threads` exchange, which moves whole words.
int64_t exchange_bytes(ir::DType dtype);

/// The slots of a `handover` that move in one instruction.
int64_t handover_width(const ir::Value* value);

/// How many of the `threads` take part in a `handover`. The later ones hold only padding.
int64_t handover_threads(const ir::Value* value, int64_t threads);

inline bool is_shared(const ir::Value* value) {
  return value->type.layout && value->type.layout->shared;
}

int64_t shared_bytes(const ir::Type& type);

/// The registers, or halves of one, that a thread gives to a value.
inline int64_t slot_count(const ir::Value* value) {
  return value->is_scalar() ? 1 : value->type.layout->slot_count();
}

inline int64_t registers_of(const ir::Value* value) {
  return is_half(value->dtype()) ? (slot_count(value) + 1) / 2 : slot_count(value);
}

/// Whether an op makes the threads that hold tiles wait for each other.
bool synchronizes(const ir::Op* op);

}  // namespace deuteron::cuda
