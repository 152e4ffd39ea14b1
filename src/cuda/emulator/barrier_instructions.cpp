// Named barriers, the cluster's barrier, and barriers in shared memory with the copies they count.
#include <bit>

#include "cuda/emulator/cluster.h"
#include "cuda/emulator/instructions.h"

namespace deuteron::cuda::emulator {
namespace {

constexpr int64_t kMostCounted = (1 << 20) - 1;  // Arrivals or bytes, in a phase.

template <typename Done, typename Describe>
void acquire(Phases& phases, const Done& done, const Describe& describe) {
  Cluster& cluster = Cluster::running();
  cluster.wait(phases.waiters, done, describe);
  cluster.warp().clock.merge(phases.published);
}

NamedBarrier& checked_named_barrier(const Warp& warp, u32 id, u32 threads) {
  Block& block = *warp.block;
  if (id >= block.named_barriers.size() || threads == 0 || threads % kLanes != 0) {
    throw Fault{Code::Launch,
                fmt("names barrier {} for {} threads; barriers are 0 to 15, and count whole warps",
                    id, threads)};
  }
  NamedBarrier& barrier = block.named_barriers[id];
  if (barrier.arrived_warps != 0 && barrier.threads != threads) {
    throw Fault{Code::Launch, fmt("counts {} threads at named barrier {}, where others count {}",
                                  threads, id, barrier.threads)};
  }
  if ((barrier.arrived_warps >> warp.index & 1) != 0) {
    throw Fault{Code::Launch, fmt("arrives twice in one phase of named barrier {}", id)};
  }
  return barrier;
}

void named_barrier(u32 id, u32 threads, bool wait) {
  Warp& warp = Cluster::running().warp();
  Cluster::running().as_warp(wait ? "named_sync" : "named_arrive", nullptr, [&] {
    NamedBarrier& barrier = checked_named_barrier(warp, id, threads);
    const auto arrived = [&] {
      return static_cast<u32>(std::popcount(barrier.arrived_warps) * kLanes);
    };
    const int64_t phase = barrier.phases.completed;
    barrier.threads = threads;
    barrier.arrived_warps |= 1u << warp.index;
    warp.release_to(barrier.phases.arrivals);
    if (arrived() == threads) {
      barrier.arrived_warps = 0;
      barrier.phases.complete();
    }
    if (!wait) return;
    acquire(
        barrier.phases, [&] { return barrier.phases.completed > phase; },
        [&] {
          return fmt("at named barrier {}, which has {} of {} threads", id, arrived(), threads);
        });
  });
}

void cluster_arrive() {
  Cluster& cluster = Cluster::running();
  ClusterBarrier& barrier = cluster.barrier();
  if (cluster.thread().cluster_phase >= 0)
    throw Fault{Code::Launch, "repeats cluster_arrive with no cluster_wait between"};
  cluster.thread().cluster_phase = barrier.phases.completed;
  cluster.warp().release_to(barrier.phases.arrivals);
  ++barrier.arrived;
  barrier.complete_if_due();
}

void cluster_wait() {
  Thread& thread = Cluster::running().thread();
  ClusterBarrier& barrier = Cluster::running().barrier();
  if (thread.cluster_phase < 0)
    throw Fault{Code::Launch, "uses cluster_wait with no cluster_arrive before"};
  acquire(
      barrier.phases, [&] { return barrier.phases.completed > thread.cluster_phase; },
      [&] {
        return fmt("at the cluster's barrier, which has {} of {} threads", barrier.arrived,
                   barrier.live_threads);
      });
  thread.cluster_phase = -1;
}

MemoryBarrier& find_barrier(const char* instruction, Block& block, u32 address) {
  block.memory.check_barrier(address, Cluster::running().warp().access(instruction));
  const auto found = block.memory_barriers.find(address);
  expect(found != block.memory_barriers.end(),
         "shared memory knows the same barriers as its block");
  return found->second;
}

void barrier_init(u32 address, u32 count) {
  const Warp& warp = Cluster::running().warp();
  if (count == 0 || count > kMostCounted)
    throw Fault{Code::Launch, fmt("gives a barrier the count {}", count)};
  warp.block->memory.make_barrier(address, warp.access("barrier_init"));
  MemoryBarrier& barrier = warp.block->memory_barriers[address];
  if (!barrier.phases.waiters.empty() || !barrier.incoming.empty())
    throw Fault{Code::Launch, "initialises a barrier that is in use"};
  barrier = {.count = count, .missing_arrivals = count};
}

void arrive(Block& block, u32 address, u32 expected_bytes) {
  MemoryBarrier& barrier = find_barrier("a barrier arrival", block, address);
  barrier.missing_bytes += expected_bytes;
  if (barrier.missing_arrivals == 0 || barrier.missing_bytes > kMostCounted) {
    throw Fault{Code::Launch, fmt("overflows the {} of the barrier at offset {} of block rank {}",
                                  barrier.missing_arrivals == 0 ? "arrivals" : "bytes",
                                  address - block.memory.base(), block.rank)};
  }
  Cluster::running().warp().release_to(barrier.phases.arrivals);
  --barrier.missing_arrivals;
  barrier.complete_if_due();
}

void barrier_wait(u32 address, u32 parity) {
  if (parity > 1)
    throw Fault{Code::Launch, fmt("waits for the parity {}, which is neither 0 nor 1", parity)};
  Block& block = Cluster::running().block();
  MemoryBarrier& barrier = find_barrier("barrier_wait", block, address);
  acquire(
      barrier.phases, [&] { return barrier.phases.completed % 2 != parity; },
      [&] {
        return fmt(
            "for parity {} of the barrier at offset {}, whose phase {} lacks {} of {} arrivals and "
            "{} bytes",
            parity, address - block.memory.base(), barrier.phases.completed,
            barrier.missing_arrivals, barrier.count, barrier.missing_bytes);
      });
}

void send_word(u32 address, u32 word, u32 barrier, u32 rank) {
  const auto bytes = std::as_bytes(std::span(&word, 1));
  start_transfer("send_word", Cluster::running().block_of_rank(rank), address_in(rank, address),
                 address_in(rank, barrier), {bytes.begin(), bytes.end()});
}

}  // namespace

void start_transfer(const char* instruction, Block& target, u32 address, u32 barrier,
                    std::vector<std::byte> bytes) {
  Warp& warp = Cluster::running().warp();
  MemoryBarrier& counter = find_barrier(instruction, target, barrier);
  target.memory.begin_async_write(address, static_cast<u32>(bytes.size()),
                                  warp.access(instruction));
  counter.incoming.push_back({address, std::move(bytes)});
  warp.release_to(counter.incoming.back().sent);
}

void add_barrier_instructions(Calls& calls) {
  calls.named_barrier = named_barrier;
  calls.cluster_arrive = cluster_arrive;
  calls.cluster_wait = cluster_wait;
  calls.remote_address = [](u32 address, u32 rank) { return address_in(rank, address); };
  calls.barrier_init = barrier_init;
  calls.barrier_arrive = [](u32 barrier, u32 bytes) {
    arrive(Cluster::running().block_of_rank(barrier >> kRankShift), barrier, bytes);
  };
  calls.barrier_wait = barrier_wait;
  calls.send_word = send_word;
}

}  // namespace deuteron::cuda::emulator
