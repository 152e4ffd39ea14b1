#include "interpreter/store_log.h"

#include <utility>

namespace deuteron::interpreter {

void StoreLog::begin_iteration(std::string positions) {
  iterations_.push_back({std::move(positions)});
  unreleased_.clear();
  has_acquired_ = false;
}

void StoreLog::note_atomic(ir::Access atomic) {
  const auto& order = atomic.op->get<std::string>("order");
  has_acquired_ |= order == "acquire" || order == "acq_rel";
  if (order != "release" && order != "acq_rel") return;
  iterations_.back().released = writers_.size();
  unreleased_.clear();
}

uint32_t StoreLog::writer_for(ir::Access store) {
  uint32_t& writer = unreleased_[store.op];
  if (writer == 0) {
    writers_.push_back({store, iterations_.size() - 1});
    writer = static_cast<uint32_t>(writers_.size());
  }
  return writer;
}

bool StoreLog::is_unordered(uint32_t writer) const {
  if (writer == 0) return false;
  const size_t iteration = writers_[writer - 1].iteration;
  if (iteration + 1 == iterations_.size()) return false;
  return !has_acquired_ || writer > iterations_[iteration].released;
}

void StoreLog::note_store(ir::Access store, const ir::Ints& element, const char* address,
                          uint64_t bits) {
  const uint32_t writer = writer_for(store);
  const auto first = reinterpret_cast<uintptr_t>(address);
  const uintptr_t end = first + ir::size_bytes(store.tensor()->dtype);
  Page* page = nullptr;
  uint32_t other = 0;
  for (uintptr_t at = first; at < end; ++at, bits >>= 8) {
    const size_t place = at % kPageBytes;
    if (page == nullptr || place == 0) page = &pages_[at / kPageBytes];
    const auto byte = static_cast<uint8_t>(bits);
    if (is_unordered(page->writers[place])) {
      other = page->writers[place];
      if (page->bytes[place] != byte) throw report(store, element, writers_[other - 1], true);
    } else {
      page->writers[place] = writer;
      page->bytes[place] = byte;
    }
  }
  if (other != 0 && !harmless_) harmless_ = report(store, element, writers_[other - 1], false);
}

Error StoreLog::report(ir::Access store, const ir::Ints& element, const Writer& other,
                       bool differs) const {
  const std::string& name = store.tensor()->name;
  const std::string& other_name = other.store.tensor()->name;
  const Loc& other_loc = other.store.op->loc;
  const std::string quote =
      other_loc.line_text() == store.op->loc.line_text() ? "" : fmt("\n{}", other_loc.line_text());
  return Error(Code::Race, store.op->loc,
               fmt("two iterations store {} to {}[{}]; this is the one at {}",
                   differs ? "different values" : "the same value", name, join(element),
                   iterations_.back().positions))
      .note(other_loc,
            fmt("the iteration at {} stored to it here{}{}", iterations_[other.iteration].positions,
                other_name == name ? "" : fmt(", through {}", other_name), quote))
      .help(
          "top-level iterations run in any order: index the store by every top-level tile, make "
          "one of the loops a nested one, or combine the values with dl.atomic_add and its kin");
}

}  // namespace deuteron::interpreter
