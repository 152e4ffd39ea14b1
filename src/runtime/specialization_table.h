// A kernel's specializations, found by key.
#pragma once

#include <algorithm>
#include <bit>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "runtime/signature.h"

namespace deuteron {

struct KeyHash {
  size_t operator()(const Key& key) const {
    uint64_t hash = 0;
    for (const int64_t word : key) hash = std::rotl(hash, 7) + static_cast<uint64_t>(word);
    hash *= 0x9E3779B97F4A7C15;
    return hash ^ (hash >> 32);
  }
};

/// The key holds what is known before compiling. Entries with one key differ in what was learnt
/// while compiling (the globals read, the plan's guards), which a predicate tests.
///
/// Thread-safe. No lock is held while a predicate runs, so it may do anything.
template <typename Entry>
class SpecializationTable {
 public:
  /// The newest entry under `key` that `applies`, or null. `key` may change under the predicate.
  template <typename Predicate>
  std::shared_ptr<Entry> find(const Key& key, Predicate applies) const {
    const std::shared_ptr<const Node> first = first_node(key);
    for (const Node* node = first.get(); node != nullptr; node = node->next.get()) {
      if (applies(*node->entry)) return node->entry;
    }
    return nullptr;
  }

  void insert(const Key& key, std::shared_ptr<Entry> entry) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<const Node>& first = lists_[key];
    first = std::make_shared<const Node>(Node{std::move(entry), first});
  }

  /// Drops the entries whose keys start with `prefix`.
  void erase(const Key& prefix) {
    Lists dropped;  // Outlives the lock, since an entry's destructor may do anything too.
    const std::lock_guard lock(mutex_);
    for (auto next = lists_.begin(); next != lists_.end();) {
      const auto list = next++;
      const Key& key = list->first;
      if (key.size() < prefix.size() || !std::equal(prefix.begin(), prefix.end(), key.begin())) {
        continue;
      }
      dropped.insert(lists_.extract(list));
    }
  }

  /// Drops one entry under `key`.
  void remove(const Key& key, const Entry* entry) {
    std::shared_ptr<const Node> old;  // Outlives the lock, as above.
    const std::lock_guard lock(mutex_);
    const auto found = lists_.find(key);
    if (found == lists_.end()) return;
    old = found->second;
    found->second = without(old, entry);
  }

  void clear() { erase({}); }

  size_t size() const {
    const std::lock_guard lock(mutex_);
    size_t count = 0;
    for (const auto& list : lists_) {
      for (const Node* node = list.second.get(); node != nullptr; node = node->next.get()) ++count;
    }
    return count;
  }

 private:
  struct Node {
    std::shared_ptr<Entry> entry;
    std::shared_ptr<const Node> next;
  };
  using Lists = std::unordered_map<Key, std::shared_ptr<const Node>, KeyHash>;

  static std::shared_ptr<const Node> without(const std::shared_ptr<const Node>& list,
                                             const Entry* entry) {
    if (list == nullptr) return nullptr;
    if (list->entry.get() == entry) return list->next;
    return std::make_shared<const Node>(Node{list->entry, without(list->next, entry)});
  }

  std::shared_ptr<const Node> first_node(const Key& key) const {
    const std::lock_guard lock(mutex_);
    const auto found = lists_.find(key);
    return found == lists_.end() ? nullptr : found->second;
  }

  mutable std::mutex mutex_;
  Lists lists_;
};

}  // namespace deuteron
