// One block's shared memory, which remembers who last touched each word and so finds races.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "cuda/emulator/clock.h"

namespace deuteron::cuda::emulator {

/// As on the GPU, an address holds the block's rank in its top byte, and dynamic memory starts at
/// 1024.
constexpr int kRankShift = 24;
constexpr uint32_t address_in(uint32_t rank, uint32_t address) {
  return rank << kRankShift | (address & ((1u << kRankShift) - 1));
}

/// The 128-byte swizzle: bits 7 to 9 of an address flip bits 4 to 6, which number 16-byte chunks.
constexpr uint32_t kChunkBytes = 16;
constexpr uint32_t kSwizzleBytes = 128;
constexpr uint32_t swizzled(uint32_t address) { return address ^ (address >> 3 & 0x70); }

struct Access {
  const char* instruction;
  Moment moment;
  const Clock& clock;  // What is known to be over when it starts.
};

/// Every member throws a `Fault` for an access that is out of bounds, misaligned or in a race.
class SharedMemory {
 public:
  /// Full of ones: NaN in every float type.
  SharedMemory(uint32_t rank, size_t size_bytes, Agents agents);

  uint32_t base() const { return base_; }

  void load(void* to, uint32_t address, uint32_t bytes, const Access& access);
  void store(uint32_t address, const void* from, uint32_t bytes, const Access& access);

  /// Shows the ordinary stores that `clock` has passed to TMA and `wgmma`.
  void fence_async_proxy(const Clock& clock) { fenced_.merge(clock); }
  /// Starts a read by TMA or `wgmma`, which lasts until a wait passes `access.moment`.
  const std::byte* begin_async_read(uint32_t address, uint32_t bytes, const Access& access);
  /// Poisons the target of a copy; any access to it is a fault until `land`.
  void begin_async_write(uint32_t address, uint32_t bytes, const Access& access);
  void land(uint32_t address, std::span<const std::byte> bytes);

  /// A barrier lasts until something else is written over it.
  void make_barrier(uint32_t address, const Access& access);
  void check_barrier(uint32_t address, const Access& access);

 private:
  struct Touch {
    Moment moment;
    uint8_t bytes = 0;  // A bit for each byte of the word.
  };

  enum class Content : uint8_t { Stored, Landing, Landed, Barrier };

  /// Older touches are forgotten, which can hide a race but never invents one.
  struct Word {
    Touch write;
    Touch reads[2];  // By two different agents, latest first.
    Content content = Content::Stored;
  };

  /// Calls `visit(word, mask of its bytes)` over a range that it has checked.
  template <typename Visit>
  void each_word(uint32_t address, uint32_t bytes, const Access& access, const Visit& visit);

  void check_written(const Word& word, uint8_t mask, const Access& access) const;
  void read(Word& word, uint8_t mask, const Access& access);
  void write(Word& word, uint8_t mask, const Access& access, Content content);
  [[noreturn]] void fail(const Word& word, const Access& access, std::string_view problem) const;

  uint32_t base_;
  Agents agents_;
  std::vector<std::byte> bytes_;
  std::vector<Word> words_;
  Clock fenced_;
};

}  // namespace deuteron::cuda::emulator
