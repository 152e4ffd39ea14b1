#include "cuda/emulator/state.h"

namespace deuteron::cuda::emulator {

void wake(Waiters& waiters) {
  for (const Thread* thread : waiters) thread->warp->ready_lanes |= 1u << thread->index % kLanes;
  waiters.clear();
}

void Phases::complete() {
  ++completed;
  published = arrivals;
  wake(waiters);
}

void MemoryBarrier::complete_if_due() {
  if (missing_arrivals != 0 || missing_bytes != 0) return;
  missing_arrivals = count;
  phases.complete();
}

void MemoryBarrier::land(SharedMemory& memory, bool latest_first) {
  for (const int64_t phase = phases.completed; phase == phases.completed && !incoming.empty();) {
    const Transfer& transfer = latest_first ? incoming.back() : incoming.front();
    memory.land(transfer.address, transfer.bytes);
    phases.arrivals.merge(transfer.sent);
    missing_bytes -= std::ssize(transfer.bytes);
    latest_first ? incoming.pop_back() : incoming.pop_front();
    complete_if_due();
  }
}

void ClusterBarrier::complete_if_due() {
  if (arrived < live_threads) return;
  arrived = 0;
  phases.complete();
}

}  // namespace deuteron::cuda::emulator
