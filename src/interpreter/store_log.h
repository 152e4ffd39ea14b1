// Finds top-level iterations that store to the same memory.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/views.h"

namespace deuteron::interpreter {

/// Remembers, for each byte, the first iteration that stored to it. Going by address, it sees
/// through views and aliased arguments.
///
/// Stores under a lock are in order: one that a releasing atomic follows does not collide with one
/// that an acquiring atomic precedes.
class StoreLog {
 public:
  /// `positions` names the iteration in reports.
  void begin_iteration(std::string positions);
  void note_atomic(ir::Access atomic);

  /// Notes the store of `bits` to one element. Throws `Race` if another iteration left other bits.
  void note_store(ir::Access store, const ir::Ints& element, const char* address, uint64_t bits);

  /// The first collision in which both iterations stored the same bits.
  const std::optional<Error>& harmless_collision() const { return harmless_; }

 private:
  static constexpr size_t kPageBytes = 256;

  struct Writer {
    ir::Access store;
    size_t iteration;
  };
  struct Iteration {
    std::string positions;
    size_t released = 0;  // Its entries of `writers_` before this one are released.
  };
  struct Page {
    std::array<uint32_t, kPageBytes> writers{};  // Places in `writers_`, counted from 1.
    std::array<uint8_t, kPageBytes> bytes{};
  };

  uint32_t writer_for(ir::Access store);
  bool is_unordered(uint32_t writer) const;
  Error report(ir::Access store, const ir::Ints& element, const Writer& other, bool differs) const;

  std::vector<Iteration> iterations_;
  std::vector<Writer> writers_;
  std::unordered_map<const ir::Op*, uint32_t> unreleased_;  // This iteration's writers.
  std::unordered_map<uintptr_t, Page> pages_;
  bool has_acquired_ = false;
  std::optional<Error> harmless_;
};

}  // namespace deuteron::interpreter
