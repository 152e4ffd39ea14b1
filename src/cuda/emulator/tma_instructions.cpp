// TMA: boxes of a tensor, copied to and from rows of 128 swizzled bytes in shared memory.
#include <cstring>

#include "cuda/emulator/cluster.h"
#include "cuda/emulator/instructions.h"

namespace deuteron::cuda::emulator {
namespace {

/// An emulated kernel's `TensorMap` holds the `TensorMapValues` themselves.
Box checked_box(const char* instruction, const void* map, u32 address, const int* at, int rank) {
  Box box{.address = address};
  std::memcpy(&box.map, map, sizeof box.map);
  const auto require = [&](bool holds, const char* problem) {
    if (!holds) throw Fault{Code::Launch, fmt("uses {} {}", instruction, problem)};
  };
  require(rank == box.map.rank,
          "with more or fewer coordinates than its tensor map has dimensions");
  require(!box.map.is_empty(), "on a tensor without elements");
  require(box.map.box[0] * box.map.element_bytes == kSwizzleBytes,
          "with rows under 128 bytes, which the emulator does not model");
  require(address % kSwizzleBytes == 0, "at a shared address that is not a multiple of 128");
  require(int64_t{at[0]} * box.map.element_bytes % kChunkBytes == 0,
          "from a column that is not at a multiple of 16 bytes");
  std::copy_n(at, rank, box.origin.begin());
  return box;
}

u32 size_bytes(const Box& box) {
  u32 bytes = kSwizzleBytes;
  for (int i = 1; i < box.map.rank; ++i) bytes *= box.map.box[i];
  return bytes;
}

/// Null for a row outside the tensor.
std::byte* row_start(const Box& box, u32 row) {
  auto* start = static_cast<std::byte*>(box.map.address);
  for (int i = 1; i < box.map.rank; ++i) {
    const uint64_t index = int64_t{box.origin[i]} + row % box.map.box[i];
    if (index >= box.map.sizes[i]) return nullptr;
    start += index * box.map.stride_bytes[i];
    row /= box.map.box[i];
  }
  return start;
}

/// Calls `copy(global address, offset in the image, bytes)` on what each chunk has in the tensor.
template <typename Copy>
void each_chunk(const Box& box, const char* verb, const Copy& copy) {
  const GlobalMemory& memory = Cluster::running().grid().memory;
  const int64_t first = int64_t{box.origin[0]} * box.map.element_bytes;
  const int64_t end = std::min<int64_t>(
      first + kSwizzleBytes, static_cast<int64_t>(box.map.sizes[0]) * box.map.element_bytes);
  const u32 rows = size_bytes(box) / kSwizzleBytes;
  for (u32 row = 0; row < rows; ++row) {
    std::byte* start = row_start(box, row);
    for (int64_t at = std::max<int64_t>(first, 0); start != nullptr && at < end;
         at += kChunkBytes) {
      const size_t bytes = std::min<int64_t>(kChunkBytes, end - at);
      memory.check(start + at, bytes, verb);
      copy(start + at, swizzled(box.address + row * kSwizzleBytes + (at - first)) - box.address,
           bytes);
    }
  }
}

std::vector<std::byte> fetch(const Box& box) {
  std::vector<std::byte> image(size_bytes(box));
  each_chunk(box, "reads by TMA", [&](const std::byte* global, u32 offset, size_t bytes) {
    std::memcpy(&image[offset], global, bytes);
  });
  return image;
}

void tma_load(u32 to, const void* map, u32 barrier, const int* at, int rank) {
  start_transfer("tma_load", Cluster::running().block_of_rank(to >> kRankShift), to, barrier,
                 fetch(checked_box("tma_load", map, to, at, rank)));
}

void tma_store(const void* map, u32 from, const int* at, int rank, bool adds) {
  const Box box = checked_box("tma_store", map, from, at, rank);
  if (std::ranges::min(box.origin) < 0)
    throw Fault{Code::OutOfBounds, "uses tma_store at a negative coordinate"};
  if (adds && box.map.element_bytes != sizeof(float))
    throw Fault{Code::Launch, "uses tma_add on other elements than f32"};
  Warp& warp = Cluster::running().warp();
  const Moment moment{++warp.stores_issued, Agents::of(Agents::Stores, warp.number)};
  const std::byte* source =
      warp.block->memory.begin_async_read(from, size_bytes(box), {"tma_store", moment, warp.clock});
  Cluster::running().thread().stores.add({box, source, moment, adds});
}

/// Other clusters run on other threads of the host, and may add to the same elements.
void add_floats(std::byte* global, const std::byte* terms, size_t bytes) {
  for (size_t at = 0; at < bytes; at += sizeof(float)) {
    auto* sum = reinterpret_cast<float*>(global + at);
    float term = 0;
    std::memcpy(&term, terms + at, sizeof term);
    float old = 0;
    __atomic_load(sum, &old, __ATOMIC_RELAXED);
    for (float next = old + term;
         !__atomic_compare_exchange(sum, &old, &next, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);)
      next = old + term;
  }
}

void tma_store_wait(int pending) {
  Thread& thread = Cluster::running().thread();
  for (; const TmaStore* store = thread.stores.due(pending); thread.stores.retire()) {
    each_chunk(store->box, "writes by TMA", [&](std::byte* global, u32 offset, size_t bytes) {
      if (store->adds) return add_floats(global, store->source + offset, bytes);
      std::memcpy(global, store->source + offset, bytes);
    });
    thread.warp->clock.pass(store->moment);
  }
}

void fence_async_proxy() {
  Warp& warp = Cluster::running().warp();
  warp.block->memory.fence_async_proxy(warp.clock);
  warp.tick();
}

}  // namespace

void add_tma_instructions(Calls& calls) {
  calls.fence_async_proxy = fence_async_proxy;
  calls.tma_load = tma_load;
  calls.tma_store = tma_store;
  calls.tma_store_commit = [] { Cluster::running().thread().stores.commit(); };
  calls.tma_store_wait = tma_store_wait;
}

}  // namespace deuteron::cuda::emulator
