// The little that the cache and the compilers need of the operating system.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace deuteron {

/// Empty if the variable is not set.
std::string environment_variable(const char* name);

/// The cores that this process may run on.
int usable_cores();

/// Nothing unless `path` is a plain file that can be read.
std::optional<std::string> read_file(const std::string& path);
/// As `read_file`, but also nothing if another user could have written the file.
std::optional<std::string> read_private_file(const std::string& path);

/// Puts a file that only this user can read at `path`, whole or not at all.
bool publish_file(const std::string& path, std::string_view bytes);

/// Makes a folder and its missing parents, for this user alone. Says whether it is there now.
bool make_folders(const std::string& path);

/// Changes whenever the file does: its real path, size and time. Empty if there is no such file.
std::string file_identity(const std::string& path);

/// A fresh private folder from which code can be loaded. It is removed with all that is in it.
class ScratchFolder {
 public:
  /// Tries `TMPDIR`, the usual temporary folders and `last_resort`; then throws `Toolchain`.
  explicit ScratchFolder(const std::string& last_resort = "");
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  /// Writes a file and returns its path; throws `Toolchain` if it cannot.
  std::string write(std::string_view name, std::string_view bytes) const;
  std::string path(std::string_view name) const;

 private:
  std::string path_;
};

}  // namespace deuteron
