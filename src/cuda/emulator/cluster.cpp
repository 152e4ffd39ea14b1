#include "cuda/emulator/cluster.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>

namespace deuteron::cuda::emulator {
namespace {

constexpr int kMostWaitsShown = 12;

/// Forwards, backwards or shuffled, in turn.
void arrange(std::vector<Warp*>& order, int cluster) {
  if (cluster % 3 == 1) std::ranges::reverse(order);
  if (cluster % 3 != 2) return;
  uint64_t state = cluster;
  for (size_t i = order.size(); i > 1; --i) {
    state = state * 6364136223846793005 + 1442695040888963407;
    std::swap(order[i - 1], order[(state >> 33) % i]);
  }
}

/// Empty for a lane that only waits for the one that acts for its warp.
std::string describe_state(const Thread& thread) {
  if (thread.exited) return "has exited";
  if (thread.wait != nullptr) return "waits " + thread.describe_wait(thread.wait);
  const Warp& warp = *thread.warp;
  return warp.gathered_lanes == ~0u
             ? ""
             : fmt("waits for the rest of its warp at {}", warp.gathering_for);
}

}  // namespace

Cluster::Cluster(const Grid& grid, int number)
    : grid_(grid), number_(number), warps_(grid.program.cluster * grid.program.threads / kLanes) {
  const Program& program = grid.program;
  const int per_block = program.threads / kLanes;
  blocks_.reserve(program.cluster);
  for (u32 rank = 0; rank < static_cast<u32>(program.cluster); ++rank) {
    blocks_.push_back({rank, SharedMemory(rank, program.smem_bytes, Agents{per_block}),
                       std::span(warps_).subspan(size_t{rank} * per_block, per_block),
                       program.threads});
  }
  for (int i = 0; i < std::ssize(warps_); ++i) {
    Warp& warp = warps_[i];
    warp.block = &blocks_[i / per_block];
    warp.index = i % per_block;
    warp.number = i;
    warp.registers = grid.registers;
    warp.tick();
    for (int lane = 0; lane < kLanes; ++lane) {
      warp.lanes[lane].warp = &warp;
      warp.lanes[lane].index = warp.index * kLanes + lane;
      warp.lanes[lane].fiber.start(grid.stacks[i * kLanes + lane], thread_main);
    }
    order_.push_back(&warp);
  }
  arrange(order_, number);
  barrier_.live_threads = program.cluster * program.threads;
}

void Cluster::run() {
  running_ = this;
  while (barrier_.live_threads > 0) {
    const auto ready =
        std::ranges::find_if(order_, [](Warp* warp) { return warp->ready_lanes != 0; });
    if (ready != order_.end()) {
      run_warp(**ready);
    } else if (!land_awaited_copy()) {
      throw deadlock();
    }
  }
}

void Cluster::run_warp(Warp& warp) {
  while (warp.ready_lanes != 0) {
    const int lane = number_ % 2 == 0 ? std::countr_zero(warp.ready_lanes)
                                      : kLanes - 1 - std::countl_zero(warp.ready_lanes);
    warp.ready_lanes &= ~(1u << lane);
    thread_ = &warp.lanes[lane];
    scheduler_.switch_to(thread_->fiber);
    if (failure_) std::rethrow_exception(failure_);
  }
}

bool Cluster::land_awaited_copy() {
  for (const Warp* warp : order_) {
    if (warp->index != 0) continue;
    for (auto& [address, barrier] : warp->block->memory_barriers) {
      if (barrier.phases.waiters.empty() || barrier.incoming.empty()) continue;
      barrier.land(warp->block->memory, number_ % 2 == 1);
      return true;
    }
  }
  return false;
}

void Cluster::thread_main() {
  Cluster& cluster = running();
  try {
    cluster.grid_.entry(cluster.grid_.parameters);
    cluster.exit_thread();
  } catch (const Fault& fault) {
    cluster.failure_ = std::make_exception_ptr(
        cluster.error(fault.code, fmt("{} {}", cluster.name_of(cluster.thread()), fault.message)));
  } catch (...) {
    cluster.failure_ = std::current_exception();
  }
  cluster.suspend();
  std::abort();  // Nothing resumes a thread that has ended.
}

void Cluster::exit_thread() {
  if (!thread().stores.empty())
    throw Fault{Code::Launch, "exits with a TMA store that no tma_store_wait covers"};
  if (!warp().products.empty())
    throw Fault{Code::Launch, "exits with a wgmma that no wgmma_wait covers"};
  if (--block().live_threads == 0) {
    for (const auto& [address, barrier] : block().memory_barriers) {
      if (barrier.incoming.empty()) continue;
      throw Fault{
          Code::Launch,
          fmt("is the last to exit, while a copy to offset {} of its shared memory has yet to land",
              barrier.incoming.front().address - block().memory.base())};
    }
  }
  thread().exited = true;
  --barrier_.live_threads;
  if (thread().cluster_phase == barrier_.phases.completed) --barrier_.arrived;
  barrier_.complete_if_due();
}

bool Cluster::gather(const char* instruction, void* operands) {
  Warp& own = warp();
  if (own.gathered_lanes != 0 && own.gathering_for != instruction &&
      std::strcmp(own.gathering_for, instruction) != 0) {
    throw Fault{Code::Launch, fmt("is at {} while other lanes of its warp are at {}", instruction,
                                  own.gathering_for)};
  }
  own.gathering_for = instruction;
  own.gathered_lanes |= 1u << thread().index % kLanes;
  thread().operands = operands;
  if (own.gathered_lanes == ~0u) return true;
  suspend();
  return false;
}

int Cluster::block_index(const Block& block) const {
  return number_ * grid_.program.cluster + static_cast<int>(block.rank);
}

Block& Cluster::block_of_rank(u32 rank) {
  if (rank >= blocks_.size()) {
    throw Fault{Code::OutOfBounds,
                fmt("reaches for block rank {} in a cluster of {}", rank, blocks_.size())};
  }
  if (blocks_[rank].live_threads == 0)
    throw Fault{Code::Launch, fmt("reaches for block rank {}, which has exited", rank)};
  return blocks_[rank];
}

std::string Cluster::name_of(const Thread& thread) const {
  return fmt("thread {} of block {}", thread.index, block_index(*thread.warp->block));
}

Error Cluster::error(Code code, std::string_view message) const {
  return Error(code, fmt("in emulated kernel '{}', {}", grid_.program.entry, message));
}

Error Cluster::deadlock() const {
  Error report = error(Code::Deadlock, "no thread can go on");
  std::string previous;
  int shown = 0;
  for (const Warp& warp : warps_) {
    for (const Thread& thread : warp.lanes) {
      const std::string state = describe_state(thread);
      if (state.empty() || state == previous || shown == kMostWaitsShown) continue;
      report = std::move(report).note({}, fmt("{} {}", name_of(thread), state));
      previous = state;
      ++shown;
    }
  }
  return report;
}

}  // namespace deuteron::cuda::emulator
