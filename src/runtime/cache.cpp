// Format 1: the file `kernels-1/<key>` or `tunings-1/<key>` holds a header line, then the bytes.
// The header's checksum covers the key too, so that an entry is worthless under another name. An
// entry's time is that of its last use.
//
// The file `usage-1` has a byte for each page in use. Writers append to it, which needs no lock, so
// only the one that finds it too long has to walk the folders.
#include "runtime/cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "runtime/files.h"
#include "runtime/sha256.h"
#include "runtime/switches.h"
#include "support/error.h"
#include "support/math.h"

namespace deuteron {
namespace {

constexpr int kFormat = 1;
constexpr int64_t kPageBytes = 4096;
constexpr double kUsualLimitMb = 1000;
constexpr double kLargestLimitMb = 1e9;
constexpr double kKeptShare = 0.8;  // Of the limit, so that the next store need not walk again.
constexpr size_t kKeyDigits = 64;

std::string folder_of(const std::string& root, Shelf shelf) {
  return fmt("{}/{}-{}", root, shelf == Shelf::Kernels ? "kernels" : "tunings", kFormat);
}

std::string path_of(const std::string& root, Shelf shelf, const std::string& key) {
  return fmt("{}/{}", folder_of(root, shelf), key);
}

std::string header(const std::string& key, std::string_view bytes) {
  return fmt("deuteron-cache {} {}\n", kFormat, cache_key({key, bytes}));
}

/// Empty if there is none.
std::string root_in_use() {
  return read_switch("DEUTERON_SKIP_CACHE", "HELION_SKIP_CACHE") ? "" : cache_directory();
}

/// A key, or the name that `publish_file` gives its draft.
bool is_ours(std::string_view name) {
  const std::string_view key = name.substr(0, name.find('.'));
  return key.size() == kKeyDigits && key.find_first_not_of("0123456789abcdef") == key.npos;
}

/// Gives the pages that are left.
int64_t trim(const std::string& root, int64_t limit_pages) {
  std::vector<std::pair<std::string, int64_t>> files;
  int64_t pages = 0;
  for (const Shelf shelf : {Shelf::Kernels, Shelf::Tunings}) {
    std::vector<CacheEntry> entries = cache_entries(shelf);
    std::ranges::sort(entries, {}, &CacheEntry::used_at_ns);
    for (const CacheEntry& entry : entries) {
      files.emplace_back(path_of(root, shelf, entry.key), ceil_div(entry.size_bytes, kPageBytes));
      pages += files.back().second;
    }
  }
  if (pages <= limit_pages) return pages;
  for (const auto& [path, size] : files) {
    if (static_cast<double>(pages) <= kKeptShare * static_cast<double>(limit_pages)) break;
    unlink(path.c_str());
    pages -= size;
  }
  return pages;
}

void account_for(const std::string& root, int64_t bytes, int64_t limit_bytes) {
  const int ledger =
      open(fmt("{}/usage-{}", root, kFormat).c_str(),
           O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
  const std::string marks(ceil_div(bytes, kPageBytes), '\0');
  const bool is_noted = write(ledger, marks.data(), marks.size()) == std::ssize(marks);
  const int64_t pages = is_noted ? lseek(ledger, 0, SEEK_END) : 0;
  // A new ledger knows nothing of the entries that were there before it.
  if (pages <= std::ssize(marks) || pages > limit_bytes / kPageBytes) {
    [[maybe_unused]] const int status = ftruncate(ledger, trim(root, limit_bytes / kPageBytes));
  }
  if (ledger >= 0) close(ledger);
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

int64_t cache_limit_bytes() {
  const std::string text = environment_variable("DEUTERON_CACHE_MAX_MB");
  char* end = nullptr;
  const double limit_mb = text.empty() ? kUsualLimitMb : std::strtod(text.c_str(), &end);
  if (!(limit_mb >= 0) || (end != nullptr && *end != '\0')) {
    throw Error(Code::Config, fmt("DEUTERON_CACHE_MAX_MB is '{}'", text))
        .help("set it to a number of megabytes");
  }
  return static_cast<int64_t>(std::min(limit_mb, kLargestLimitMb) * 1e6);
}

std::string cache_key(std::initializer_list<std::string_view> parts) {
  return sha256(
      join(parts, "", [](std::string_view part) { return fmt("{}:{}", part.size(), part); }));
}

std::optional<std::string> cache_load(const std::string& key, Shelf shelf) {
  const std::string root = root_in_use();
  if (root.empty()) return std::nullopt;
  const std::string path = path_of(root, shelf, key);
  const auto entry = read_private_file(path);
  if (!entry) return std::nullopt;
  const size_t header_end = entry->find('\n');
  if (header_end == std::string::npos) return std::nullopt;
  std::string bytes = entry->substr(header_end + 1);
  if (!entry->starts_with(header(key, bytes))) return std::nullopt;
  utimensat(AT_FDCWD, path.c_str(), nullptr, AT_SYMLINK_NOFOLLOW);
  return bytes;
}

void cache_store(const std::string& key, std::string_view bytes, Shelf shelf) {
  const std::string root = root_in_use();
  const int64_t limit_bytes = cache_limit_bytes();
  if (root.empty() || !make_folders(folder_of(root, shelf))) return;
  const std::string entry = header(key, bytes).append(bytes);
  if (std::ssize(entry) > limit_bytes) return;
  if (publish_file(path_of(root, shelf, key), entry))
    account_for(root, std::ssize(entry), limit_bytes);
}

bool cache_may_hold(Shelf shelf) {
  const std::string root = root_in_use();
  return !root.empty() && access(folder_of(root, shelf).c_str(), F_OK) == 0;
}

std::vector<CacheEntry> cache_entries(Shelf shelf) {
  std::vector<CacheEntry> entries;
  const std::string root = cache_directory();
  DIR* folder = root.empty() ? nullptr : opendir(folder_of(root, shelf).c_str());
  if (folder == nullptr) return entries;
  while (const dirent* file = readdir(folder)) {
    struct stat status {};
    if (!is_ours(file->d_name) ||
        fstatat(dirfd(folder), file->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0)
      continue;
    entries.push_back({file->d_name, status.st_size,
                       status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec});
  }
  closedir(folder);
  return entries;
}

int cache_clear(Shelf shelf) {
  const std::string root = cache_directory();
  for (const CacheEntry& entry : cache_entries(shelf))
    unlink(path_of(root, shelf, entry.key).c_str());
  if (!root.empty()) unlink(fmt("{}/usage-{}", root, kFormat).c_str());
  return static_cast<int>(cache_entries(shelf).size());
}

}  // namespace deuteron
