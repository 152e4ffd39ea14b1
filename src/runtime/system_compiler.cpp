#include "runtime/system_compiler.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "runtime/cache.h"
#include "runtime/files.h"
#include "support/error.h"

namespace deuteron {
namespace {

using Words = std::vector<std::string>;

constexpr std::string_view kInstallHelp =
    "install g++ or clang++, or set DEUTERON_CXX to a C++ compiler; DEUTERON_INTERPRET=1 needs "
    "none";
constexpr size_t kMostMessageBytes = 4000;

Words split(std::string_view text, char separator) {
  Words words;
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    if (end > 0) words.emplace_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return words;
}

bool is_program(const std::string& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) &&
         access(path.c_str(), X_OK) == 0;
}

/// Empty if there is none.
std::string find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) return is_program(name) ? name : "";
  for (const std::string& folder : split(environment_variable("PATH"), ':')) {
    if (std::string path = fmt("{}/{}", folder, name); is_program(path)) return path;
  }
  return "";
}

Words find_compiler() {
  for (const char* variable : {"DEUTERON_CXX", "CXX"}) {
    const std::string value = environment_variable(variable);
    Words words = is_program(value) ? Words{value} : split(value, ' ');
    if (words.empty()) continue;
    words[0] = find_program(words[0]);
    if (!words[0].empty()) return words;
    throw Error(Code::Toolchain,
                fmt("{} names the C++ compiler '{}', which was not found", variable, value))
        .help(kInstallHelp);
  }
  for (const char* name : {"c++", "g++", "clang++"}) {
    if (std::string path = find_program(name); !path.empty()) return {path};
  }
  throw Error(Code::Toolchain, "found no C++ compiler (c++, g++ or clang++) on PATH")
      .help(kInstallHelp);
}

/// Asking the compiler for its version would cost a process on every hit of the cache.
std::string compiler_identity(const Words& compiler) {
  return join(compiler, "\n", [](const std::string& word) {
    return fmt("{} {}", word, file_identity(find_program(word)));
  });
}

/// What `-march=native` depends on: the first processor's model and features.
std::string read_processor_identity() {
  std::string identity;
  FILE* file = std::fopen("/proc/cpuinfo", "re");
  if (file == nullptr) return identity;
  char buffer[8192];
  while (std::fgets(buffer, sizeof buffer, file) != nullptr && buffer[0] != '\n') {
    const std::string_view line = buffer;
    for (const char* field : {"vendor_id", "cpu family", "model", "flags", "Features", "CPU "}) {
      if (line.starts_with(field)) identity += line;
    }
  }
  std::fclose(file);
  return identity;
}

const std::string& processor_identity() {
  static const std::string identity = read_processor_identity();
  return identity;
}

struct Outcome {
  bool succeeded = false;
  std::string messages;
};

Outcome run(Words command, const ScratchFolder& scratch) {
  std::vector<char*> words;
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);

  const std::string log = scratch.path("messages");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int failure = posix_spawn(&child, words[0], &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) {
    throw Error(Code::Toolchain, fmt("cannot run {}: {}", command[0], std::strerror(failure)))
        .help(kInstallHelp);
  }
  // A host that ignores SIGCHLD leaves `status` at 0, and the compiler is judged by its output.
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return {status == 0, read_file(log).value_or("").substr(0, kMostMessageBytes)};
}

Error failure_of(const Words& command, const Outcome& outcome) {
  return Error(Code::Toolchain,
               fmt("the C++ compiler failed: {}\n{}", join(command, " "), outcome.messages))
      .help("check that it can build a shared library, or set DEUTERON_CXX to another compiler");
}

/// Of a shared library.
struct Build {
  Build(std::string_view source, const Words& more_flags) : source(source) {
    flags.insert(flags.end(), more_flags.begin(), more_flags.end());
    key = cache_key(
        {"c++", compiler_identity(compiler), processor_identity(), join(flags, "\n"), source});
  }

  std::string run() const {
    const ScratchFolder scratch(cache_directory());
    const std::string output = scratch.path("kernel.so");
    Words command = compiler;
    command.insert(command.end(), {scratch.write("kernel.cpp", source), "-o", output});
    command.insert(command.end(), flags.begin(), flags.end());
    const Outcome outcome = deuteron::run(command, scratch);
    if (auto library = read_file(output); library && outcome.succeeded) return *library;
    throw failure_of(command, outcome);
  }

  std::string_view source;
  Words compiler = find_compiler();
  Words flags{"-std=c++17", "-shared", "-fPIC", "-pipe"};
  std::string key;
};

/// Loads a private copy, so that nothing that happens to the cache can harm running code.
/// Null on failure, with the reason in `failure`.
void* load(std::string_view library, std::string& failure) {
  static std::atomic<int64_t> loads;  // The loader would take a repeated path for the same library.
  const ScratchFolder scratch(cache_directory());
  const std::string path = scratch.write(fmt("kernel-{}.so", loads++), library);
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) failure = dlerror();
  return handle;
}

}  // namespace

void* SharedLibrary::find(const std::string& name) const { return dlsym(handle_, name.c_str()); }

void* SharedLibrary::require(const std::string& name) const {
  void* symbol = find(name);
  if (symbol == nullptr) throw Error(Code::Toolchain, fmt("a loaded library lacks '{}'", name));
  return symbol;
}

CompilerInfo system_compiler_info() {
  const Words compiler = find_compiler();
  Words command = compiler;
  command.emplace_back("--version");
  const std::string text = run(command, ScratchFolder(cache_directory())).messages;
  return {join(compiler, " "), text.substr(0, text.find('\n'))};
}

std::string processor_name() {
  const std::string& identity = processor_identity();
  const size_t colon = identity.find(": ", identity.find("model name"));
  if (colon == std::string::npos) return "CPU";
  return identity.substr(colon + 2, identity.find('\n', colon) - colon - 2);
}

void run_compiler(const std::vector<std::string>& arguments) {
  Words command = find_compiler();
  command.insert(command.end(), arguments.begin(), arguments.end());
  const Outcome outcome = run(command, ScratchFolder(cache_directory()));
  if (!outcome.succeeded) throw failure_of(command, outcome);
}

std::string compile_library(std::string_view source, const std::vector<std::string>& flags) {
  const Build job(source, flags);
  if (auto cached = cache_load(job.key)) return std::move(*cached);
  std::string library = job.run();
  cache_store(job.key, library);
  return library;
}

SharedLibrary load_library(std::string_view bytes) {
  std::string failure;
  if (void* handle = load(bytes, failure)) return SharedLibrary(handle);
  throw Error(Code::Toolchain, fmt("cannot load what {} built: {}", find_compiler()[0], failure))
      .help("set DEUTERON_CXX to a compiler for this machine whose libraries are installed");
}

SharedLibrary compile_and_load(std::string_view source, const std::vector<std::string>& flags) {
  const Build job(source, flags);
  if (const auto cached = cache_load(job.key)) {
    std::string failure;
    if (void* handle = load(*cached, failure)) return SharedLibrary(handle);
  }
  const std::string library = job.run();
  const SharedLibrary loaded = load_library(library);
  cache_store(job.key, library);
  return loaded;
}

}  // namespace deuteron
