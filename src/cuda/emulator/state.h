// What the emulated hardware remembers of threads, warps and blocks.
#pragma once

#include <array>
#include <deque>
#include <list>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "cuda/emulator/fiber.h"
#include "cuda/emulator/prelude_calls.h"
#include "cuda/emulator/shared_memory.h"
#include "cuda/launch_values.h"

namespace deuteron::cuda::emulator {

constexpr int kLanes = 32;
constexpr int kWarpsPerGroup = 4;

struct Block;
struct Thread;
struct Warp;

using Waiters = std::vector<Thread*>;

/// Asynchronous operations, committed in groups and retired oldest first.
template <typename Operation>
class GroupQueue {
 public:
  bool empty() const { return operations_.empty(); }
  void add(Operation operation) { operations_.emplace_back(committed_, std::move(operation)); }
  void commit() { ++committed_; }

  /// The oldest operation, unless it is uncommitted or in the last `pending` groups.
  Operation* due(int pending) {
    return !empty() && operations_.front().first < committed_ - pending
               ? &operations_.front().second
               : nullptr;
  }
  void retire() { operations_.pop_front(); }

 private:
  std::list<std::pair<int64_t, Operation>> operations_;
  int64_t committed_ = 0;
};

/// A box of a tensor map, and its image in shared memory.
struct Box {
  TensorMapValues map;
  std::array<int, TensorMapValues::kMaxRank> origin{};
  u32 address = 0;
};

struct TmaStore {
  Box box;
  const std::byte* source;
  Moment moment;
  bool adds;
};

/// The true value of accumulator registers while `wgmma`s are in flight on them.
struct Accumulator {
  std::array<u32*, kLanes> registers{};
  int columns = 0;
  std::vector<u32> values;  // The warp's 16 rows, row by row.
  int in_flight = 0;
};

struct Product {
  Moment moment;
  std::list<Accumulator>::iterator accumulator;
  std::array<const u32*, kLanes> a_registers{};
  std::array<std::array<u32, 4>, kLanes> a_words{};
};

/// A barrier of any kind, as far as the order of memory accesses goes.
struct Phases {
  int64_t completed = 0;
  Clock arrivals;
  Clock published;  // `arrivals` when the last phase completed.
  Waiters waiters;

  void complete();
};

struct NamedBarrier {
  Phases phases;
  u32 threads = 0;
  u32 arrived_warps = 0;  // A bit each.
};

/// Bytes on their way to shared memory, by TMA or `send_word`.
struct Transfer {
  u32 address = 0;
  std::vector<std::byte> bytes;
  Clock sent;
};

struct MemoryBarrier {
  Phases phases;
  u32 count = 0;
  u32 missing_arrivals = 0;
  int64_t missing_bytes = 0;  // Negative when bytes come before they are expected.
  std::deque<Transfer> incoming;

  void complete_if_due();
  /// Lands transfers until the phase completes or none is left.
  void land(SharedMemory& memory, bool latest_first);
};

struct Thread {
  Fiber fiber;
  Warp* warp = nullptr;
  int index = 0;  // In its block.
  bool exited = false;
  void* operands = nullptr;    // Of the warp-wide instruction that it has reached.
  int64_t cluster_phase = -1;  // The one at which it has arrived and not yet waited.
  GroupQueue<TmaStore> stores;

  /// While it waits: `describe_wait(wait)` says what for.
  const void* wait = nullptr;
  std::string (*describe_wait)(const void*) = nullptr;
};

struct Warp {
  Block* block = nullptr;
  int index = 0;   // In its block.
  int number = 0;  // In the cluster.
  std::array<Thread, kLanes> lanes;
  u32 ready_lanes = ~0u;
  u32 gathered_lanes = 0;
  const char* gathering_for = nullptr;
  int registers = 0;  // Of each lane.

  Clock clock;
  uint32_t stores_issued = 0;

  GroupQueue<Product> products;
  std::list<Accumulator> accumulators;
  uint32_t products_issued = 0;
  bool fenced_for_wgmma = false;
  Clock registers_filled;  // When it last gave `wgmma` an operand in registers.

  Moment now() const {
    const uint16_t agent = Agents::of(Agents::Warp, number);
    return {clock.time_of(agent), agent};
  }
  Access access(const char* instruction) const { return {instruction, now(), clock}; }

  /// Ends the present moment, once others have been told of it.
  void tick() { clock.pass({now().time + 1, now().agent}); }
  void release_to(Clock& other) {
    other.merge(clock);
    tick();
  }

  template <typename Operands>
  Operands& operands_of(int lane) {
    return *static_cast<Operands*>(lanes[lane].operands);
  }
};

struct Block {
  u32 rank = 0;
  SharedMemory memory;
  std::span<Warp> warps;
  int live_threads = 0;
  int spare_registers = 0;
  Waiters register_waiters;
  Waiters product_waiters;
  std::array<NamedBarrier, 16> named_barriers;
  std::map<u32, MemoryBarrier> memory_barriers;  // By address.
};

/// Threads that have exited count as arrived.
struct ClusterBarrier {
  Phases phases;
  int live_threads = 0;
  int arrived = 0;

  void complete_if_due();
};

/// Lets the threads run again, to look at what they wait for.
void wake(Waiters& waiters);

}  // namespace deuteron::cuda::emulator
