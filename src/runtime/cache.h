// The on-disk cache. It never fails: a miss only costs a compilation. DEUTERON_SKIP_CACHE turns it
// off. Any number of threads and processes may share it.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace deuteron {

enum class Shelf { Kernels, Tunings };

/// `DEUTERON_CACHE_DIR`, else `deuteron` in the XDG cache folder; empty if the user has no home.
/// It may not exist yet. Like all of the environment here, it is read at each call.
std::string cache_directory();

/// From `DEUTERON_CACHE_MAX_MB`. Throws `Config` if that is no number.
int64_t cache_limit_bytes();

/// Names an entry: the SHA-256, in hex, of everything that shapes its contents.
std::string cache_key(std::initializer_list<std::string_view> parts);

/// The stored bytes, unless the entry is absent, damaged or writable by another user.
std::optional<std::string> cache_load(const std::string& key, Shelf shelf = Shelf::Kernels);

/// Publishes an entry in one step, or not at all. Beyond the limit, the entries that have gone
/// unused the longest make room, and kernels before tunings.
void cache_store(const std::string& key, std::string_view bytes, Shelf shelf = Shelf::Kernels);

/// False if nothing can be there, which spares the caller working out a key.
bool cache_may_hold(Shelf shelf);

struct CacheEntry {
  std::string key;
  int64_t size_bytes = 0;
  int64_t used_at_ns = 0;
};

/// With what killed writers have left behind. Files that are not ours are never listed or removed.
std::vector<CacheEntry> cache_entries(Shelf shelf);

/// Gives the number of entries that could not be removed.
int cache_clear(Shelf shelf);

}  // namespace deuteron
