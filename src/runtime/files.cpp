#include "runtime/files.h"

#include <fcntl.h>
#include <ftw.h>
#include <sched.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>

#include "support/error.h"

namespace deuteron {
namespace {

std::optional<std::string> read_all(int file, size_t size_bytes) {
  std::string bytes(size_bytes, '\0');
  for (size_t done = 0; done < size_bytes;) {
    const ssize_t count = read(file, &bytes[done], size_bytes - done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return std::nullopt;
    done += count;
  }
  return bytes;
}

bool write_all(int file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(file, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    bytes.remove_prefix(count);
  }
  return true;
}

std::optional<std::string> read_if(const std::string& path, bool (*accept)(const struct stat&)) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // A pipe would block.
  if (file < 0) return std::nullopt;
  struct stat status {};
  std::optional<std::string> bytes;
  if (fstat(file, &status) == 0 && S_ISREG(status.st_mode) && accept(status)) {
    bytes = read_all(file, status.st_size);
  }
  close(file);
  return bytes;
}

bool allows_code(const std::string& folder) {
  struct statvfs status {};
  return statvfs(folder.c_str(), &status) == 0 && (status.f_flag & ST_NOEXEC) == 0;
}

}  // namespace

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

int usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(getpid(), sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1, static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)));
}

std::optional<std::string> read_file(const std::string& path) {
  return read_if(path, [](const struct stat&) { return true; });
}

std::optional<std::string> read_private_file(const std::string& path) {
  return read_if(path, [](const struct stat& status) {
    return status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
  });
}

bool publish_file(const std::string& path, std::string_view bytes) {
  std::string draft = path + ".XXXXXX";
  const int file = mkostemp(draft.data(), O_CLOEXEC);
  if (file < 0) return false;
  const bool written = write_all(file, bytes);
  if (close(file) == 0 && written && std::rename(draft.c_str(), path.c_str()) == 0) return true;
  unlink(draft.c_str());
  return false;
}

bool make_folders(const std::string& path) {
  for (size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    mkdir(path.substr(0, end).c_str(), 0700);
  }
  struct stat status {};
  return stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

std::string file_identity(const std::string& path) {
  char real[PATH_MAX];
  struct stat status {};
  if (realpath(path.c_str(), real) == nullptr || stat(real, &status) != 0) return "";
  return fmt("{} {} {}.{}", real, status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

ScratchFolder::ScratchFolder(const std::string& last_resort) {
  const std::string parents[] = {environment_variable("TMPDIR"), "/tmp", "/var/tmp", last_resort};
  for (const std::string& parent : parents) {
    if (&parent == std::end(parents) - 1) make_folders(parent);
    path_ = parent + "/deuteron-XXXXXX";
    if (allows_code(parent) && mkdtemp(path_.data()) != nullptr) return;
  }
  throw Error(Code::Toolchain, "found no temporary folder in which to build and load a kernel")
      .help("set TMPDIR to a writable folder that is not mounted noexec");
}

ScratchFolder::~ScratchFolder() {
  constexpr int kOpenFolders = 4;
  const auto remove_one = [](const char* path, const struct stat*, int, FTW*) {
    std::remove(path);
    return 0;
  };
  nftw(path_.c_str(), remove_one, kOpenFolders, FTW_DEPTH | FTW_PHYS);
}

std::string ScratchFolder::write(std::string_view name, std::string_view bytes) const {
  if (!publish_file(path(name), bytes)) {
    throw Error(Code::Toolchain, fmt("cannot write {}", path(name)))
        .help("free some space there, or set TMPDIR to another folder");
  }
  return path(name);
}

std::string ScratchFolder::path(std::string_view name) const { return fmt("{}/{}", path_, name); }

}  // namespace deuteron
