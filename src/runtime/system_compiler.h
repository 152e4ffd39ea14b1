// C++ text in, a loaded shared library out, through the machine's own compiler and the disk cache.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace deuteron {

/// A handle to loaded code. It stays loaded until the process ends, since the threads of a library
/// that it brought in (OpenMP's) may outlive any owner.
class SharedLibrary {
 public:
  explicit SharedLibrary(void* handle) : handle_(handle) {}

  /// Null if there is no such symbol.
  void* find(const std::string& name) const;

  /// An `extern "C"` function that must be there: `library.function<void(void**)>("entry")`.
  template <typename Signature>
  Signature* function(const std::string& name) const {
    return reinterpret_cast<Signature*>(require(name));
  }

 private:
  void* require(const std::string& name) const;

  void* handle_;
};

struct CompilerInfo {
  std::string command;  // With the program's full path.
  std::string version;  // The first line that `--version` prints.
};

/// The compiler is `DEUTERON_CXX`, else `CXX`, else the first of c++, g++ and clang++ on `PATH`.
/// The variables may hold several words, as in "ccache g++". Throws `Toolchain` if there is none.
CompilerInfo system_compiler_info();

/// The model of this machine's CPU.
std::string processor_name();

/// Runs the compiler on `arguments`, which are passed as they are, through no shell. Throws
/// `Toolchain`, with its messages, if it fails.
void run_compiler(const std::vector<std::string>& arguments);

/// The two halves of `compile_and_load`, for a library that another process is to load.
std::string compile_library(std::string_view source, const std::vector<std::string>& flags);
SharedLibrary load_library(std::string_view bytes);

/// Builds `source` with `-std=c++17 -shared -fPIC` and then `flags`, which may name libraries, and
/// loads it. Throws `Toolchain`, with the compiler's messages, if that fails. Thread-safe.
SharedLibrary compile_and_load(std::string_view source, const std::vector<std::string>& flags);

}  // namespace deuteron
