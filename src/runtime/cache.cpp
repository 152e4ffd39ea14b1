// Format 1: the file `kernels-1/<key>` holds a header line, then the bytes. The header's checksum
// covers the key too, so that an entry is worthless under another name.
#include "runtime/cache.h"

#include "runtime/files.h"
#include "runtime/sha256.h"
#include "runtime/switches.h"
#include "support/text.h"

namespace deuteron {
namespace {

constexpr int kFormat = 1;

std::string entry_folder(const std::string& root) { return fmt("{}/kernels-{}", root, kFormat); }

std::string header(const std::string& key, std::string_view bytes) {
  return fmt("deuteron-cache {} {}\n", kFormat, cache_key({key, bytes}));
}

/// Empty if there is none.
std::string root_in_use() {
  return read_switch("DEUTERON_SKIP_CACHE", "HELION_SKIP_CACHE") ? "" : cache_directory();
}

}  // namespace

std::string cache_directory() {
  if (std::string own = environment_variable("DEUTERON_CACHE_DIR"); !own.empty()) return own;
  // The XDG specification has relative paths ignored.
  const std::string xdg = environment_variable("XDG_CACHE_HOME");
  if (xdg.starts_with('/')) return xdg + "/deuteron";
  const std::string home = environment_variable("HOME");
  return home.empty() ? "" : home + "/.cache/deuteron";
}

std::string cache_key(std::initializer_list<std::string_view> parts) {
  return sha256(
      join(parts, "", [](std::string_view part) { return fmt("{}:{}", part.size(), part); }));
}

std::optional<std::string> cache_load(const std::string& key) {
  const std::string root = root_in_use();
  if (root.empty()) return std::nullopt;
  const auto entry = read_private_file(fmt("{}/{}", entry_folder(root), key));
  if (!entry) return std::nullopt;
  const size_t header_end = entry->find('\n');
  if (header_end == std::string::npos) return std::nullopt;
  std::string bytes = entry->substr(header_end + 1);
  if (!entry->starts_with(header(key, bytes))) return std::nullopt;
  return bytes;
}

void cache_store(const std::string& key, std::string_view bytes) {
  const std::string root = root_in_use();
  if (root.empty() || !make_folders(entry_folder(root))) return;
  publish_file(fmt("{}/{}", entry_folder(root), key), header(key, bytes).append(bytes));
}

}  // namespace deuteron
