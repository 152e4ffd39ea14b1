#include "cuda/emulator/shared_memory.h"

#include <cstring>

#include "cuda/emulator/fault.h"

namespace deuteron::cuda::emulator {
namespace {

constexpr uint32_t kFirstAddress = 1024;
constexpr uint32_t kWordBytes = 4;
constexpr uint32_t kBarrierBytes = 8;
constexpr std::byte kPoison{0xFF};

}  // namespace

SharedMemory::SharedMemory(uint32_t rank, size_t size_bytes, Agents agents)
    : base_(address_in(rank, kFirstAddress)),
      agents_(agents),
      bytes_(size_bytes, kPoison),
      words_(size_bytes / kWordBytes + 1) {}

template <typename Visit>
void SharedMemory::each_word(uint32_t address, uint32_t bytes, const Access& access,
                             const Visit& visit) {
  const uint32_t offset = address - base_;
  const bool inside = uint64_t{offset} + bytes <= bytes_.size();
  if (!inside || !is_aligned(address, bytes)) {
    throw Fault{Code::OutOfBounds,
                fmt("uses {} on {} bytes at offset {} of shared memory, which {}",
                    access.instruction, bytes, static_cast<int32_t>(offset),
                    inside ? "is misaligned" : fmt("has {} bytes", bytes_.size()))};
  }
  const uint8_t mask = bytes < kWordBytes ? ((1 << bytes) - 1) << offset % kWordBytes : 0xF;
  for (uint32_t at = offset; at < offset + bytes; at += kWordBytes)
    visit(words_[at / kWordBytes], mask);
}

void SharedMemory::fail(const Word& word, const Access& access, std::string_view problem) const {
  throw Fault{Code::Launch, fmt("uses {} at offset {} of the shared memory of block rank {}, {}",
                                access.instruction, (&word - words_.data()) * kWordBytes,
                                base_ >> kRankShift, problem)};
}

inline void SharedMemory::check_written(const Word& word, uint8_t mask,
                                        const Access& access) const {
  if (word.content == Content::Landing)
    fail(word, access, "where a copy has yet to land: no barrier_wait covers it");
  if ((word.write.bytes & mask) != 0 && !access.clock.has_passed(word.write.moment)) {
    fail(word, access,
         fmt("in a race with a write by {}", agents_.describe(word.write.moment.agent)));
  }
}

inline void SharedMemory::read(Word& word, uint8_t mask, const Access& access) {
  check_written(word, mask, access);
  Touch& latest = word.reads[0];
  if (latest.moment.agent != access.moment.agent) {
    word.reads[1] = latest;
  } else if (latest.moment.time >= access.moment.time) {
    latest.bytes |= mask;
    return;
  }
  latest = {access.moment, mask};
}

inline void SharedMemory::write(Word& word, uint8_t mask, const Access& access, Content content) {
  check_written(word, mask, access);
  for (Touch& touch : word.reads) {
    if ((touch.bytes & mask) != 0 && !access.clock.has_passed(touch.moment)) {
      fail(word, access, fmt("in a race with a read by {}", agents_.describe(touch.moment.agent)));
    }
    touch.bytes &= ~mask;
  }
  word.write = {access.moment, mask};
  word.content = content;
}

void SharedMemory::load(void* to, uint32_t address, uint32_t bytes, const Access& access) {
  each_word(address, bytes, access, [&](Word& word, uint8_t mask) { read(word, mask, access); });
  std::memcpy(to, &bytes_[address - base_], bytes);
}

void SharedMemory::store(uint32_t address, const void* from, uint32_t bytes, const Access& access) {
  each_word(address, bytes, access, [&](Word& word, uint8_t mask) {
    // Warps that hold copies of an element may all store it, and a reader may follow any of them.
    const bool repeats =
        word.content == Content::Stored && std::memcmp(&bytes_[address - base_], from, bytes) == 0;
    if (!repeats) {
      write(word, mask, access, Content::Stored);
    } else if (access.clock.has_passed(word.write.moment)) {
      read(word, mask, access);  // Like a read, it conflicts only with a change.
    } else {
      word.write.bytes &= ~mask;
    }
  });
  std::memcpy(&bytes_[address - base_], from, bytes);
}

const std::byte* SharedMemory::begin_async_read(uint32_t address, uint32_t bytes,
                                                const Access& access) {
  each_word(address, bytes, access, [&](Word& word, uint8_t mask) {
    read(word, mask, access);
    if (word.content == Content::Stored && !fenced_.has_passed(word.write.moment)) {
      fail(word, access,
           fmt("which {} wrote with no fence_async_proxy after",
               agents_.describe(word.write.moment.agent)));
    }
  });
  return &bytes_[address - base_];
}

void SharedMemory::begin_async_write(uint32_t address, uint32_t bytes, const Access& access) {
  each_word(address, bytes, access, [&](Word& word, uint8_t mask) {
    const Touch reads[] = {word.reads[0], word.reads[1]};
    write(word, mask, access, Content::Landing);
    // An arrival at a barrier can overtake a thread's loads, and TMA is not ordered with those.
    if (std::string_view(access.instruction) != "tma_load") return;
    for (const Touch& touch : reads) {
      if (touch.bytes != 0 && touch.moment.agent % Agents::Kinds == Agents::Warp &&
          !fenced_.has_passed(touch.moment)) {
        fail(word, access,
             fmt("which {} read with no fence_async_proxy after",
                 agents_.describe(touch.moment.agent)));
      }
    }
  });
  std::fill_n(&bytes_[address - base_], bytes, kPoison);
}

void SharedMemory::land(uint32_t address, std::span<const std::byte> bytes) {
  const uint32_t offset = address - base_;
  for (uint32_t at = 0; at < bytes.size(); at += kWordBytes)
    words_[(offset + at) / kWordBytes].content = Content::Landed;
  std::ranges::copy(bytes, &bytes_[offset]);
}

void SharedMemory::make_barrier(uint32_t address, const Access& access) {
  each_word(address, kBarrierBytes, access,
            [&](Word& word, uint8_t mask) { write(word, mask, access, Content::Barrier); });
  std::fill_n(&bytes_[address - base_], kBarrierBytes, kPoison);
}

void SharedMemory::check_barrier(uint32_t address, const Access& access) {
  each_word(address, kBarrierBytes, access, [&](Word& word, uint8_t mask) {
    if (word.content != Content::Barrier) fail(word, access, "where no barrier is initialised");
    check_written(word, mask, access);
  });
}

}  // namespace deuteron::cuda::emulator
