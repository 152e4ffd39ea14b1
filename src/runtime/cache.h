// The on-disk cache of compiled kernels. It never fails: a miss only costs a compilation.
// DEUTERON_SKIP_CACHE turns it off.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

namespace deuteron {

/// `DEUTERON_CACHE_DIR`, else `deuteron` in the XDG cache folder; empty if the user has no home.
/// It may not exist yet. Like all of the environment here, it is read at each call.
std::string cache_directory();

/// Names an entry: the SHA-256, in hex, of everything that shapes its contents.
std::string cache_key(std::initializer_list<std::string_view> parts);

/// The stored bytes, unless the entry is absent, damaged or writable by another user.
std::optional<std::string> cache_load(const std::string& key);

/// Publishes an entry in one step, or not at all.
void cache_store(const std::string& key, std::string_view bytes);

}  // namespace deuteron
