// Runs the threads of one cluster, in an order meant to expose missing synchronisation.
#pragma once

#include <exception>
#include <string>
#include <vector>

#include "cuda/emulator/fault.h"
#include "cuda/emulator/global_memory.h"
#include "cuda/emulator/state.h"

namespace deuteron::cuda::emulator {

/// What the clusters of a launch have in common.
struct Grid {
  const Program& program;
  const GlobalMemory& memory;
  const Stacks& stacks;  // One for each thread of a cluster.
  void (*entry)(void** parameters);
  void** parameters;
  int blocks;
  int registers;  // Of each thread, at the start.
};

/// One warp runs until all its lanes wait; then the first ready warp in a fixed order takes over.
/// Copies land only when no warp is ready. The orders depend on the cluster's number alone.
class Cluster {
 public:
  Cluster(const Grid& grid, int number);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;

  /// Throws an `Error` at the first fault.
  void run();

  // The rest serves instructions, which run on the fiber of `thread()`.

  static Cluster& running() { return *running_; }
  const Grid& grid() const { return grid_; }
  Thread& thread() const { return *thread_; }
  Warp& warp() const { return *thread_->warp; }
  Block& block() const { return *thread_->warp->block; }
  int block_index(const Block& block) const;
  ClusterBarrier& barrier() { return barrier_; }

  /// Faults if the cluster has no such block, or if it has exited.
  Block& block_of_rank(u32 rank);

  /// Suspends the thread until `done()`, which it tests whenever `waiters` is woken.
  template <typename Done, typename Describe>
  void wait(Waiters& waiters, const Done& done, const Describe& describe) {
    Thread& self = thread();
    while (!done()) {
      self.wait = &describe;
      self.describe_wait = [](const void* wait) { return (*static_cast<const Describe*>(wait))(); };
      waiters.push_back(&self);
      suspend();
    }
    self.wait = nullptr;
  }

  /// Gathers the 32 lanes at `instruction`. The last to come runs `act`, which may wait, and which
  /// finds each lane's `operands` in `Warp::operands_of`.
  template <typename Act>
  void as_warp(const char* instruction, void* operands, const Act& act) {
    if (!gather(instruction, operands)) return;
    act();
    warp().gathered_lanes = 0;
    warp().ready_lanes = ~(1u << thread().index % kLanes);
  }

 private:
  [[noreturn]] static void thread_main();
  void exit_thread();
  void suspend() { thread_->fiber.switch_to(scheduler_); }
  bool gather(const char* instruction, void* operands);
  void run_warp(Warp& warp);
  bool land_awaited_copy();
  std::string name_of(const Thread& thread) const;
  Error error(Code code, std::string_view message) const;
  Error deadlock() const;

  static inline thread_local Cluster* running_ = nullptr;

  const Grid& grid_;
  int number_;
  std::vector<Warp> warps_;
  std::vector<Block> blocks_;
  std::vector<Warp*> order_;
  ClusterBarrier barrier_;
  Fiber scheduler_;
  Thread* thread_ = nullptr;
  std::exception_ptr failure_;
};

}  // namespace deuteron::cuda::emulator
